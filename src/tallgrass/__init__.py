"""Tall linear algebra and thousands of MCMC chains on Dask, resumable from Zarr.

Each name loads its module on first use, so importing the package is quick.
"""

from importlib import import_module as _import_module
from typing import Any as _Any

_HOMES = {
    "errors": "ConvergenceWarning InputError JobError StoreError TallgrassError",
    "data.read": "read",
    "data.table": "Table",
    "api.ingest": "ingest",
    "api.loading": "export load report",
    "api.jobs": "Job submit",
    "api.linalg": "lstsq pca pinv power_iteration project qr svd",
    "api.stats": "bayes_regress factor_analysis fit_gaussian mixture ppca regress",
    "stats.gaussian.distribution": "Gaussian",
    "graphs.graph": "read_graph",
    "api.graphs": "analyse_chain communities hits pagerank",
    "markov.chain": "MarkovChain",
    "api.sampling": "gibbs run_chains sample sample_glm",
    "mcmc.model": "Model",
    "mcmc.constraints": "interval ordered positive real simplex",
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names.split()}

__all__ = sorted([*_MODULES, "bounds"])


def __getattr__(name: str) -> _Any:
    if name == "bounds":
        return _import_module("tallgrass.bounds")
    if name not in _MODULES:
        raise AttributeError(f"module 'tallgrass' has no attribute {name!r}")
    return getattr(_import_module(f"tallgrass.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
