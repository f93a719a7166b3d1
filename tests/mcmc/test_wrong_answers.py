"""Models and data on which a sampler could be wrong and say that it has converged."""

import numpy as np
import pytest
from mcmc.funnels import CLOSE_FIT, SMALL_REGRESSION, as_model, find_truth, simulate
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import gammaln, softmax

import tallgrass as tg

NORMAL = tg.Model(lambda x: -(x**2).sum(axis=1) / 2, 2, lambda x: -x)
IDS, Y = np.array([1, 1, 2, 2, 3, 3]), np.array([0.1, -0.2, 5.2, 4.9, 10.1, 9.8])
slow = pytest.mark.slow


@pytest.mark.parametrize(
    "kernel", ["auto", *(pytest.param(each, marks=slow) for each in ("hmc", "metropolis", "slice"))]
)
def test_the_wide_end_of_a_funnel_is_reached(kernel):
    mean, q95 = find_truth(**CLOSE_FIT)
    assert_allclose([mean, q95], [0.0229, 0.075], rtol=0.01)
    samples = tg.sample(as_model(**CLOSE_FIT), ess=500, kernel=kernel)
    assert samples.converged
    assert abs(samples.mean[2] - mean) < 4 * samples.mcse_mean[2] < 0.015
    assert abs(samples.q95[2] - q95) < 4 * samples.mcse_q95[2]


@slow
@pytest.mark.parametrize(
    ("funnels", "others", "kernel"), [(1, 20, "auto"), (1, 600, "auto"), (3, 1, "auto"), (1, 12, "slice")]
)
def test_funnels_are_crossed_beside_each_other_and_among_many_unknowns(funnels, others, kernel):
    x, y = CLOSE_FIT.values()

    def logp(s, a, b, z):
        misfit = (((y - a[:, None] - b[:, None] * x) / s[:, None]) ** 2).sum()
        return -(a @ a / 4 + b @ b + s @ s + z @ z + misfit) / 2 - len(y) * jnp.log(s).sum()

    jnp = pytest.importorskip("jax.numpy")
    params = {"s": tg.positive(funnels), "a": tg.real(funnels), "b": tg.real(funnels), "z": tg.real(others)}
    samples = tg.sample(tg.Model.from_jax(logp, params), ess=400, kernel=kernel)
    assert samples.converged
    assert (np.abs(samples.q95 - find_truth(**CLOSE_FIT)[1]) < 4 * samples.mcse_q95)[:funnels].all()


@slow
@pytest.mark.parametrize(("others", "kernel"), [(1, "auto"), (20, "auto"), (1, "metropolis")])
def test_a_funnel_that_no_move_follows_is_named(others, kernel):
    """Only the sum of the two intercepts narrows with the scale."""
    x, y = CLOSE_FIT.values()

    def logp(a, b, s, z):
        misfit = (((y - a.sum() - b * x) / s) ** 2).sum()
        return -(a @ a / 2 + b**2 + s**2 + z @ z + misfit) / 2 - len(y) * jnp.log(s)

    jnp = pytest.importorskip("jax.numpy")
    model = tg.Model.from_jax(
        logp, {"a": tg.real(2), "b": tg.real(), "s": tg.positive(), "z": tg.real(others)}
    )
    for seed in range(3):
        with pytest.warns(tg.ConvergenceWarning):
            samples = tg.sample(model, ess=100, max_draws=100, kernel=kernel, seed=seed)
        assert "widens along s, as a funnel does" in samples.problems[0]


