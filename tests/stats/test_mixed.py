import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, optimize, stats
from stats.designs import make_design, simulate_groups

import tallgrass as tg

pytestmark = pytest.mark.filterwarnings("error::tallgrass.ConvergenceWarning")


@pytest.mark.parametrize("number", range(7))
def test_lme4s_own_data(number, reference_data):
    known = json.loads((reference_data / "lme4/reference.json").read_text())[number]
    (path,) = (reference_data / "lme4").glob(f"{known['data']}.csv*")
    fit = tg.mixed(path, known["formula"], known["reml"])
    assert_allclose([fit.coef, fit.stderr], [known["coef"], known["stderr"]], rtol=2e-5)
    assert_allclose(fit.components().estimate, known["sd_or_correlation"], atol=2e-5)
    assert_allclose(fit.log_likelihood, known["log_likelihood"], rtol=0, atol=1e-5)
    assert (fit.method, fit.singular) == ("exact", known["data"] == "Dyestuff2")
    check_iterating(fit, tg.mixed(path, known["formula"], known["reml"], method="iterative"))


def check_iterating(exact, probed):
    """The stated errors are standard errors."""
    known, found = exact.components(), probed.components()
    assert (np.abs(found.variance - known.variance) <= 4 * found.probe_error + 1e-4 * known.stderr).all()
    assert (found.probe_error <= 0.1 * found.stderr).all()
    assert abs(probed.log_likelihood - exact.log_likelihood) <= 4 * probed.log_likelihood_error + 1e-6
    assert (np.abs(probed.coef - exact.coef) <= 0.05 * exact.stderr).all()


class Dense:
    """The textbook's formulas, on the covariance of all the rows. A term is its columns and its ids."""

    def __init__(self, y, x, terms, weights, reml):
        self.y, self.x, self.weights, self.reml = np.asarray(y), np.asarray(x), np.asarray(weights), reml
        self.terms = [(np.column_stack(z), pd.factorize(ids, sort=True)[0]) for z, ids in terms]

    def fit(self, covariances, noise):
        parts = zip(self.terms, covariances, strict=True)
        whole = sum(z @ each @ z.T * (ids[:, None] == ids) for (z, ids), each in parts)
        factor = linalg.cho_factor(whole + np.diag(noise / self.weights))
        precision = self.x.T @ linalg.cho_solve(factor, self.x)
        coef = np.linalg.solve(precision, self.x.T @ linalg.cho_solve(factor, self.y))
        pulls = linalg.cho_solve(factor, residuals := self.y - self.x @ coef)
        deviance = 2 * np.log(np.diag(factor[0])).sum() + residuals @ pulls + len(pulls) * np.log(2 * np.pi)
        deviance += self.reml * np.linalg.slogdet(precision / (2 * np.pi))[1]
        return -deviance / 2, coef, np.linalg.inv(precision), pulls


def check_maximum(fit, dense):
    covariances = [np.outer(sd, sd) * fit.correlations[name].fillna(0).values for name, sd in fit.sd.items()]
    log_likelihood, coef, covariance, pulls = dense.fit(covariances, fit.sigma**2)
    assert_allclose(fit.log_likelihood, log_likelihood, rtol=0, atol=1e-7)
    assert_allclose(fit.coef, coef, rtol=1e-5)
    assert_allclose(fit.cov_params(), covariance, rtol=1e-4, atol=1e-7)
    assert_allclose(fit.residuals.compute(), fit.sigma**2 * pulls / dense.weights, atol=1e-4)
    for (z, ids), own, effects in zip(dense.terms, covariances, fit.effects.values(), strict=True):
        expected = pd.DataFrame(z * pulls[:, None]).groupby(ids).sum() @ own
        assert_allclose(effects, expected, atol=1e-4 * np.abs(expected.values).max() + 1e-9)
    rng = np.random.default_rng(0)
    for _ in range(6):
        turns = [rng.normal(0, 0.003, each.shape) * (each != 0) for each in covariances]
        sizes = [np.sqrt(np.diag(each)).clip(1e-300) for each in covariances]
        turns = [np.eye(len(sd)) + each * sd[:, None] / sd for each, sd in zip(turns, sizes, strict=True)]
        moved = [turn @ each @ turn.T for turn, each in zip(turns, covariances, strict=True)]
        assert dense.fit(moved, fit.sigma**2 * rng.normal(1, 0.003))[0] < log_likelihood


