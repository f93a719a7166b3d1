"""`device="cuda"`. Without a GPU, the same compiled loops run on JAX's CPU back end."""

import os
import re
import subprocess
import sys
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from parts.processes import kill_group
from test_discrete import assert_means, find_change_point, find_mixture, in_pymc, mixture_in_jax

import tallgrass as tg
from tallgrass.cli.main import main
from tallgrass.mcmc.model import adapt
from tallgrass.mcmc.targets.base import choose_block, make_target
from tallgrass.mcmc.tuning.blocks import TolerantDensity

jax = pytest.importorskip("jax")
jnp = jax.numpy
pytestmark = pytest.mark.slow

GROUPS = """
import jax.numpy as jnp
import numpy as np
import tallgrass as tg

rng = np.random.default_rng(0)
group, x, y = rng.integers(20, size=2000), rng.normal(size=(2000, 30)), rng.normal(size=2000)
group = jnp.asarray(group)  # On the GPU, in every process that gets the model.
model = tg.Model.from_jax(
    lambda m, b: -((y - m[group] - x @ b) ** 2).sum() / 2, {"m": tg.real(20), "b": tg.real(30)}
)
"""


@pytest.fixture(autouse=True)
def device(monkeypatch):
    platform = "cpu" if jax.default_backend() == "cpu" else "cuda"
    monkeypatch.setattr("tallgrass.mcmc.sample._PLATFORMS", {"cuda": platform})
    return platform


@pytest.fixture
def command(tmp_path):
    """The words that sample `GROUPS`, in a process that sees the real devices."""
    if jax.default_backend() == "cpu":
        pytest.skip("it needs an NVIDIA GPU and JAX's CUDA build")
    (tmp_path / "model.py").write_text(GROUPS)
    return [sys.executable, "-m", "tallgrass", "sample", f"{tmp_path / 'model.py'}:model"]


def make_groups():
    """Its gradient adds many numbers into few places, which a GPU does in any order unless it is told."""
    rng = np.random.default_rng(0)
    group, y = rng.integers(5, size=20_000), rng.normal(size=20_000)
    model = tg.Model.from_jax(lambda m: -((y - m[group]) ** 2).sum() / 2, {"m": tg.real(5)})
    return model, np.bincount(group, y) / np.bincount(group)


@pytest.mark.parametrize("kernel", ["auto", "hmc", "metropolis", "slice", "tempering"])
def test_each_kernel_is_right_on_a_skewed_density(kernel):
    model = tg.Model.from_jax(lambda g: (2 * jnp.log(g) - g).sum(), {"g": tg.positive(2)})
    samples = tg.sample(model, chains=128, draws=150, kernel=kernel, device="cuda")
    assert samples.converged
    assert (np.abs(samples.mean - 3) < 4 * samples.mcse_mean).all()
    assert_allclose(samples.sd, 3**0.5, rtol=0.05)


def test_a_funnel_is_crossed():
    def logp(v, x):
        return -(v**2) / 18 - (x**2).sum() * jnp.exp(-v) / 2 - 2 * v

    samples = tg.sample(tg.Model.from_jax(logp, {"v": tg.real(), "x": tg.real(4)}), 64, 200, device="cuda")
    assert abs(samples.mean[0]) < 4 * samples.mcse_mean[0]
    assert_allclose(samples.sd[0], 3, rtol=0.1)


def test_an_extended_run_has_the_bits_of_a_whole_one(tmp_path):
    model, means = make_groups()
    whole = tg.sample(model, 32, 60, device="cuda")
    tg.sample(model, 32, 35, device="cuda", out=tmp_path / "job")
    extended = tg.sample(model, 32, 60, device="cuda", out=tmp_path / "job")
    assert_array_equal(extended["m"], whole["m"])
    assert (np.abs(whole.mean - means) < 4 * whole.mcse_mean).all()