def test_the_error_of_a_skewed_mean_holds_on_its_short_side():
    """Each of many scalars has 400 independent log-normal draws."""

    def draw(rng, count):
        return {"x": rng.lognormal(size=(count, 5_000))}

    with pytest.warns(tg.ConvergenceWarning, match="under 400"):
        samples = tg.run_chains(lambda old, rng: draw(rng, len(old["x"])), draw, chains=4, draws=100)
    errors = ((samples.mean - np.exp(0.5)) / samples.mcse_mean)[np.isfinite(samples.mcse_mean)]
    plain = (samples.mean - np.exp(0.5)) / (samples.sd / 20)
    assert (errors < -3).mean() < 0.003 < (plain < -3).mean()
    assert 0.7 < errors.std() < 1
    mean, error = samples.expect(lambda draws: draws["x"][..., :5])
    assert_allclose([mean, error], [samples.mean[:5], samples.mcse_mean[:5]], rtol=0.01)


@slow
def test_many_small_regressions_are_right_in_their_scales():
    datasets = [CLOSE_FIT, *map(simulate, range(31))]
    fits = tg.sample_each(SMALL_REGRESSION, datasets, keep_draws=False)
    truth = np.array([find_truth(**each) for each in datasets])
    assert fits.converged[0] and fits.converged.mean() > 0.9
    errors = (fits.q95[:, 2] - truth[:, 1]) / fits.mcse_q95[:, 2]
    assert (np.abs(errors).max() < 4, abs(errors.mean()) < 0.7, errors.std() > 0.5) == (True,) * 3
    assert (np.abs(fits.mean[:, 2] - truth[:, 0]) < 4 * fits.mcse_mean[:, 2]).all()


def test_a_mean_has_no_error_where_its_tail_is_too_heavy():
    def draw(state, rng):
        count = len(state["cauchy"])
        rare = rng.random(count) < 0.002
        return {
            "cauchy": rng.standard_cauchy(count),
            "t3": rng.standard_t(3, count),
            "skewed": rng.lognormal(size=count),
            "rare": 1.0 * rare,
        }

    samples = tg.run_chains(draw, lambda rng, n: draw({"cauchy": np.zeros(n)}, rng), 32, 200)
    assert np.isinf(samples.mcse_mean).tolist() == [True, False, False, False]
    assert np.isfinite(samples.mcse_q95[:3]).all()
    assert "cauchy" in repr(samples).partition("too heavy")[2]


def by_groups_in_jax():
    jnp = pytest.importorskip("jax.numpy")
    return tg.Model.from_jax(lambda mu: -jnp.sum((Y - mu[IDS]) ** 2) - jnp.sum(mu**2) / 99, 3)


def by_groups_in_numpyro():
    numpyro = pytest.importorskip("numpyro")

    def model():
        mu = numpyro.sample("mu", numpyro.distributions.Normal(0, 9).expand([3]))
        numpyro.sample("y", numpyro.distributions.Normal(mu[IDS]), obs=Y)

    return tg.Model.from_numpyro(model)


def by_groups_in_pymc():
    pm = pytest.importorskip("pymc")
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 9, shape=3)[pm.Data("ids", IDS)], observed=Y)
    return model


@slow
@pytest.mark.parametrize("make", [by_groups_in_jax, by_groups_in_numpyro, by_groups_in_pymc])
def test_group_ids_that_count_from_1_are_refused(make):
    with pytest.raises(tg.InputError, match="index 3 is out of bounds"):
        tg.sample(make(), ess=100)


def counts_in_pymc(values):
    pm = pytest.importorskip("pymc")
    with pm.Model() as model:
        pm.Poisson(
            "y",
            pm.Gamma("rate", 2, 0.1) * pm.Data("days", np.ones(4)),
            observed=pm.Data("n", np.array(values)),
        )
    return model


