"""Tall linear algebra, thousands of MCMC chains and your own jobs on Dask, resumable from Zarr.

Each name loads its module on first use, so importing the package is quick.
"""

import os as _os
from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from tallgrass.registry import OPERATIONS as _OPERATIONS
from tallgrass.registry import OTHER_NAMES as _OTHER_NAMES

# Else the first process on a GPU takes three quarters of its memory. JAX reads this when it makes its first
# array, which may be in the user's script, or as a worker unpickles a task.
_os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

_MODULES = {name: entry.module for name, entry in _OPERATIONS.items()} | _OTHER_NAMES

if TYPE_CHECKING:
    from tallgrass import bounds as bounds
    from tallgrass.api.jobs import Job as Job
    from tallgrass.api.jobs import submit as submit
    from tallgrass.api.loading import export as export
    from tallgrass.api.loading import jobs as jobs
    from tallgrass.api.loading import load as load
    from tallgrass.api.loading import report as report
    from tallgrass.batch.fold import fold as fold
    from tallgrass.batch.ingest import ingest as ingest
    from tallgrass.batch.map import map as map
    from tallgrass.cluster.local import local_cluster as local_cluster
    from tallgrass.data.read import read as read
    from tallgrass.data.table import Table as Table
    from tallgrass.engine.users.operation import operation as operation
    from tallgrass.engine.users.run import Run as Run
    from tallgrass.errors import ConvergenceWarning as ConvergenceWarning
    from tallgrass.errors import InputError as InputError
    from tallgrass.errors import InputWarning as InputWarning
    from tallgrass.errors import JobError as JobError
    from tallgrass.errors import ResumeWarning as ResumeWarning
    from tallgrass.errors import StoreError as StoreError
    from tallgrass.errors import TallgrassError as TallgrassError
    from tallgrass.graphs.communities import communities as communities
    from tallgrass.graphs.graph import read_graph as read_graph
    from tallgrass.graphs.ranking import hits as hits
    from tallgrass.graphs.ranking import pagerank as pagerank
    from tallgrass.linalg.lstsq import lstsq as lstsq
    from tallgrass.linalg.pca import pca as pca
    from tallgrass.linalg.power import power_iteration as power_iteration
    from tallgrass.linalg.project import project as project
    from tallgrass.linalg.qr import pinv as pinv
    from tallgrass.linalg.qr import qr as qr
    from tallgrass.linalg.svd import svd as svd
    from tallgrass.markov.analyse_chain import analyse_chain as analyse_chain
    from tallgrass.markov.chain import MarkovChain as MarkovChain
    from tallgrass.mcmc.constraints import integer as integer
    from tallgrass.mcmc.constraints import interval as interval
    from tallgrass.mcmc.constraints import ordered as ordered
    from tallgrass.mcmc.constraints import positive as positive
    from tallgrass.mcmc.constraints import real as real
    from tallgrass.mcmc.constraints import simplex as simplex
    from tallgrass.mcmc.each.calibrate import calibrate as calibrate
    from tallgrass.mcmc.each.sample_each import sample_each as sample_each
    from tallgrass.mcmc.gibbs import gibbs as gibbs
    from tallgrass.mcmc.glm.sample import sample_glm as sample_glm
    from tallgrass.mcmc.loo import loo as loo
    from tallgrass.mcmc.model import Model as Model
    from tallgrass.mcmc.own_kernel import run_chains as run_chains
    from tallgrass.mcmc.sample import sample as sample
    from tallgrass.output.apply import apply as apply
    from tallgrass.stats.describe import describe as describe
    from tallgrass.stats.gaussian.distribution import Gaussian as Gaussian
    from tallgrass.stats.gaussian.fit_gaussian import fit_gaussian as fit_gaussian
    from tallgrass.stats.gaussian.latent import factor_analysis as factor_analysis
    from tallgrass.stats.gaussian.latent import ppca as ppca
    from tallgrass.stats.gaussian.mixture import mixture as mixture
    from tallgrass.stats.lasso.lasso import lasso as lasso
    from tallgrass.stats.mixed.mixed import mixed as mixed
    from tallgrass.stats.regression.bayes import bayes_regress as bayes_regress
    from tallgrass.stats.regression.regress import glm as glm
    from tallgrass.stats.regression.regress import regress as regress
    from tallgrass.stats.scan import scan as scan
else:
    # Without `map`, so that `import *` leaves the builtin alone.
    __all__ = sorted({*_MODULES, "bounds"} - {"map"})

    def __getattr__(name):
        if name in ("bounds", "estimators"):
            return _import_module(f"tallgrass.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module 'tallgrass' has no attribute {name!r}")
        return getattr(_import_module(f"tallgrass.{_MODULES[name]}"), name)

    def __dir__():
        return sorted([*__all__, "map"])