def test_workers_that_share_the_device_give_the_bits_of_threads(two_workers):
    model, _ = make_groups()
    here, there = (tg.sample(model, 64, 50, device="cuda", client=each) for each in (None, two_workers))
    assert_array_equal(there["m"], here["m"])


def test_a_killed_command_resumes_to_the_same_bits(command, tmp_path):
    line, out = [*command, "--chains=64", "--draws=1000", "--device=cuda"], tmp_path / "killed"
    with subprocess.Popen([*line, "--workers=4", f"--out={out}"], start_new_session=True) as process:
        while len(list(out.glob("posterior/m/c/*/*"))) < 2:
            assert process.poll() is None
            time.sleep(0.01)
        kill_group(process.pid)
    assert 0 < tg.load(out).draws < 1000
    for folder in (out, tmp_path / "whole"):
        subprocess.run([*line, "--workers=1", f"--out={folder}"], check=True)
    assert_array_equal(tg.load(out)["b"], tg.load(tmp_path / "whole")["b"])


def test_without_device_the_bits_are_those_of_a_machine_without_one(command, tmp_path):
    for name, hidden in {"with": {}, "without": {"JAX_PLATFORMS": "cpu"}}.items():
        words = ["--chains=8", "--draws=200", "--workers=1", f"--out={tmp_path / name}"]
        subprocess.run([*command, *words], env=os.environ | hidden, check=True)
    assert_array_equal(tg.load(tmp_path / "with")["b"], tg.load(tmp_path / "without")["b"])


def test_a_product_of_float32_keeps_its_digits():
    """A GPU would round the factors to 11 bits, and so 1,024.25 to 1,024."""
    rows = np.full((64, 64), 1024.25, np.float32)

    def logp(mean):
        centre = (jnp.asarray(rows) @ jnp.diag(jnp.isfinite(mean).astype(np.float32))).mean(axis=0)
        return -((mean - centre) ** 2).sum() / 2

    samples = tg.sample(tg.Model.from_jax(logp, {"mean": tg.real(64)}), 32, 100, device="cuda")
    assert abs(samples.mean.mean() - 1024.25) < 0.02


def test_a_numpyro_model_with_a_factorisation_a_simplex_and_predictions():
    numpyro = pytest.importorskip("numpyro")
    dist, counts, y = numpyro.distributions, np.array([9, 4, 1]), np.array([0.3, -1.2, 0.8, 2.0])
    cov = np.exp(-np.abs(np.subtract.outer(range(4), range(4))))

    def model():
        shares = numpyro.sample("shares", dist.Dirichlet(np.ones(3)))
        numpyro.sample("counts", dist.Multinomial(14, shares), obs=counts)
        precision = numpyro.sample("precision", dist.Gamma(3.0, 2.0))
        numpyro.sample("y", dist.MultivariateNormal(np.zeros(4), cov / precision), obs=y)

    samples = tg.sample(tg.Model.from_numpyro(model), ess=2000, predictive=100, device="cuda")
    exact = {f"shares[{at}]": (count + 1) / 17 for at, count in enumerate(counts)}
    assert_means(samples, exact | {"precision": 5 / (2 + y @ np.linalg.solve(cov, y) / 2)})
    assert (samples.to_datatree()["posterior_predictive"]["counts"].values.sum(axis=-1) == 14).all()


@pytest.mark.parametrize(("make", "exact"), [(in_pymc, find_change_point), (mixture_in_jax, find_mixture)])
def test_discrete_unknowns(make, exact):
    assert_means(tg.sample(make(), ess=1000, device="cuda"), exact())


def test_the_command_compiles_in_one_process(tmp_path, capfd):
    (tmp_path / "model.py").write_text(
        "import os\nimport tallgrass as tg\n"
        "model = tg.Model.from_jax(lambda x: print('traced in', os.getpid(), flush=True) or -x @ x, 2)\n"
    )
    words = [f"{tmp_path / 'model.py'}:model", "--ess=400", "--device=cuda", f"--out={tmp_path / 'job'}"]
    assert main(["sample", *words]) == 0
    assert set(re.findall(r"traced in (\d+)", "".join(capfd.readouterr()))) == {str(os.getpid())}


