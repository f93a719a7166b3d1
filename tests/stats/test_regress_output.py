"""A regression's summary and tests, and ridge with several responses."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import PredefinedSplit
from stats.panels import panel

import tallgrass as tg
from tallgrass.stats.regression.folds import assign_folds

FRAME = panel().assign(ab=lambda frame: 2 * frame.a)


def test_the_summary_and_walds_test_are_statsmodels():
    formula = "y ~ a * b + C(kind) + np.log(t)"
    fit = tg.regress(FRAME, formula, cov="cluster", groups="firm")
    peer = smf.ols(formula, FRAME).fit(cov_type="cluster", cov_kwds={"groups": FRAME.firm}, use_t=True)
    assert list(fit.summary()) == ["coef", "stderr", "t", "p", "low", "high"]
    assert_allclose(fit.summary(), peer.summary2().tables[1].loc[fit.names], rtol=1e-8)
    for text in ("a = b", "a:b = 0, C(kind)[T.q] = C(kind)[T.r]", "2 * a - np.log(t) / 3 = 1", "a = b = 0"):
        test, theirs = fit.wald(text), peer.f_test(text)
        assert_allclose(
            [test.statistic, test.pvalue, test.df, test.df_denom],
            [theirs.fvalue, theirs.pvalue, theirs.df_num, theirs.df_denom],
        )
    assert fit.wald("a = 0, 2 * a = 0").df == 1
    assert fit.wald("`b`").pvalue == pytest.approx(fit.summary().p["b"])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("c = 0", "these terms: Intercept, a, b"),
        ("a * b = 0", "can't be read"),
        ("ab = 0", "is aliased"),
        ("a = 0, a = 1", "contradict"),
        ("", "read|no coefficient"),
    ],
)
def test_constraints_that_cannot_be_tested_are_refused(text, said):
    with pytest.raises(tg.InputError, match=said):
        tg.regress(FRAME, "y ~ a + b + ab").wald(text)


def test_ridge_of_several_responses_is_scikit_learns(tmp_path):
    x, y = FRAME[["a", "b", "t"]], FRAME[["y", "spent", "x"]]
    peer = Ridge(50).fit(x, y, FRAME.w)
    by_formula = tg.regress(FRAME, "y + spent + x ~ a + b + t", "w", ridge=50, out=tmp_path / "job")
    for fit, new in [
        (by_formula, x),
        (tg.regress(x, y, FRAME.w, ridge=50), x),
        (tg.regress(x.to_numpy(), y, FRAME.w, ridge=50), x.to_numpy()),
    ]:
        assert fit.responses == ["y", "spent", "x"]
        assert_allclose(fit.summary(), np.vstack([peer.intercept_, peer.coef_.T]), rtol=1e-9)
        assert_allclose([fit.predict(new), fit.fitted], [peer.predict(x)] * 2, rtol=1e-8)
    assert "coef[spent]" in str(tg.load(tmp_path / "job"))
    penalties = [0.1, 30, 100, 3000]
    split = PredefinedSplit(assign_folds(np.arange(60), 10))
    chosen = RidgeCV(penalties, cv=split, scoring="neg_mean_squared_error").fit(x[:60], y[:60])
    fit = tg.regress(x[:60], y[:60], ridge=penalties)
    assert (fit.ridge, fit.cv_errors.min()) == (chosen.alpha_, pytest.approx(-chosen.best_score_))


def test_ridge_with_effects_leaves_those_alone():
    within = FRAME[["y", "a", "b"]] - FRAME.groupby("firm")[["y", "a", "b"]].transform("mean")
    assert_allclose(
        tg.regress(FRAME, "y ~ a + b | firm", ridge=300).coef,
        Ridge(300).fit(within[["a", "b"]], within.y).coef_,
    )


def test_more_constraints_than_the_clusters_can_test_are_refused():
    fit = tg.regress(FRAME, "y ~ a + b + x", cov="cluster", groups="kind")
    assert fit.wald("a = 0, b = 1e17").df == 2
    with pytest.raises(tg.InputError, match="only 2 of these 3"):
        fit.wald("a = 0, b = 0, x = 0")
