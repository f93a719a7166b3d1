import subprocess
import sys

import arviz as az
import numpy as np
import pytest
import xarray
from mcmc import targets
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import tallgrass as tg
from tallgrass.demo import schools

pytestmark = pytest.mark.usefixtures("one_thread")


def assert_means(samples, expected):
    summary = samples.summary()
    assert samples.converged
    assert (np.abs(summary["mean"] - expected) < 4.5 * summary["mcse_mean"]).all(), summary


@pytest.mark.parametrize("gradient", [True, False])
def test_a_correlated_normal_has_its_covariance(gradient):
    model, covariance = targets.correlated_normal(6, 1e4, gradient)
    samples = tg.sample(model, chains=256, draws=200)
    assert samples.kernel == ("hmc" if gradient else "metropolis")
    assert_means(samples, 0)
    draws = samples["x"].compute().reshape(-1, 6)
    whitener = np.linalg.inv(np.linalg.cholesky(covariance))
    assert_allclose(np.cov(whitener @ draws.T), np.eye(6), atol=0.05)


@pytest.mark.parametrize("gradient", [True, False])
def test_wild_scales_and_a_far_mode_need_no_tuning(gradient):
    mean, sd = np.array([1e4, 0, -3, 1e4, 5]), np.geomspace(1e-6, 1e6, 5)
    samples = tg.sample(targets.normal(mean, sd, gradient), chains=256, draws=200)
    assert_means(samples, mean)
    assert_allclose(samples.sd, sd, rtol=0.04)


def test_eight_schools_agrees_with_quadrature():
    samples = tg.sample(schools.model, chains=512, draws=200)
    summary = samples.summary()
    assert samples.converged
    for name, exact in targets.schools_by_quadrature().items():
        assert abs(summary.loc[name, "mean"] - exact) < 4 * summary.loc[name, "mcse_mean"]


@pytest.mark.parametrize("kernel", ["hmc", "metropolis"])
def test_every_constraint_gets_its_jacobian(kernel):
    model = tg.Model(targets.constrained_logp, targets.CONSTRAINED, targets.constrained_grad)
    samples = tg.sample(model, chains=256, draws=200, kernel=kernel)
    assert_means(samples, targets.CONSTRAINED_MEANS)
    assert list(samples.summary().index[:3]) == ["g", "b[0]", "b[1]"]
    assert_allclose(samples["s"].sum(axis=-1), 1)


@pytest.mark.slow
def test_a_jax_model_is_right_and_has_the_same_bits_on_a_cluster(two_workers, tmp_path):
    jnp = pytest.importorskip("jax.numpy")
    model = tg.Model.from_jax(lambda *point: targets.constrained_logp(*point, xp=jnp), targets.CONSTRAINED)
    samples = tg.sample(model, chains=256, draws=200)
    assert_means(samples, targets.CONSTRAINED_MEANS)
    stored = tg.sample(model, chains=256, draws=200, client=two_workers, out=tmp_path / "job")
    assert_array_equal(stored["s"], samples["s"])


