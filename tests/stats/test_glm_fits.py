"""Generalised linear models by maximum likelihood, against statsmodels and pyfixest."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from stats.panels import ERRORS, assert_agrees, fixest, panel

import tallgrass as tg
from tallgrass.stats.regression import irls

FRAME = panel()
FAMILIES = {
    "logistic": ("won", sm.families.Binomial()),
    "probit": ("won", sm.families.Binomial(sm.families.links.Probit())),
    "poisson": ("visits", sm.families.Poisson()),
    "gamma": ("spent", sm.families.Gamma(sm.families.links.Log())),
}


def peer_fit(formula, family, frame=FRAME, fitting=(), **options):
    model = smf.glm(formula, frame, family=FAMILIES[family][1], **options)
    return model.fit(tol=1e-13, tol_criterion="params", maxiter=300, use_t=family == "gamma", **dict(fitting))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("weights", [None, "w"])
def test_it_agrees_with_statsmodels(family, weights):
    formula = f"{FAMILIES[family][0]} ~ a + b + kind + year"
    fit = tg.glm(FRAME, f"{formula} + offset(log(t))", family, weights=weights)
    peer = peer_fit(formula, family, offset=np.log(FRAME.t), var_weights=FRAME[weights] if weights else None)
    assert_agrees(fit, peer.params, peer.bse)
    assert_allclose([fit.deviance, fit.dispersion], [peer.deviance, peer.scale], rtol=1e-6)
    assert_allclose(fit.log_likelihood, peer.llf, rtol=1e-6)
    assert_allclose(fit.summary()[["low", "high"]], peer.conf_int().loc[fit.names], rtol=1e-5)
    assert_allclose(fit.residuals, peer.resid_response, atol=1e-7)
    assert_allclose(fit.leverage, peer.get_hat_matrix_diag(observed=False), rtol=1e-5)
    bounds = (
        peer.get_prediction(FRAME[:5], offset=np.log(FRAME.t[:5])).summary_frame().drop(columns="mean_se")
    )
    assert_allclose(fit.predict(FRAME[:5], interval="confidence"), bounds, rtol=1e-5)
    test, theirs = fit.wald("a = -b, kind[T.q] = 0"), peer.wald_test("a = -b, kind[T.q] = 0", scalar=True)
    assert_allclose([test.statistic, test.pvalue, test.df], [theirs.statistic, theirs.pvalue, 2], rtol=1e-4)


@pytest.mark.parametrize(("family", "response"), [("logistic", "won"), ("poisson", "spent")])
def test_robust_errors_and_a_response_that_is_not_whole(family, response):
    for ours, theirs in [
        ({"cov": "hc0"}, {"cov_type": "HC0"}),
        (ERRORS["worker"][0], {"cov_type": "cluster", "cov_kwds": {"groups": FRAME.worker}}),
    ]:
        peer = peer_fit(f"{response} ~ a + b", family, fitting=theirs)
        fit = tg.glm(FRAME, f"{response} ~ a + b", family, **ours)
        assert_agrees(fit, peer.params, peer.bse)
        assert fit.r2 == pytest.approx(1 - peer.deviance / peer.null_deviance)


@pytest.mark.parametrize("errors", ERRORS)
@pytest.mark.parametrize("weights", [None, "w"])
def test_poisson_with_effects_agrees_with_pyfixest(errors, weights):
    formula, (ours, theirs) = "visits ~ a + b | worker + firm + year", ERRORS[errors]
    fit = tg.glm(FRAME, formula, "poisson", weights=weights, **ours)
    peer = fixest("fepois", formula, FRAME, vcov=theirs, weights=weights)
    assert_agrees(fit, peer.coef(), peer.se())
    assert fit.nobs == peer._N and fit.separated == peer.n_separation_na > 0


@pytest.mark.parametrize("family", ["logistic", "probit"])
def test_binary_with_effects_agrees_with_pyfixest(family):
    fit = tg.glm(FRAME, "won ~ a + b | firm + year", family, cov="cluster", groups="firm")
    peer = fixest(
        "feglm",
        "won ~ a + b | firm + year",
        FRAME,
        family=family.replace("logistic", "logit"),
        vcov={"CRV1": "firm"},
    )
    assert_agrees(fit, peer.coef(), peer.se())


@pytest.mark.parametrize("family", FAMILIES)
def test_effects_are_as_indicator_columns(family):
    response, frame = FAMILIES[family][0], FRAME.assign(won=FRAME.won.mask(FRAME.firm == 3, 1))
    fit = tg.glm(frame, f"{response} ~ a + region + offset(b) | firm + year", family, cov="hc0")
    frame = frame[frame.firm != 3] if response == "won" else frame
    plain = tg.glm(frame, f"{response} ~ a + C(firm) + C(year) + offset(b)", family, cov="hc0")
    assert fit.aliased == ["region"] and fit.separated == len(FRAME) - len(frame)
    assert_allclose(fit.summary().loc["a"], plain.summary().loc["a"], rtol=1e-6)
    assert_allclose(fit.predict(frame), plain.fitted, rtol=1e-7)
    one = tg.glm(frame, f"{response} ~ a", family, absorb="firm")
    assert_allclose(
        one.summary().loc["a"],
        tg.glm(frame, f"{response} ~ a + C(firm)", family).summary().loc["a"],
        rtol=1e-6,
    )


@pytest.mark.parametrize(
    ("family", "formula", "said"),
    [
        ("logistic", "I(a > 0.3) ~ a + b", "separation: a"),
        ("probit", "I(a + b > 0) ~ a + b", "separation: a, b "),
        ("logistic", "won ~ a + rare", "separation: rare can predict 4 rows"),
        ("probit", "won ~ a + rare | firm + year", "separation: rare can"),
        ("logistic", "won ~ a + C(rare)", r"separation: C\(rare\)\[T.1\]"),
        ("poisson", "visits ~ a + rare", "separation: rare can"),
        ("poisson", "visits ~ a + I(b + rare) + b | firm + year", r"separation: I\(b \+ rare\), b can"),
        ("poisson", "I(0 * visits) ~ a", "never varies, so Intercept"),
    ],
)
def test_separation_is_named(family, formula, said):
    frame = FRAME.assign(rare=FRAME.index.isin(FRAME.query("won == 0 and visits == 0").index[:4]).astype(int))
    with pytest.raises(tg.InputError, match=said):
        tg.glm(frame, formula, family)


def test_ridge_gives_a_separated_fit_a_maximum():
    from sklearn.linear_model import LogisticRegression

    x, y = FRAME[["a", "b"]].to_numpy(), (FRAME.a > 0.3).to_numpy(int)
    peer = LogisticRegression(C=1 / 2, solver="newton-cholesky", tol=1e-13).fit(x, y)
    assert_allclose(tg.glm(x, y, ridge=2).coef, [*peer.intercept_, *peer.coef_[0]], rtol=1e-7)


@pytest.mark.parametrize("formula", ["won ~ a + b", "won ~ a + b | firm + year"])
def test_a_far_row_that_is_predicted_well_is_no_separation(formula):
    frame = pd.concat([FRAME, FRAME[:1].assign(a=-999_999_999, won=0)])
    assert_allclose(tg.glm(frame, formula).coef, tg.glm(FRAME, formula).coef, rtol=1e-7)


@pytest.mark.parametrize("formula", ["won ~ a + b", "won ~ a + b | firm + year"])
def test_a_column_far_from_zero_costs_neither_rounds_nor_digits(formula):
    near = FRAME.assign(b=(1000 * FRAME.b).round())
    fit, peer = (
        tg.glm(far := near.assign(b=near.b + 1.7e12), formula, "probit"),
        tg.glm(near, formula, "probit"),
    )
    assert_allclose(fit.summary().loc[["a", "b"]], peer.summary().loc[["a", "b"]], rtol=1e-6)
    assert_allclose(fit.predict(far), peer.fitted, atol=1e-6)
    assert fit.iterations <= peer.iterations + 1


def test_a_skewed_gamma_with_effects_converges():
    frame = FRAME.assign(spent=np.random.default_rng(0).gamma(0.25, np.exp(0.3 * FRAME.a)))
    fit = tg.glm(frame, "spent ~ a | worker", "gamma")
    score = (frame.spent / fit.fitted.compute() - 1).dropna()
    assert abs(score @ frame.a[score.index]) < 1e-6 and score.groupby(frame.worker).sum().abs().max() < 1e-6


def test_effects_that_separate_together_leave_out_the_row():
    rows = [(worker, firm, count) for worker, firm in [(0, 0), (1, 1)] for count in (1, 4, 2)] + [(0, 1, 0)]
    frame = pd.DataFrame(rows, columns=["worker", "firm", "visits"]).assign(a=[0, 2, 1, 1, 3, 0, 5])
    fit = tg.glm(frame, "visits ~ a | worker + firm", "poisson")
    assert (fit.separated, fit.converged) == (1, True)
    assert_allclose(fit.coef, tg.glm(frame[:-1], "visits ~ a | worker", "poisson").coef, rtol=1e-6)


def test_a_tall_fit_starts_from_some_rows_and_takes_few_passes(monkeypatch):
    rng, passes = np.random.default_rng(0), []
    x = rng.normal(size=(200_000, 4))
    y = (x @ [1, -2, 0.5, 0] > rng.logistic(size=len(x))).astype(float)
    monkeypatch.setattr(irls, "_SAMPLE_NUMBERS", 100_000)
    monkeypatch.setattr(
        irls,
        "sum_rows",
        lambda run, table, *rest, whole=irls.sum_rows: passes.append(table.rows) or whole(run, table, *rest),
    )
    fit, peer = tg.glm(x, y), sm.Logit(y, sm.add_constant(x)).fit(disp=0, tol=1e-12)
    assert_allclose([fit.coef, fit.stderr], [peer.params, peer.bse], rtol=1e-6)
    assert passes.count(len(x)) <= 4


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_units_of_a_response_do_not_matter(scale):
    for family in ("poisson", "gamma"):
        fits = [
            tg.glm(FRAME, f"I(spent * {each}) ~ a | firm + year", family, cov="hc1") for each in (1, scale)
        ]
        assert_allclose(*(each.summary() for each in fits), rtol=1e-6)


@pytest.mark.parametrize(
    ("family", "said"), [("logistic", "from 0 to 1"), ("poisson", "0 or more"), ("gamma", "above 0")]
)
def test_a_response_out_of_range_is_refused(family, said):
    with pytest.raises(tg.InputError, match=said):
        tg.glm(FRAME, "y ~ a", family)