def test_a_jax_array_that_comes_before_any_model_reserves_no_memory():
    code = "import os, tallgrass; print(os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'])"
    unset = {name: value for name, value in os.environ.items() if not name.startswith("XLA_")}
    assert subprocess.check_output([sys.executable, "-c", code], env=unset, text=True) == "false\n"


def regress_in_jax(x, y):
    return tg.Model.from_jax(lambda b: -((y - x @ b) ** 2).sum() / 2 - b @ b / 2, {"b": tg.real(3)})


def regress_in_numpyro(x, y):
    numpyro = pytest.importorskip("numpyro")
    normal = numpyro.distributions.Normal
    return tg.Model.from_numpyro(
        lambda: numpyro.sample("y", normal(x @ numpyro.sample("b", normal().expand([3]))), obs=y)
    )


def regress_in_pymc(x, y):
    pm = pytest.importorskip("pymc")
    with pm.Model() as model:
        pm.Normal("y", pm.Data("x", x) @ pm.Normal("b", shape=3), observed=y)
    return model


@pytest.mark.parametrize("make", [regress_in_jax, regress_in_numpyro, regress_in_pymc])
def test_large_data_are_not_compiled_into_the_program(make, device, monkeypatch):
    rng, lengths, compile_ = np.random.default_rng(0), [], jax.stages.Lowered.compile
    x, y, points = rng.normal(size=(100_000, 3)), rng.normal(size=100_000), rng.normal(size=(3, 4))
    target = make_target(adapt(make(x, y)).replace(device=device), 4)

    def measured(lowered, *options):
        lengths.append(len(lowered.as_text()))
        return compile_(lowered, *options)

    monkeypatch.setattr(jax.stages.Lowered, "compile", measured)
    assert_allclose(target.gradient(points)[0], x.T @ (y[:, None] - x @ points) - points, rtol=1e-10)
    assert 0 < max(lengths) < len(y)


@pytest.mark.parametrize(("rows", "blocks"), [(1000, range(1, 2)), (10**7, range(10, 200))])
def test_a_block_of_chains_fits_in_the_memory_of_a_card(rows, blocks, device):
    model = tg.Model.from_jax(lambda m: -((jnp.arange(rows) - m) ** 2).sum(), {"m": tg.real()})
    block = choose_block(adapt(model).replace(device=device), 1024)
    assert -(-1024 // block) in blocks and block * rows * 8 < 4e9


def test_a_lack_of_memory_is_not_taken_for_a_point_of_no_density(device):
    def logp(x):
        # 512 TB on a CPU, which is beyond any address space, and 512 GB on a GPU.
        column = jnp.sin(jax.lax.stop_gradient(x) * jnp.arange(2**23 if device == "cpu" else 2**18))
        return x * jax.lax.optimization_barrier(jnp.outer(column, column)).sum()

    target = make_target(adapt(tg.Model.from_jax(logp, {"x": tg.real()})).replace(device=device), 1)
    with pytest.raises((MemoryError, tg.JobError), match="If memory is short"):
        TolerantDensity(target).logp(np.ones((1, 1)))


def test_a_callback_may_still_refuse_a_wild_point(device):
    def refuse(x):
        if x > 1:
            raise OverflowError
        return x

    def logp(x):
        shape, given = jax.ShapeDtypeStruct((), float), jax.lax.stop_gradient(x)
        return -x * jax.pure_callback(refuse, shape, given, vmap_method="sequential")

    target = make_target(adapt(tg.Model.from_jax(logp, {"x": tg.real()})).replace(device=device), 1)
    assert TolerantDensity(target).logp(np.array([[0.5, 2.0]])).tolist() == [-0.25, -np.inf]