def list_terms(d):
    one = np.ones(len(d))
    kinds = [1.0 * (d.kind == each) for each in "pqr"]
    return {
        "(1 + x | worker)": [([one, d.x], d.worker)],
        "(large | worker) + (1 | firm)": [([one, d.large], d.worker), ([one], d.firm)],
        "(x || worker) + (z | firm)": [([one, d.x], d.worker), ([one, d.z], d.firm)],
        "(1 | island) + (1 | worker)": [([one], d.island), ([one], d.worker)],
        "(1 | firm/plant) + (0 + x | worker)": [
            ([one], d.plant.astype(str) + d.firm),
            ([one], d.firm),
            ([d.x], d.worker),
        ],
        "(0 + kind | worker) + (1 | firm)": [(kinds, d.worker), ([one], d.firm)],
    }


@pytest.mark.parametrize("random", list_terms(make_design()))
@pytest.mark.parametrize(("reml", "weights"), [(True, None), (False, "w")])
def test_unbalanced_designs_reach_the_maximum(random, reml, weights):
    d = make_design()
    table, formula = tg.read(d).replanned(150), f"y ~ x + {random} + z + offset(t)"
    fit = tg.mixed(table, formula, reml, weights)
    x = np.column_stack([np.ones(len(d)), d.x, d.z])
    check_maximum(fit, Dense(d.y - d.t, x, list_terms(d)[random], d.w if weights else x[:, 0], reml))
    check_iterating(fit, tg.mixed(table, formula, reml, weights, method="iterative"))


def test_a_balanced_design_has_the_tests_and_bounds_of_its_analysis_of_variance():
    rng, group = np.random.default_rng(0), np.repeat(np.arange(12), 5)
    d = pd.DataFrame(
        {"y": 2 * rng.normal(size=12)[group] + rng.normal(size=60), "g": group, "arm": group % 3}
    )
    fit, means = tg.mixed(d, "y ~ C(arm) + (1 | g)"), d.groupby("g").y.mean()
    classical = stats.f_oneway(*(means[means.index % 3 == arm] for arm in range(3)))
    test = fit.wald("C(arm)[T.1] = 0, C(arm)[T.2] = 0")
    assert_allclose([test.statistic, test.pvalue, test.df_denom], [*classical, 9], rtol=1e-4)
    assert_allclose(fit.df, 9, rtol=1e-4)
    within = ((d.y - means[group].values) ** 2).sum()
    bounds = np.sqrt(within / stats.chi2.ppf([0.975, 0.025], 48))
    assert_allclose(fit.components().loc["Residual"][["low", "high"]].values[0], bounds, rtol=1e-4)


@pytest.mark.slow
def test_intervals_cover_with_ten_groups():
    fits = [tg.mixed(simulate_groups(seed), "y ~ x + (1 | group)") for seed in range(200)]
    for (low, high), truth, most in (
        (np.array([each.conf_int()[1] for each in fits]).T, 1, 0.98),
        (np.array([each.components()[["low", "high"]].values[0] for each in fits]).T, 0.7, 0.99),
    ):
        assert 0.92 <= np.mean((low <= truth) & (truth <= high)) <= most


def test_a_correlation_of_one_and_a_variance_of_zero_are_named():
    rng, group = np.random.default_rng(3), np.repeat(np.arange(15), 8)
    x, noise = np.tile(np.linspace(-1, 1, 8), 15), rng.normal(size=(15, 8))
    noise -= np.linalg.lstsq(design := np.vander(x[:8], 2), noise.T)[0].T @ design.T
    d = pd.DataFrame({"x": x, "g": group, "flat": noise.ravel()})
    d["y"] = d.flat + 2 * rng.normal(size=15)[group] * (1 - x / 2)
    fit = tg.mixed(d, "y ~ x + (x | g)")
    assert fit.singular and fit.notes == ["The correlation of Intercept and x by g is -1."]
    dense = Dense(d.y, np.vander(x, 2, True), [([1 + 0 * x, x], group)], 1 + 0 * x, True)
    best = optimize.minimize(lambda at: -dense.fit([np.outer(at[:2], at[:2])], at[2] ** 2)[0], [2, -1, 1])
    assert_allclose([*fit.sd["g"], fit.sigma], np.abs(best.x), rtol=1e-4)
    flat = tg.mixed(d, "flat ~ x + (1 | g)")
    assert flat.notes == ["The variance of Intercept by g is 0."] and flat.sd["g"]["Intercept"] == 0
    assert_allclose(flat.stderr, tg.regress(d, "flat ~ x").stderr)
    assert flat.components().low.iloc[0] == 0 < flat.components().high.iloc[0]


