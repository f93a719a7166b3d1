"""`lstsq`, `regress` and `glm` by conjugate gradients."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.sparse.linalg import lsmr
from sklearn import linear_model

import tallgrass as tg


def make_awkward(seed, rows=300):
    """Units from 1e-3 to 1e3, a column twice, another in other units, one of zeros, and a close pair."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 30)) * (rng.random((rows, 30)) < 0.5)
    x[:, 1] = x[:, 0] + 1e-2 * rng.normal(size=rows)
    y = x @ rng.normal(size=30) + rng.normal(size=rows)
    x *= 10 ** rng.uniform(-3, 3, 30)
    return np.column_stack([x, x[:, 2], 3 * x[:, 3], np.zeros(rows)]), y


def make_words(rows=400, width=40_000, seed=0):
    rng = np.random.default_rng(seed)
    columns = np.minimum(rng.zipf(1.2, (rows, 20)), width) - 1
    cells = np.repeat(np.arange(rows), 20), columns.ravel()
    x = sparse.csr_array((np.ones(columns.size), cells), (rows, width))
    return x, x @ rng.normal(0, 0.3, width) + rng.normal(size=rows)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("ridge", [0.0, 1e-3, 10.0])
def test_awkward_columns_get_the_shortest_solution(seed, form, ridge):
    x, y = make_awkward(seed)
    exact = tg.lstsq(x, y, ridge=ridge)
    found = tg.lstsq(tg.read(form(x)).replanned(70), y, "iterative", ridge=ridge)
    # The shortest solution lies in the span of these, which leaves a problem of full rank.
    span = np.eye(33, 30)
    span[30, 2], span[31, 3] = 1, 3
    peer = span @ np.linalg.lstsq(np.vstack([x @ span, ridge**0.5 * span]), np.pad(y, (0, 33)))[0]
    assert found.converged and found.rank is None
    lengths = np.linalg.norm(x, axis=0)
    assert_allclose(found.coef * lengths, peer * lengths, atol=1e-7 * np.linalg.norm(y))
    assert_allclose(exact.coef * lengths, peer * lengths, atol=1e-7 * np.linalg.norm(y))
    assert_allclose([found.rss, exact.rss], np.sum((y - x @ peer) ** 2), rtol=1e-7)
    gradient = (x.T @ (y - x @ found.coef) - ridge * found.coef)[:-1] / np.sqrt(lengths**2 + ridge)[:-1]
    assert_allclose(found.residual, np.linalg.norm(gradient) / np.linalg.norm(y), atol=1e-13)


@pytest.mark.parametrize("ridge", [0.0, 1e-9, 1.0])
def test_wide_rows_agree_with_lsmr(ridge):
    x, y = make_words()
    found = tg.lstsq(x, np.column_stack([y, y**2]), "auto" if ridge else "iterative", ridge=ridge)
    for coef, target in zip(found.coef.T, (y, y**2), strict=True):
        peer = lsmr(x, target, ridge**0.5, 1e-14, 1e-14, maxiter=10_000)[0]
        assert_allclose(coef, peer, atol=1e-6 * np.abs(peer).max())
    assert found.converged and found.residual <= 1e-10


def test_a_miss_is_said_and_more_iterations_carry_on(tmp_path):
    x, y = make_words()
    with pytest.warns(tg.ConvergenceWarning, match="in 3 iterations.*max_iter"):
        assert not tg.lstsq(x, y, ridge=1.0, max_iter=3, out=tmp_path).converged
    assert_array_equal(tg.lstsq(x, y, ridge=1.0, out=tmp_path).coef, tg.lstsq(x, y, ridge=1.0).coef)


def test_weighted_ridge_predicts_saves_and_applies(tmp_path):
    x, y = make_words()
    weights = np.arange(400) % 4
    fit = tg.regress(x, y + 1e6, weights, ridge=2.0)
    peer = linear_model.Ridge(2.0, solver="sparse_cg", tol=1e-13).fit(x, y, weights)
    assert_allclose(fit.coef[1:], peer.coef_, atol=1e-7)
    assert_allclose(fit.fitted.compute() - 1e6, peer.predict(x), atol=1e-7)
    assert_allclose(fit.residuals.compute(), y - peer.predict(x), atol=1e-7)
    assert_allclose(fit.r2, peer.score(x, y, weights), rtol=1e-8)
    assert (fit.nobs, fit.dropped, fit.converged) == (300, 100, True)
    assert np.isnan(fit.stderr).all() and "stderr" not in repr(fit)
    fit.save(tmp_path / "fit")
    tg.apply(tmp_path / "fit", x, tmp_path / "new.npy")
    assert_array_equal(np.load(tmp_path / "new.npy"), fit.predict(x).compute())
    with pytest.raises(tg.InputError, match="no errors"):
        fit.cov_params()


def test_several_responses_of_far_columns_equal_the_exact_fit():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(200, 5)) + np.array([0, 1e8, 0, 5, 0]), rng.normal(size=(200, 2))
    exact, found = (tg.regress(x, y, method=each) for each in ("exact", "iterative"))
    assert_allclose(found.coef, exact.coef, rtol=1e-7)
    assert_allclose(found[1].residuals.compute(), exact[1].residuals.compute(), atol=1e-7)
    assert_allclose(found[0].log_likelihood, exact[0].log_likelihood)


