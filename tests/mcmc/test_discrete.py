"""Discrete unknowns, against exact posteriors."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import gammaln, softmax, xlogy

import tallgrass as tg
from tallgrass.mcmc.model import adapt
from tallgrass.mcmc.targets.base import make_target

pytestmark = pytest.mark.usefixtures("one_thread")
slow = pytest.mark.slow

# Disasters in British coal mines in each year from 1851 to 1961 (Jarrett, 1979).
DISASTERS = np.array(
    list(
        "4540143406334026335453144155342522342132211113001011003103220111010100021000110233112111124200014000100000100101"
    ),
    int,
)
YEARS = np.arange(len(DISASTERS))
POINTS = np.array([-2.1, -1.4, -0.3, 0.2, 0.6, 1.7, 2.4, 3.0])


def assert_means(samples, exact):
    table = samples.summary().loc[list(exact)]
    assert samples.converged
    assert (np.abs(table["mean"] - list(exact.values())) < 4 * table["mcse_mean"]).all(), table
    assert (table["mcse_mean"] < 0.1 * table["sd"]).all()


def find_change_point():
    """The rates have exponential priors, and the early one holds up to the switch."""
    totals = np.array([np.cumsum(DISASTERS), DISASTERS.sum() - np.cumsum(DISASTERS)]) + 1
    years = np.array([YEARS + 1, YEARS[::-1]]) + 1
    weights = softmax((gammaln(totals) - totals * np.log(years)).sum(axis=0))
    return dict(
        zip(["switch", "rates[0]", "rates[1]"], np.vstack([YEARS, totals / years]) @ weights, strict=True)
    )


def find_mixture():
    """Each point is N(means[z], 1), with means ~ N((-1, 1), 1) and z even odds. All 256 cases are summed."""
    cases = np.array(list(itertools.product([0, 1], repeat=len(POINTS))))
    members = np.stack([1 - cases, cases], axis=2)
    logs = [
        stats.multivariate_normal(each @ [-1, 1], np.eye(8) + each @ each.T).logpdf(POINTS)
        for each in members
    ]
    means = ([-1, 1] + POINTS @ members) / (1 + members.sum(axis=1))
    names = ["means[0]", "means[1]", "z[2]", "z[3]", "z[4]"]
    return dict(zip(names, softmax(logs) @ np.hstack([means, cases[:, 2:5]]), strict=True))


def in_numpy(with_grad=True):
    def logp(switch, rates):
        own = np.where(switch[:, None] >= YEARS, rates[:, :1], rates[:, 1:])
        return (DISASTERS * np.log(own) - own).sum(axis=1) - rates.sum(axis=1)

    def grad(switch, rates):
        totals = np.cumsum(DISASTERS)[switch]
        early = totals / rates[:, 0] - switch - 1
        return np.column_stack([early, (DISASTERS.sum() - totals) / rates[:, 1] - YEARS[-1] + switch]) - 1

    params = {"switch": tg.integer(0, YEARS[-1]), "rates": tg.positive(2)}
    return tg.Model(logp, params, grad if with_grad else None)


def in_pymc():
    pm = pytest.importorskip("pymc")
    with pm.Model() as model:
        switch, rates = pm.DiscreteUniform("switch", 0, YEARS[-1]), pm.Exponential("rates", 1, shape=2)
        pm.Poisson("y", pm.math.switch(switch >= YEARS, rates[0], rates[1]), observed=DISASTERS)
    return model


def in_numpyro():
    numpyro = pytest.importorskip("numpyro")
    dist = numpyro.distributions

    def model():
        switch = numpyro.sample("switch", dist.DiscreteUniform(0, int(YEARS[-1])))
        rates = numpyro.sample("rates", dist.Exponential().expand([2]))
        numpyro.sample("y", dist.Poisson(rates[1 * (switch < YEARS)]), obs=DISASTERS)

    return tg.Model.from_numpyro(model)


@pytest.mark.parametrize(
    ("make", "kernel"),
    [
        (in_numpy, "auto"),
        *(
            pytest.param(*each, marks=slow)
            for each in [
                (in_numpy, "metropolis"),
                (in_numpy, "slice"),
                (in_pymc, "auto"),
                (in_numpyro, "hmc"),
            ]
        ),
    ],
)
def test_the_coal_mining_change_point(make, kernel):
    samples = tg.sample(make(), ess=1000, kernel=kernel)
    assert_means(samples, find_change_point())
    assert samples["switch"].dtype == np.int64


def mixture_in_jax():
    jnp = pytest.importorskip("jax.numpy")

    def logp(z, means):
        return -(((POINTS - means[z]) ** 2).sum() + ((means - jnp.array([-1, 1])) ** 2).sum()) / 2

    return tg.Model.from_jax(logp, {"z": tg.integer(0, 1, 8), "means": tg.real(2)})


def mixture_in_pymc():
    pm = pytest.importorskip("pymc")
    with pm.Model() as model:
        z, means = pm.Categorical("z", [0.5, 0.5], shape=8), pm.Normal("means", [-1, 1])
        pm.Normal("y", means[z], observed=POINTS)
    return model


def mixture_in_numpyro(**infer):
    numpyro = pytest.importorskip("numpyro")
    dist = numpyro.distributions

    def model():
        means = numpyro.sample("means", dist.Normal(np.array([-1, 1])).to_event(1))
        numpyro.deterministic("gap", means[1] - means[0])
        with numpyro.plate("point", 8):
            z = numpyro.sample("z", dist.Bernoulli(0.5), infer=infer)
            numpyro.sample("y", dist.Normal(numpyro.deterministic("own", means[z])), obs=POINTS)
        numpyro.deterministic("members", z.sum())

    return tg.Model.from_numpyro(model)


@slow
@pytest.mark.parametrize("make", [mixture_in_jax, mixture_in_pymc, mixture_in_numpyro])
def test_a_mixture_with_indicators(make):
    assert_means(tg.sample(make(), ess=2000), find_mixture())


@slow
def test_what_numpyro_asks_to_enumerate_is_summed_out():
    model = mixture_in_numpyro(enumerate="parallel")
    samples = tg.sample(model, ess=2000)
    assert samples.names.tolist() == ["means[0]", "means[1]", "gap"]
    assert_means(samples, {name: each for name, each in find_mixture().items() if "z" not in name})
    with pytest.raises(tg.InputError, match="none summed out"):
        tg.loo(samples, model)


@slow
@pytest.mark.parametrize("library", ["pymc", "numpyro"])
def test_a_count_without_a_bound_and_no_continuous_unknown(library):
    """Of a Poisson number, each is seen at even odds. So those unseen are Poisson with half the rate."""
    own = pytest.importorskip(library)
    if library == "pymc":
        with own.Model() as model:
            own.Binomial("seen", own.Poisson("count", 20), 0.5, observed=26)
    else:
        dist = own.distributions
        model = tg.Model.from_numpyro(
            lambda: own.sample("seen", dist.Binomial(own.sample("count", dist.Poisson(20)), 0.5), obs=26)
        )
    samples = tg.sample(model, ess=1000)
    assert_means(samples, {"count": 36})
    assert_allclose(samples.sd, 10**0.5, rtol=0.1)


def test_even_odds_are_not_flipped_in_step():
    samples = tg.sample(tg.Model(lambda k: np.zeros(len(k)), {"k": tg.integer(0, 1, 2)}), chains=4, draws=400)
    assert_allclose(np.mean(np.diff(samples["k"]) == 0, axis=1), 0.5, atol=0.1)


def test_the_verdict_sees_values_that_no_update_crosses_between():
    def logp(k, x):
        return -(x**2) / 2 + 30.0 * (k.sum(axis=1) - 3) ** 2

    with pytest.warns(tg.ConvergenceWarning, match=r"R-hat is beyond chance for k\["):
        tg.sample(tg.Model(logp, {"k": tg.integer(0, 1, 6), "x": tg.real()}), chains=16, draws=100)


def only(condition):
    return np.where(condition, 0, -np.inf)


COUPLED = {
    "an indicator and a number": (lambda k, x: -((x - 20 * k) ** 2) / 2, tg.integer(0, 1)),
    "a count and a number": (lambda k, x: -200 * (x - k) ** 2, tg.integer(0, 7)),
    "a fixed sum": (lambda k, x: only(k.sum(axis=1) == 3) - x**2, tg.integer(0, 3, 3)),
    "a weighted sum": (lambda k, x: only(k @ [1, 2] == 10) - x**2, tg.integer(0, 10, 2)),
    "equal bits": (lambda k, x: only(np.ptp(k, axis=1) == 0) - x**2, tg.integer(0, 1, 3)),
    "a count that is switched off": (
        lambda k, x: (
            only(k[:, 0] < 2) + xlogy(k[:, 1], 30 * k[:, 0]) - 30 * k[:, 0] - gammaln(k[:, 1] + 1) - x**2
        ),
        tg.integer(0, 99, 2),
    ),
}
STARTS = {"a weighted sum": [4, 3], "a count that is switched off": [1, 30]}


@pytest.mark.parametrize("name", COUPLED)
def test_unknowns_that_can_only_change_together_fail_the_verdict(name):
    logp, kind = COUPLED[name]
    init = {"k": STARTS[name], "x": 0.0} if name in STARTS else None
    with pytest.warns(tg.ConvergenceWarning, match="kept one value|R-hat is beyond chance for k"):
        tg.sample(tg.Model(logp, {"k": kind, "x": tg.real()}), chains=8, draws=100, init=init)


def test_a_value_that_is_certain_passes_the_verdict():
    def logp(k, x):
        return only(k[:, 0] == 1) - 40 * k[:, 1] - 40 * k[:, 2] - (x - 9 * k[:, 2]) ** 2 / 2

    samples = tg.sample(tg.Model(logp, {"k": tg.integer(0, 1, 3), "x": tg.real()}), ess=400)
    assert samples.converged and samples.mean[:3].tolist() == [1, 0, 0]


@slow
def test_a_bound_that_is_a_discrete_unknown_holds_in_masked_sites_and_factors():
    numpyro = pytest.importorskip("numpyro")
    uniform, y, counts = (
        numpyro.distributions.DiscreteUniform,
        np.array([3, 17, 9, 20, 12]),
        np.arange(20, 31.0),
    )

    def observed(y):
        numpyro.sample("y", uniform(1, numpyro.sample("n", uniform(1, 30))), obs=y)

    def factored():
        seen = pytest.importorskip("jax.numpy").asarray(y)
        numpyro.factor("y", uniform(1, numpyro.sample("n", uniform(1, 30))).log_prob(seen).sum())

    for fit in (tg.sample_each(observed, [{"y": y}])[0], tg.sample(tg.Model.from_numpyro(factored), ess=400)):
        assert_means(fit, {"n": np.average(counts, weights=counts**-5)})


def test_many_chains_and_an_extended_run_have_the_bits_of_a_whole_one(tmp_path):
    whole = tg.sample(in_numpy(), chains=64, draws=140)
    assert_means(whole, find_change_point())
    tg.sample(in_numpy(), chains=64, draws=60, out=tmp_path / "job")
    extended = tg.sample(in_numpy(), chains=64, draws=140, out=tmp_path / "job")
    assert_array_equal(extended["switch"], whole["switch"])
    assert_means(tg.sample(in_numpy(), ess=400, init=whole), find_change_point())


@slow
def test_each_data_set_has_its_own_discrete_unknowns():
    numpyro = pytest.importorskip("numpyro")
    dist = numpyro.distributions

    def model(y):
        k, x = numpyro.sample("k", dist.Categorical(np.full(3, 1 / 3))), numpyro.sample("x", dist.Normal())
        numpyro.sample("y", dist.Normal(k + x), obs=y)

    datasets = [{"y": np.full(rows, level)} for rows, level in [(1, 0.0), (3, 1.5), (2, 3.0)]]
    fits = tg.sample_each(model, datasets)
    for (_, fit), data in zip(fits.items(), datasets, strict=True):
        weights = softmax(stats.norm.logpdf(data["y"][0], np.arange(3), (1 + 1 / len(data["y"])) ** 0.5))
        assert_means(fit, {"k": weights @ np.arange(3)})


def test_mistakes_are_named():
    jnp = pytest.importorskip("jax.numpy")
    for call, message in [
        (lambda: tg.integer(3, 2), "low <= high"),
        (lambda: tg.integer(0, 2.5), "whole numbers"),
        (
            lambda: tg.sample(in_numpy(), init={"switch": 2.5, "rates": 1}),
            "switch must be a whole number from 0",
        ),
        (lambda: tg.sample(in_numpy(), kernel="tempering"), "takes no discrete"),
        (
            lambda: tg.sample(tg.Model.from_jax(lambda k: jnp.arange(3.0)[k], {"k": tg.integer(1, 3)})),
            "out of range",
        ),
    ]:
        with pytest.raises(tg.InputError, match=message):
            call()


@slow
def test_outside_jax_an_index_is_not_tried_beyond_a_bound_that_is_unknown():
    pm, pytensor = pytest.importorskip("pymc"), pytest.importorskip("pytensor")
    same = pytensor.compile.ops.wrap_py([pytensor.tensor.dscalar], [pytensor.tensor.dscalar])(
        lambda x: np.array(x)
    )
    with pm.Model() as model:
        index = pm.DiscreteUniform("index", 0, pm.DiscreteUniform("last", 0, 3))
        pm.Normal("y", same(pm.Normal("means", shape=4)[index]), observed=0.0)
    logp = make_target(adapt(model), 1).logp
    assert np.isfinite(logp(np.array([[0, 0, 0, 0, 2, 1], [0, 0, 0, 0, 2, 900.0]]).T)).tolist() == [
        True,
        False,
    ]