@pytest.mark.parametrize("method", ["exact", "iterative"])
def test_far_columns_and_little_noise_cost_no_digits(method):
    d = make_design().round(3)
    effects = np.random.default_rng(0).normal(0, 300, 40)[d.worker]
    near = tg.mixed(d.assign(y=d.y + effects), "y ~ x + (x | worker) + (1 | firm)", method=method)
    far = tg.mixed(
        d.assign(y=d.y + effects + 1e8, x=d.x + 1e5), "y ~ x + (x | worker) + (1 | firm)", method=method
    )
    assert_allclose([far.sigma, far.coef[1], far.stderr[1]], [near.sigma, near.coef[1], near.stderr[1]], 1e-5)
    assert_allclose(far.sd["worker"]["x"], near.sd["worker"]["x"], rtol=1e-5)


def test_stored_parts_give_the_same_fit_with_the_same_bits_anywhere(monkeypatch, two_workers, tmp_path):
    make_design().to_parquet(path := tmp_path / "rows.parquet")
    call = tg.read(path).replanned(150), "y ~ x + (x | worker) + (1 | firm)", True, "w"
    held = tg.mixed(*call, method="iterative")
    monkeypatch.setattr("tallgrass.stats.effects.cells.MOST_HELD_CODES", 0)
    monkeypatch.setattr("tallgrass.stats.effects.cells.PART_CODES", 2000)
    stored = tg.mixed(*call, method="iterative")
    assert_allclose(stored.components(), held.components(), rtol=1e-4)
    elsewhere = tg.mixed(*call, method="iterative", client=two_workers, out=tmp_path / "job")
    assert elsewhere.to_dict() == stored.to_dict()


def test_it_predicts_saves_and_applies(tmp_path):
    d = make_design()
    fit = tg.mixed(d, "y ~ x + kind + (x | worker) + (1 | firm)")
    fit.save(tmp_path / "fit")
    loaded, new = tg.load(tmp_path / "fit"), d.drop(columns="y").iloc[:5]
    assert_allclose(loaded.predict(new).compute(), fit.fitted.compute()[:5])
    pd.testing.assert_frame_equal(loaded.effects["firm"], fit.effects["firm"])
    new.assign(firm="another").to_csv(tmp_path / "new.csv", index=False)
    tg.apply(tmp_path / "fit", tmp_path / "new.csv", tmp_path / "means.npy")
    expected = fit.fitted.compute()[:5] - fit.effects["firm"].Intercept[new.firm]
    assert_allclose(np.load(tmp_path / "means.npy"), expected)
    with pytest.raises(tg.InputError, match='numbers for the levels of "worker"'):
        fit.predict(new.assign(worker="w" + new.worker.astype(str)))


def test_spellings_of_one_model_agree():
    d = make_design()[["y", "x", "worker", "firm", "plant"]]
    fit = tg.mixed(d, "y ~ x + (1 | firm/plant) + (x || worker)")
    other = tg.mixed(d, "y ~ (1|plant:Firm) + (1|Firm) + . + (1|worker) + (0+x|worker)")
    assert list(fit.sd) == ["plant:firm", "firm", "worker"]
    assert_array_equal(fit.components(), other.components())
    assert tg.mixed(d, "y ~ (1 | firm) - 1").names == []
    aliased = tg.mixed(d, "y ~ x + I(2 * x) + (1 | firm)")
    assert aliased.aliased == ["I(2 * x)"] and np.isnan(aliased.summary().iloc[-1]).all()