def test_wide_logistic_and_poisson_agree_with_scikit_learn():
    x, y = make_words()
    counts = np.random.default_rng(0).poisson(np.exp(y.clip(-3, 3)))
    logistic = linear_model.LogisticRegression(C=0.5, tol=1e-12, solver="newton-cg").fit(x, y > 0)
    poisson = linear_model.PoissonRegressor(alpha=2 / 400, tol=1e-11, max_iter=10_000).fit(x, counts)
    for family, target, peer in (("logistic", y > 0, logistic), ("poisson", counts, poisson)):
        fit = tg.glm(x, target, family, ridge=2.0)
        assert fit.converged
        assert_allclose(fit.coef, np.append(peer.intercept_, peer.coef_), atol=1e-5)
    assert_allclose(fit.predict(x).compute(), poisson.predict(x), rtol=1e-4)


@pytest.mark.parametrize("family", ["logistic", "probit", "poisson", "gamma"])
def test_a_formula_with_an_offset_agrees_with_statsmodels(family):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(rng.normal(size=(300, 2)), columns=["a", "t"])
    frame = frame.assign(kind=rng.choice(list("pqr"), 300), w=rng.integers(0, 3, 300))
    frame["y"] = rng.gamma(2, np.exp(frame.a)) if family in ("poisson", "gamma") else rng.random(300) < 0.4
    frame["y"] = frame.y.astype(float)
    links = sm.families.links
    kind = {
        "logistic": sm.families.Binomial(),
        "probit": sm.families.Binomial(links.Probit()),
        "poisson": sm.families.Poisson(),
        "gamma": sm.families.Gamma(links.Log()),
    }[family]
    peer = sm.GLM.from_formula("y ~ a + kind", frame, family=kind, offset=frame.t, freq_weights=frame.w)
    peer = peer.fit(tol=1e-14, tol_criterion="params", maxiter=300)
    fit = tg.glm(frame, "y ~ a + kind + offset(t)", family, weights="w", method="iterative")
    assert_allclose(fit.coef, peer.params[fit.names], atol=1e-6)
    assert_allclose(fit.deviance, peer.deviance, rtol=1e-9)
    assert_allclose(fit.predict(frame).compute(), peer.predict(), rtol=1e-5)


def test_separation_is_refused():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(200, 3)), rng.random(200) < 0.5
    x[:, 2] = y & (np.arange(200) < 10)
    with pytest.raises(tg.InputError, match=r"separation.*ridge"):
        tg.glm(x, y, method="iterative")


@pytest.mark.parametrize("options", [{"cov": "hc1"}, {"ridge": [1, 2]}, {"absorb": np.arange(400) % 3}])
def test_what_needs_a_factor_is_refused(options):
    with pytest.raises(tg.InputError, match="iterative method"):
        tg.regress(*make_words(), **{"ridge": 1.0} | options)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_gap_is_named_or_dropped(form):
    x, y = make_awkward(0)
    x[17, 4] = np.nan
    with pytest.raises(tg.InputError, match=r"row 17, column 4.*fill"):
        tg.regress(form(x), y, ridge=1.0, method="iterative")
    found, exact = (
        tg.regress(form(x), y, ridge=1.0, method=each, missing="drop") for each in ("iterative", "exact")
    )
    assert found.dropped == 1
    assert_allclose(found.fitted.compute(), exact.fitted.compute(), atol=1e-6)


@pytest.mark.parametrize("ridge", [0.0, 1e-3])
def test_r2_is_about_the_mean_where_the_columns_span_a_constant(ridge):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"g": rng.choice(list("abc"), 200), "y": rng.normal(100, 1, 200)})
    x = rng.normal(size=(200, 2))
    calls = [(frame, "y ~ g - 1"), (np.column_stack([np.ones(200), x]), frame.y), (x, frame.y)]
    for call in calls + [(pd.get_dummies(frame.g, dtype=float), frame.y)] * (not ridge):
        exact, found = (
            tg.regress(*call, intercept=False, ridge=ridge, method=method)
            for method in ("exact", "iterative")
        )
        assert_allclose(found.r2, exact.r2, rtol=1e-6)
        assert exact.r2 < 0.1


def test_a_fit_may_have_only_an_intercept():
    frame = pd.DataFrame({"k": [1, 0, 4, 3], "t": [1.0, 2, 3, 10]})
    assert_allclose(tg.regress(frame, "k ~ 1", method="iterative").coef, [2])
    assert_allclose(tg.glm(frame, "k ~ offset(log(t))", "poisson", method="iterative").coef, np.log([8 / 16]))


def test_float32_rounding_is_not_fitted():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 3)).astype(np.float32)
    x, y = np.column_stack([x, x[:, 0] + x[:, 1]]), x[:, 0] + rng.normal(size=300)
    for fit in (tg.regress, tg.lstsq):
        with pytest.raises(tg.InputError, match=r"Predictors 0, 1, 3 .* but for their rounding"):
            fit(x, y, method="iterative")
        assert np.abs(fit(x, y, method="iterative", ridge=0.01).coef).max() < 1


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_a_sparse_column_far_from_zero_changes_no_slope(family):
    rng = np.random.default_rng(0)
    x, days = sparse.random_array((300, 1100), density=0.05, rng=rng), rng.integers(-3, 4, (300, 1))
    y, path = rng.poisson(np.exp(days[:, 0] / 3)), {"penalties": [0.5, 0.2], "folds": 2}
    ridge = tg.regress if family == "gaussian" else partial(tg.glm, family=family)
    tables = [sparse.hstack([days + shift, x], "csr") for shift in (0, 1.7e9)]
    tables.append(tg.read(days + 10.0).beside(tg.read(x.tocsr())))
    for fit in (
        lambda rows: ridge(rows, y, ridge=1.0, method="iterative"),
        lambda rows: tg.lasso(rows, y, family=family, **path),
    ):
        near, *others = map(fit, tables)
        for far in others:
            assert far.converged
            assert_allclose(far.coef[1:], near.coef[1:], atol=1e-5)
