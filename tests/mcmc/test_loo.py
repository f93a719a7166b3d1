"""Leave-one-out, against ArviZ and a closed form."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import tallgrass as tg
from tallgrass.mcmc.diagnostics import psis

az = pytest.importorskip("arviz")
pytestmark = [pytest.mark.usefixtures("one_thread"), pytest.mark.slow]
IS_ARVIZ_1 = not az.__version__.startswith("0.")
DIFFERS = "ArviZ 1 gives other values for tied draws, and another standard error"

RNG = np.random.default_rng(0)
X = RNG.normal(size=40)
Y = 1.5 * X + RNG.normal(size=40)


def line(x, y):
    numpyro = pytest.importorskip("numpyro")
    slope = numpyro.sample("slope", numpyro.distributions.Normal())
    numpyro.sample("y", numpyro.distributions.Normal(slope * x), obs=y)


def in_numpyro(x=X, y=Y):
    return tg.Model.from_numpyro(line, x, y)


def in_pymc(x=X, y=Y):
    pm = pytest.importorskip("pymc")
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("slope") * pm.Data("x", x), observed=pm.Data("seen", y))
    return model


def in_stan(x=X, y=Y):
    pytest.importorskip("stanli")
    program = """
    data { int N; vector[N] x, y; } parameters { real slope; }
    model { slope ~ std_normal(); y ~ normal(slope * x, 1); }
    generated quantities {
      vector[N] log_lik;
      for (n in 1:N) log_lik[n] = normal_lpdf(y[n] | slope * x[n], 1);
    }
    """
    return tg.Model.from_stan(program, {"N": len(x), "x": x, "y": y})


def find_exact(x, y):
    precisions = 1 + x @ x - x**2
    return stats.norm.logpdf(y, x * (x @ y - x * y) / precisions, np.sqrt(1 + x**2 / precisions))


def by_arviz(samples, terms):
    ess = az.ess(samples.to_arviz().posterior, method="mean")
    share = np.hstack([np.ravel(each) for each in ess.values()]).mean() / terms[..., 0].size
    return az.loo(
        az.from_dict(posterior={"x": terms}, log_likelihood={"y": terms}), pointwise=True, reff=share
    )


@pytest.mark.parametrize("make", [in_numpyro, in_pymc, in_stan])
def test_it_equals_arviz_and_the_closed_form(make, monkeypatch):
    samples = tg.sample(model := make(), chains=8, draws=400)
    found = tg.loo(samples, model)
    assert_allclose(found.pointwise, find_exact(X, Y), atol=0.04)
    assert (found.problems, found.draws) == ([], 3200)
    monkeypatch.setattr("tallgrass.mcmc.loo._KEPT_NUMBERS", 3000)
    assert_allclose(tg.loo(samples, model).pointwise, found.pointwise, rtol=1e-12)
    if IS_ARVIZ_1:
        pytest.skip(DIFFERS)
    peer = by_arviz(samples, stats.norm.logpdf(Y, np.asarray(samples["slope"])[..., None] * X))
    assert_allclose([found.elpd, found.se, found.p], [peer.elpd_loo, peer.se, peer.p_loo], atol=1e-6, rtol=0)
    assert_allclose([found.pointwise, found.pareto_k], [peer.loo_i, peer.pareto_k], atol=1e-6, rtol=0)


@pytest.mark.skipif(IS_ARVIZ_1, reason=DIFFERS)
@pytest.mark.parametrize("seed", range(5))
def test_batches_of_any_size_with_repeated_draws_equal_arviz(seed):
    rng = np.random.default_rng(seed)
    terms = -np.abs(rng.standard_t(3, (500, 30)) * rng.lognormal(size=30)).repeat(rng.integers(1, 4, 500), 0)
    batches = np.split(terms, np.unique(rng.integers(1, len(terms), 6)))
    elpd, shapes, _ = psis.leave_out(batches, 30, psis.count_kept(len(terms), 0.6 * len(terms)))
    weights, expected = az.psislw(-terms.T, 0.6)
    assert_allclose([elpd, shapes], [np.logaddexp.reduce(weights + terms.T, axis=1), expected], atol=1e-8)


def test_a_term_that_no_unknown_moves_is_exact():
    assert_allclose(psis.leave_out([np.full((200, 1), -2.0)], 1, 41), [[-2], [0], [-2]])


def test_it_names_what_it_cannot_vouch_for_and_compares_in_pairs(tmp_path):
    x, y = np.append(X, 30), np.append(Y, -20)
    tg.sample(model := in_numpyro(x, y), ess=1000, out=tmp_path / "fit")
    with pytest.warns(tg.ConvergenceWarning, match=r"1 of 41 observations.*: y\[40\] \("):
        outlying = tg.loo(tmp_path / "fit", model, out=tmp_path / "loo")
    assert_array_equal(tg.load(tmp_path / "loo").pareto_k, outlying.pareto_k)
    assert not list((tmp_path / "loo").rglob("log_lik*"))
    right, wrong, shifted = (
        tg.loo(tg.sample(each, ess=2000), each)
        for each in (in_numpyro(), in_pymc(X[::-1]), in_numpyro(X, Y + 1))
    )
    gaps = find_exact(X, Y) - find_exact(X[::-1], Y)
    assert_allclose(right.compare(wrong), [gaps.sum(), (40 * gaps.var()) ** 0.5], rtol=0.02)
    for other in (outlying, shifted):
        with pytest.raises(tg.InputError, match="observe different values"):
            right.compare(other)


def test_samples_of_another_model_or_other_data_are_refused():
    samples = tg.sample(in_numpyro(), ess=200)
    for model, message in [
        (in_numpyro(X, np.append(Y[1:], 0)), "not drawn from this model"),
        (tg.Model(lambda slope: -(slope**2), {"slope": tg.real()}), "likelihood of each observation"),
    ]:
        with pytest.raises(tg.InputError, match=message):
            tg.loo(samples, model)


@pytest.mark.parametrize("library", ["numpyro", "pymc"])
def test_each_fit_has_its_own_without_its_padding(library, tmp_path):
    model, name = (line, "y") if library == "numpyro" else (in_pymc(), "seen")
    datasets = [{"x": X[:rows], name: Y[:rows]} for rows in (20, 27, 32)]
    with pytest.raises(tg.StoreError, match="loo=True"):
        _ = tg.sample_each(model, datasets, out=tmp_path / "job").loo
    fits = tg.sample_each(model, datasets, loo=True, out=tmp_path / "job")
    assert fits.padded.tolist() == [True, True, False]
    exact = [psis.add_up(find_exact(each["x"], each[name])) for each in datasets]
    assert_allclose(fits.loo[["elpd", "se"]], exact, atol=0.3)
    assert fits.loo.equals(tg.load(tmp_path / "job").loo)