@pytest.mark.slow
def test_threads_that_factor_a_matrix_for_each_chain_do_not_hang():
    pytest.importorskip("jax")
    script = """
import jax.numpy as jnp, numpy as np, tallgrass as tg
def logp(x):
    root = jnp.linalg.cholesky(jnp.exp(x[0]) * np.eye(24) + 1)
    return -x @ x - jnp.log(jnp.diag(root)).sum()
assert tg.sample(tg.Model.from_jax(logp, 2), 1024, 50).converged
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


@pytest.mark.slow
def test_a_density_of_one_point_needs_no_chain_axis():
    model = tg.Model(lambda x: -abs(float(x[0]) - 2), 1, vectorized=False)
    assert_means(tg.sample(model, chains=64, draws=200), 2)


@pytest.mark.filterwarnings("ignore::tallgrass.ConvergenceWarning")
@pytest.mark.parametrize("chains", [1, 3, 1001])
def test_any_number_of_chains_works_and_all_differ(chains):
    draws = tg.sample(targets.normal([0, 0], 1), chains=chains, draws=20)["x"].compute()
    assert draws.shape == (chains, 20, 2)
    assert len(np.unique(draws[:, -1, 0])) == chains


@pytest.mark.slow
def test_the_summary_agrees_with_arviz_which_opens_the_folder(tmp_path):
    samples = tg.sample(schools.model, chains=128, draws=300, out=tmp_path / "job")
    tree = xarray.open_datatree(tmp_path / "job", engine="zarr", consolidated=False)
    posterior = tree["posterior"].to_dataset().load()
    assert posterior["z"].dims[:2] == ("chain", "draw")
    assert int(tree["sample_stats"]["diverging"].sum()) == samples.divergences
    assert_array_equal(samples.to_datatree()["posterior"]["z"], posterior["z"])
    ours = samples.summary()
    peer = az.summary(posterior, round_to="none").loc[ours.index]
    tails = az.ess(posterior, method="tail", prob=(0.05, 0.95))
    peer["ess_tail"] = np.hstack([tails[name] for name in ("mu", "tau", "z")])
    # The far end of a score interval of three errors, where the variance grows by the skewness.
    skews = np.hstack([stats.skew(posterior[name], axis=(0, 1)) for name in ("mu", "tau", "z")])
    leans = np.abs(skews) * peer["mcse_mean"] / peer["sd"]
    peer["mcse_mean"] *= [np.roots([1, -3 * each, -1]).max() for each in leans]
    for column, tolerance in {
        "mean": 1e-9,
        "sd": 1e-9,
        "mcse_mean": 0.01,
        "ess_bulk": 0.01,
        "ess_tail": 0.02,
    }.items():
        assert_allclose(ours[column], peer[column], rtol=tolerance)
    assert_allclose(samples.split_rhat, peer["r_hat"], atol=5e-4)
    errors = az.mcse(posterior, method="quantile", prob=0.05)["z"]
    assert np.median(samples.mcse_q05[2:] / errors) == pytest.approx(1, abs=0.15)
    for column, share in {"q05": 0.05, "q50": 0.5, "q95": 0.95}.items():
        rank = stats.percentileofscore(posterior["tau"].values.ravel(), ours.loc["tau", column]) / 100
        assert rank == pytest.approx(share, abs=1e-3)


@pytest.mark.slow
def test_more_draws_extend_a_run_to_the_bits_of_one_long_run(tmp_path):
    model = targets.normal([0, 1], [1, 2])
    tg.sample(model, chains=128, draws=130, thin=2, out=tmp_path / "job")
    longer = tg.sample(model, chains=128, draws=300, thin=2, out=tmp_path / "job")
    whole = tg.sample(model, chains=128, draws=300, thin=2)
    assert_array_equal(longer["x"], whole["x"])
    assert longer.to_dict() == whole.to_dict() == tg.load(tmp_path / "job").to_dict()


def test_an_edited_model_is_refused_on_its_old_folder(tmp_path):
    tg.sample(targets.normal([0, 1], 1), chains=64, draws=50, out=tmp_path / "job")
    for draws in (50, 60):
        with pytest.raises(tg.StoreError, match="model has changed"):
            tg.sample(targets.normal([0, 2], 1), chains=64, draws=draws, out=tmp_path / "job")
    assert tg.load(tmp_path / "job").converged


def test_a_damaged_chunk_of_draws_is_named_and_computed_again(tmp_path):
    model = targets.normal([0, 1], 1)
    before = tg.sample(model, chains=128, draws=300, out=tmp_path / "job")["x"].compute()
    chunk = tmp_path / "job/posterior/x/c/1/1/0"
    chunk.write_bytes(chunk.read_bytes()[:-9])
    with pytest.raises(tg.StoreError, match="x/c/1/1/0"):
        tg.load(tmp_path / "job")["x"].compute()
    assert_array_equal(tg.sample(model, chains=128, draws=300, out=tmp_path / "job")["x"], before)


def test_expect_gives_a_mean_with_its_error():
    samples = tg.sample(targets.normal([0], 1), chains=256, draws=200)
    mean, mcse = samples.expect(lambda draws: draws["x"][..., 0] > 1)
    assert abs(mean - stats.norm.sf(1)) < 4 * mcse < 0.01