@pytest.mark.parametrize("formula", ["y ~ firm + (1 | firm)", "y ~ (1 | firm) + (1 | same)"])
def test_variances_that_the_data_leave_open_are_flagged(formula):
    d = make_design()
    with pytest.warns(tg.ConvergenceWarning, match="don't determine"):
        assert not tg.mixed(d.assign(same=d.firm), formula).converged


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x", "use regress"),
        ("y ~ x | firm", "no random term"),
        ("y ~ (1 | worker) | firm", "no random term"),
        ("y ~ (1 | frim)", "firm"),
        ("y ~ (1 | firm + plant)", "can't be a grouping"),
        ("y ~ (0 | firm)", "0 columns"),
        ("y ~ (C(worker) | firm)", "group:category"),
        ("y ~ (1 | firm) + (x | firm)", "Intercept twice"),
        ("y ~ (x + large | firm)", "large depends"),
        ("y ~ (1 | x)", "fewer effects than rows"),
        ("y + z ~ (1 | firm)", "one response"),
        ("x ~ large + (1 | firm)", "exactly"),
    ],
)
def test_bad_formulas_are_refused(formula, message):
    with pytest.raises(tg.InputError, match=message):
        tg.mixed(make_design(), formula)


def test_other_operations_point_here_and_a_family_is_refused():
    with pytest.raises(tg.InputError, match=r"\(1 \+ x \| firm\) is a random effect, which mixed fits"):
        tg.regress(make_design(), "y ~ x + (1 + x | firm)")
    with pytest.raises(tg.InputError, match="only a Gaussian"):
        tg.mixed(make_design(), "y ~ (1 | firm)", family="logistic")


@pytest.mark.parametrize("method", ["exact", "iterative"])
@pytest.mark.parametrize("middle", [10, 100])
def test_uncorrelated_terms_that_explain_nothing_alone_reach_the_higher_maximum(middle, method):
    rng, (a, t) = np.random.default_rng(1), np.indices((20, 10)).reshape(2, -1)
    x, y = (
        middle + t - 4.5,
        rng.normal(size=20)[a] + rng.normal(2, 1, 20)[a] * (t - 4.5) + rng.normal(size=200),
    )
    fit = tg.mixed(pd.DataFrame({"a": a, "x": x, "y": y}), "y ~ x + (x || a)", method=method)
    # At the other maximum both variances are 0, and the noise is 3.6.
    assert 0.85 < fit.sigma < 1.15 and not fit.singular
    assert_allclose(fit.sd["a"]["Intercept"] / fit.sd["a"]["x"], middle, rtol=0.1)


def test_an_interaction_may_be_written_in_either_order():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"a": np.arange(300) % 15, "x": rng.normal(size=300), "f": rng.choice(["p", "q"], 300)}
    )
    frame["y"] = rng.normal(size=15)[frame.a] * frame.x + rng.normal(size=300)
    one, other = (tg.mixed(frame, f"y ~ x*f + (0 + {term} | a)") for term in ("x:f", "f:x"))
    assert_allclose(other.log_likelihood, one.log_likelihood)


def test_ids_that_have_lost_their_zeros_or_digits_do_not_pass_for_new_levels(tmp_path):
    rng, a = np.random.default_rng(0), np.arange(120) % 12
    frame = pd.DataFrame({"zip": [f"{1000 * each + 7:05}" for each in a], "tenth": a / 10})
    frame["y"] = 5 * rng.normal(size=12)[a] + rng.normal(size=120)
    frame.to_csv(path := tmp_path / "all.csv", index=False)
    frame[10:12].to_csv(tmp_path / "some.csv", index=False)
    fit = tg.mixed(path, "y ~ 1 + (1 | zip)")
    for same in (frame, path, tmp_path / "some.csv"):
        assert_allclose(np.asarray(fit.predict(same))[-2:], np.asarray(fit.fitted)[-2:])
    with pytest.raises(tg.InputError, match='"zip" such as 0'):
        fit.predict(pd.read_csv(path)).compute()
    with pytest.raises(tg.InputError, match='"tenth" such as 0'):
        tg.mixed(frame, "y ~ 1 + (1 | tenth)").predict(frame.astype({"tenth": "float32"})).compute()