@slow
@pytest.mark.filterwarnings("ignore")
def test_counts_that_pymc_would_cut_are_refused():
    bad, good = [[8, np.nan, 10, np.nan], [0.9, 1.9, 2.9, 1.9]], [8.0, 9, 10, 9]
    for values in bad:
        (model := counts_in_pymc(good))["n"].set_value(np.array(values))
        with pytest.raises(tg.InputError, match=r'"y" is discrete, but observes (nan in row 1|0.9 in row 0)'):
            tg.sample(model, ess=100)
    fits = tg.sample_each(counts_in_pymc(good), [{"n": each, "days": np.ones(4)} for each in (good, *bad)])
    assert fits.converged.tolist() == [True, False, False]
    assert abs(fits.mean[0, 0] - 38 / 4.1) < 4 * fits.mcse_mean[0, 0]
    with pytest.raises(tg.InputError, match='has no "days"'):
        tg.sample_each(counts_in_pymc(good), [{"n": good}])


@slow
@pytest.mark.filterwarnings("ignore::tallgrass.ConvergenceWarning")
def test_times_that_float32_has_rounded_are_refused_and_ordinary_float32_is_not():
    jnp = pytest.importorskip("jax.numpy")

    def logp(offset, sent, received):
        return -jnp.sum((received - sent - offset) ** 2) / 2

    def bind(data):
        return tg.Model.from_jax(lambda offset: logp(offset, **data), {"offset": tg.real()})

    datasets = [
        {
            "sent": convert(start + 1000.3 * np.arange(50)),
            "received": convert(start + 1000.3 * np.arange(50) + 30),
        }
        for start, convert in [(1.7e9, jnp.asarray), (0, jnp.asarray), (1.7e9, np.asarray)]
    ]
    with pytest.raises(tg.InputError, match="float32"):
        tg.sample(bind(datasets[0]), ess=100)
    assert_allclose([tg.sample(bind(each), ess=100).mean[0] for each in datasets[1:]], 30, atol=0.06)
    fits = tg.sample_each(tg.Model.from_jax(logp, {"offset": tg.real()}), datasets)
    assert fits.converged.tolist() == [False, True, True]
    assert "float32" in fits.problems[0][0]


@slow
def test_a_model_that_tests_for_one_length_is_not_padded_at_that_length():
    numpyro = pytest.importorskip("numpyro")

    def model(y):
        mu = numpyro.sample("mu", numpyro.distributions.Normal(9 if len(y) == 3 else 0))
        numpyro.sample("y", numpyro.distributions.Normal(mu), obs=y)

    fits = tg.sample_each(model, [{"y": np.zeros(rows)} for rows in (3, 5)])
    assert fits.padded.tolist() == [False, True]
    assert (np.abs(fits.mean[:, 0] - [9 / 4, 0]) < 4 * fits.mcse_mean[:, 0]).all()


@slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_arviz_gets_the_draws_that_have_a_log_likelihood():
    numpyro, az = pytest.importorskip("numpyro"), pytest.importorskip("arviz")
    y = np.random.default_rng(0).normal(size=200)

    def model():
        numpyro.sample(
            "y", numpyro.distributions.Normal(numpyro.sample("mu", numpyro.distributions.Normal())), obs=y
        )

    samples = tg.sample(tg.Model.from_numpyro(model), 8, 1350, log_likelihood=1000)
    assert samples.to_arviz()["posterior"]["mu"].shape == (8, 125)
    assert samples.to_arviz(all_draws=True)["posterior"]["mu"].shape == (8, 1350)
    assert float(az.loo(samples.to_arviz(), pointwise=True).pareto_k.max()) < 0.7


@slow
def test_a_switch_point_is_sampled_without_its_gradient():
    pm = pytest.importorskip("pymc")
    years = np.arange(100)
    counts = np.random.default_rng(0).poisson(np.where(years < 40, 3, 1))
    with pm.Model() as model:
        switch, rates = pm.Uniform("switch", 0, 100), pm.Exponential("rates", 1, shape=2)
        pm.Poisson("y", pm.math.switch(switch > years, rates[0], rates[1]), observed=counts)
    samples = tg.sample(model, ess=500)
    assert (samples.kernel, samples.converged) == ("metropolis", True)
    before, after = np.cumsum(counts), counts.sum() - np.cumsum(counts)
    logs = sum(
        gammaln(total + 1) - (total + 1) * np.log(rows + 1)
        for total, rows in [(before, years + 1), (after, 99 - years)]
    )
    assert abs(samples.mean[0] - softmax(logs) @ (years + 0.5)) < 4 * samples.mcse_mean[0]
    with pytest.raises(tg.InputError, match=r'jumps.*kernel="metropolis"'):
        tg.sample(model, ess=500, kernel="hmc")


