"""Kills at seeded random moments. Every job that ends must have the bits of an undisturbed one."""

import hashlib
import multiprocessing
import os
import signal
import time

import numpy as np
from harness import DATA, Row, fresh

import tallgrass as tg
from tallgrass.demo import schools

KILLS = 200
MATRIX = DATA / "soak.npy"
JOBS = {
    "scores": lambda out: tg.pca(MATRIX, k=5, method="randomized", tol=1e-9, keep=["scores"], out=out),
    "z": lambda out: tg.sample(schools.model, chains=512, draws=500, out=out),
}


def rows():
    rng = np.random.default_rng(0)
    np.save(MATRIX, rng.standard_normal((60_000, 300)) / np.arange(1, 301) ** 0.5)
    # A server that has the libraries loaded, so that the kills fall in the work and not in imports.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "tallgrass.api.linalg", "tallgrass.api.sampling"])
    kills = jobs = wrong = 0
    for share, field in enumerate(JOBS, 1):
        attempt(context, field, fresh("soak"), None)
        began, out = time.perf_counter(), fresh("soak")
        attempt(context, field, out, None)
        seconds, expected = time.perf_counter() - began, bits(out, field)
        while kills < KILLS * share // len(JOBS):
            out = fresh("soak")
            while (code := attempt(context, field, out, rng.uniform(0, 0.6 * seconds))) == -signal.SIGKILL:
                kills += 1
            jobs += 1
            wrong += code != 0 or bits(out, field) != expected or bool(tg.Job(out).verify())
    work = f"{kills} kills of {jobs} jobs, PCA and sampling"
    yield Row(work, "an undisturbed run", f"{wrong} wrong or lost", "", "", "none", not wrong)


def attempt(context, field, out, seconds):
    """The exit code of a job that is killed after so many seconds."""
    process = context.Process(target=run, args=(field, out))
    process.start()
    process.join(seconds)
    if process.exitcode is None:
        os.kill(process.pid, signal.SIGKILL)
        process.join()
    return process.exitcode


def run(field, out):
    JOBS[field](out)


def bits(out, field):
    result = tg.load(out)
    values = result.scores if field == "scores" else result[field]
    return hashlib.sha256(repr(result.to_dict()).encode() + values.compute().tobytes()).digest()
