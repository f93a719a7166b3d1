"""The same bits on any number of cores, and with a BLAS whose limit holds for one thread alone."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from tallgrass.blas import include_new_libraries, one_blas_thread

ALGEBRA = """
import dask.array as da, numpy as np, tallgrass as tg

rng = np.random.default_rng(0)
X, W = rng.normal(size=(30_000, 300)), rng.normal(size=(300, 300))
lazy = da.from_array(X, (10_000, 300))
pca = tg.pca(X, 3)
found = [
    pca.components,
    pca.scores.compute(),
    tg.lstsq(X[:, 1:], X[:, 0]).coef,
    tg.qr(X).r,
    tg.fit_gaussian(lazy @ W).cov,
    tg.fit_gaussian(da.linalg.qr(lazy)[0]).cov,
]
"""
JAX = """
import jax, jax.numpy as jnp, numpy as np, tallgrass as tg

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)
X, y = jnp.asarray(rng.normal(size=(100_000, 4))), jnp.asarray(rng.normal(size=100_000))

def logp(b):
    return -((y - X @ b) ** 2).sum() / 2e5 - ((X - b) ** 2).mean()

found = [tg.sample(tg.Model.from_jax(logp, 4), 2, 4, "hmc", init={"x": np.zeros(4)})["x"]]
"""
FACTORS = """
import jax, jax.numpy as jnp, numpy as np
import tallgrass as tg
from tallgrass.blas import one_blas_thread
from tallgrass.mcmc.targets.jax import Compiled

def factor(density, roots):
    return [jnp.linalg.cholesky(each @ each.T) for each in roots]

roots = np.random.default_rng(0).normal(size=(16, 300, 300))
with one_blas_thread():
    found = Compiled.of(tg.Model.from_jax(jnp.sum, 1)._adapt()).call("factor", factor, list(roots))
    jax.block_until_ready(found)
"""
# As where PyTensor links its C code to the system's BLAS: a copy of one, loaded while the model compiles.
LATE_BLAS = """
import ctypes, shutil, sys, numpy as np, pymc as pm, pytensor.tensor as pt, tallgrass as tg
from pytensor.compile import ops
from threadpoolctl import threadpool_info
from tallgrass.blas import one_blas_thread
from tallgrass.mcmc.model import adapt

def list_blas():
    return [each for each in threadpool_info() if each["user_api"] == "blas"]

@getattr(ops, "wrap_py", ops.as_op)([pt.dscalar], [pt.dscalar])
def same(value):
    seen[:] = [each["num_threads"] for each in list_blas()]
    return np.array(value)

seen, compile_fn = [], pm.Model.compile_fn
with pm.Model() as model:
    pm.Normal("y", same(pm.Normal("mean")), observed=1.0)
adapter, before = adapt(model), len(list_blas())

def compile_and_link(*arguments, **options):
    ctypes.CDLL(shutil.copy(list_blas()[0]["filepath"], sys.argv[1]))
    return compile_fn(*arguments, **options)

pm.Model.compile_fn = compile_and_link
with one_blas_thread():
    adapter.logp(np.zeros(1))
assert seen == [1] * (before + 1), seen
assert {each["num_threads"] for each in list_blas()} == {2}
"""
DIGESTS = """
import hashlib, json
print(json.dumps([hashlib.sha256(np.asarray(each).tobytes()).hexdigest() for each in found]))
"""


def bits(script, threads):
    """In a process whose libraries take it to have so many cores."""
    names = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "PJRT_NPROC"
    environment = os.environ | dict.fromkeys(names, str(threads)) | {"OMP_WAIT_POLICY": "passive"}
    done = subprocess.run(
        [sys.executable, "-c", script + DIGESTS], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("script", [ALGEBRA, JAX, FACTORS], ids=["algebra", "jax", "factors in jax"])
def test_the_bits_do_not_depend_on_the_cores(script):
    if script != ALGEBRA:
        pytest.importorskip("jax")
    assert bits(script, 1) == bits(script, 4)


@pytest.mark.slow
def test_a_blas_that_pymc_loads_is_held_to_one_thread_too(tmp_path):
    pytest.importorskip("pymc")
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", LATE_BLAS, tmp_path], env=environment, check=True)


def blas_threads():
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


def test_the_limit_holds_in_each_thread_and_the_callers_own_comes_back():
    entered, left = threading.Event(), threading.Event()

    def outlast():
        with one_blas_thread():
            entered.set()
            left.wait()
            return blas_threads()

    def briefly():
        with one_blas_thread():
            return blas_threads()

    include_new_libraries()
    briefly()
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(briefly).result() == {1}
        with one_blas_thread():
            seen = pool.submit(outlast)
            entered.wait()
        left.set()
        assert seen.result() == {1}
        assert blas_threads() == {2}