def test_a_black_box_may_raise_where_only_the_search_goes():
    def logp(x, scale):
        if abs(x) > 30 or not 1e-30 < scale < 1e30:
            raise RuntimeError("The solver failed.")
        return -(x**2) / 2 - np.log(scale) ** 2 / 2 - np.log(scale)

    samples = tg.sample(tg.Model(logp, {"x": tg.real(), "scale": tg.positive()}, vectorized=False), ess=200)
    assert samples.converged
    assert (np.abs(samples.mean - [0, np.exp(0.5)]) < 4 * samples.mcse_mean).all()


def test_a_goal_carries_on_a_run_of_fixed_length_and_never_shortens_it(tmp_path):
    fixed = np.asarray(tg.sample(NORMAL, 8, 200, out=tmp_path)["x"])
    assert tg.sample(NORMAL, ess=100, out=tmp_path).draws >= 200
    longer = tg.sample(NORMAL, ess=5000, out=tmp_path)
    assert (longer.chains, longer.ess_bulk.min() >= 5000) == (8, True)
    assert_array_equal(longer["x"][:, :200], fixed)
    with pytest.raises(tg.StoreError, match="holds a job with"):
        tg.sample(NORMAL, 8, 100, out=tmp_path)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_rhat_is_that_of_arviz_and_may_be_asked_for_later(tmp_path):
    az = pytest.importorskip("arviz")
    first = tg.sample(NORMAL, ess=200, out=tmp_path)
    later = tg.sample(NORMAL, ess=200, rhat=1.002, out=tmp_path)
    assert later.converged
    assert float(az.rhat(later.to_arviz())["x"].max()) < 1.002 < first.split_rhat.max()
    with pytest.warns(tg.ConvergenceWarning, match="An R-hat under 1.0001 was not reached"):
        tg.sample(NORMAL, ess=100, rhat=1.0001, max_draws=100)


def test_own_kernels_and_gibbs_draw_to_a_goal(tmp_path):
    def step(state, rng):
        return {"x": rng.normal(0.9 * state["x"], 0.19**0.5)}

    def run(ess, **job):
        return tg.run_chains(step, lambda rng, n: {"x": rng.normal(size=n)}, 16, ess=ess, rhat=1.01, **job)

    assert run(500, out=tmp_path).converged
    longer = run(3000, out=tmp_path)
    assert (longer.ess_bulk[0] >= 3000, longer.split_rhat[0] < 1.01) == (True, True)
    assert_array_equal(longer["x"][:, :100], run(3000)["x"][:, :100])
    spins = tg.gibbs(lambda x: x.sum(axis=1), 3, ess=2000)
    assert spins.converged and spins.ess_bulk.min() >= 2000
    assert (np.abs(spins.mean[:3] - 1 / (1 + np.e)) < 4 * spins.mcse_mean[:3]).all()


def test_a_larger_ess_fits_each_data_set_again(tmp_path):
    model = tg.Model(lambda x, y: -((x - y) ** 2).sum(axis=1) / 2, 2, lambda x, y: y - x)
    datasets = [{"y": np.ones(2)}, {"y": np.zeros(2)}]
    tg.sample_each(model, datasets, 400, out=tmp_path)
    later = tg.sample_each(model, datasets, 800, out=tmp_path)
    assert later.ess_bulk.min() >= 800
    assert_array_equal(later[1]["x"], tg.sample_each(model, datasets, 800)[1]["x"])
