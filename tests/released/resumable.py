"""Finished and interrupted jobs with their checkpoints. To keep a new release's, run this file there: it
writes `formats/N-work.tar.gz`."""

import itertools
import tarfile
import tempfile
import warnings
from contextlib import chdir, suppress
from pathlib import Path
from unittest import mock

import dask
import numpy as np
import pandas as pd

import tallgrass as tg
from tallgrass.store.arrays import FORMAT_VERSION
from tallgrass.store.local import LocalFolder

_rng = np.random.default_rng(1)
# In few bits, so that it and its products are the same input on every kind of CPU.
X = np.round(1024 * _rng.normal(size=(120, 30)) / np.arange(1, 31) ** 0.2) / 1024
BLOBS = _rng.normal(size=(200, 2)) + _rng.integers(2, size=(200, 1))
FRAME = pd.DataFrame(X[:, :3], columns=["a", "b", "y"]).assign(kind=["p", "q", "r"] * 40)
EDGES = np.column_stack([np.arange(61) % 60, (np.arange(61) + 1) % 60 // (1 + (np.arange(61) == 60) * 2)])
MODEL = tg.Model(lambda x: -(x**2).sum(axis=1) / 2, 2, lambda x: -x)


def _step(state, rng):
    return {"x": state["x"] / 2 + rng.normal(size=state["x"].shape)}


def _init(rng, count):
    return {"x": rng.normal(size=count)}


# The call, and the arguments that carry it further.
JOBS = {
    "power": (tg.power_iteration, [X[:30] @ X[:30].T], {"max_iter": 4}, {"max_iter": 9}),
    "mixture": (tg.mixture, [BLOBS, 3], {"max_iter": 3, "tol": 0, "keep": ["labels"]}, {"max_iter": 6}),
    "pagerank": (tg.pagerank, [EDGES], {"max_iter": 80}, {"max_iter": 120}),
    "sample": (tg.sample, [MODEL], {"chains": 4, "draws": 300}, {"draws": 400}),
    "own": (tg.run_chains, [_step, _init], {"chains": 4, "draws": 300}, {"draws": 400}),
    "gibbs": (tg.gibbs, [lambda x: x.sum(axis=1), 2], {"chains": 4, "draws": 130}, {"draws": 260}),
    "glm": (tg.sample_glm, [FRAME, "y ~ a", "gaussian"], {"chains": 4, "draws": 60}, {"draws": 80}),
    "pca": (tg.pca, [X, 2], {"method": "randomized", "tol": 1e-9}, {"keep": ["scores"]}),
    "project": (tg.project, [X, 3], {}, {}),
    "regress": (tg.regress, [FRAME, "y ~ a + kind"], {"cov": "hc1"}, {"keep": ["residuals"]}),
    "ingest": (tg.ingest, [FRAME], {}, {}),
}


def run(name, out, further=False):
    function, arguments, options, more = JOBS[name]
    with warnings.catch_warnings(), dask.config.set(num_workers=1):
        warnings.simplefilter("ignore", tg.ConvergenceWarning)
        return function(*arguments, out=out, **options | (more if further else {}))


def _writes_until(limit, name, out):
    """Runs the job, and interrupts it at that write. Gives the number of writes that came before."""
    count, write = itertools.count(), LocalFolder.write

    def counted(*arguments, **options):
        if next(count) >= limit:
            raise KeyboardInterrupt
        write(*arguments, **options)

    with mock.patch.object(LocalFolder, "write", counted), suppress(KeyboardInterrupt):
        run(name, out)
    return next(count)


if __name__ == "__main__":
    target = Path(__file__).resolve().with_name("formats") / f"{FORMAT_VERSION}-work.tar.gz"
    with tempfile.TemporaryDirectory() as folder, chdir(folder), tarfile.open(target, "x:gz") as archive:
        for name in JOBS:
            writes = _writes_until(10**9, name, f"{name}/finished")
            for tenths in (2, 4, 9):
                _writes_until(max(1, writes * tenths // 10), name, f"{name}/interrupted-{tenths}")
            for claim in Path(name).glob("*/_work/owners/*"):
                claim.write_text(claim.read_text().replace(tg.store.claims.this_machine(), "elsewhere"))
            archive.add(name)
