"""Without an extra, the core works, and what needs the extra names the command that installs it."""

import subprocess
import sys

SCRIPT = """
import sys
absent = "jax numpyro pymc arviz s3fs h5py matplotlib dask_gateway anndata h5netcdf stanli"
sys.modules.update(dict.fromkeys(absent.split()))
import numpy as np, tallgrass as tg

pca = tg.pca(np.eye(3))
open("a.h5", "w").close()
for call in [
    pca.plot,
    lambda: tg.report(pca),
    lambda: tg.read("a.h5"),
    lambda: tg.read("s3://bucket/a.npy"),
    lambda: tg.Model.from_jax(sum, 1),
    lambda: tg.Model.from_numpyro(sum),
    lambda: tg.Model.from_pymc(None),
    lambda: tg.sample("model.stan"),
]:
    try:
        call()
    except tg.InputError as error:
        print(str(error).partition("run: ")[2])
"""


def test_a_missing_extra_is_named(tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    extras = ["plots", "plots", "hdf5", "s3", "jax", "numpyro", "pymc", "stan"]
    assert done.stdout.splitlines() == [f'pip install ".[{extra}]"' for extra in extras], done.stderr


def test_stan_needs_no_jax(tmp_path):
    script = """
import sys
sys.modules["jax"] = None
import tallgrass as tg

model = tg.Model.from_stan(
    "parameters { real x; } model { x ~ std_normal(); } generated quantities { real log_lik = -x * x / 20; }"
)
print(tg.loo(tg.sample(model, ess=100, out="job"), model).problems)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr
