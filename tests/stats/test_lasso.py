import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from sklearn.linear_model import ElasticNet, enet_path

import tallgrass as tg
from tallgrass.cli.main import main
from tallgrass.engine.run import Run
from tallgrass.stats.regression.folds import assign_folds


def make_rows(rows, width, seed=0, density=1.0):
    """With a close pair of columns, a constant one and an empty one, in many units."""
    rng = np.random.default_rng(seed)
    x = rng.normal(1, 1, (rows, width)) * (rng.random((rows, width)) < density)
    x[:, 1] = x[:, 0] * (1 + 0.05 * rng.normal(size=rows))
    y = x[:, :6] @ [1, 1, -1, 0.5, 2, -0.3] + rng.normal(size=rows) / 2
    x[:, -2:] = 0.1, 0
    return x * 10 ** rng.uniform(-2, 2, width), y


def standardize(x, weights=None):
    mean = np.average(x, 0, weights)
    sd = np.sqrt(np.average((x - mean) ** 2, 0, weights))
    sd[sd <= 1e-12 * np.abs(mean)] = np.inf
    return (x - mean) / sd, sd


def find_violation(fit, x, y, mean=lambda eta: eta, offset=0.0):
    """Of the optimality conditions, along the whole path."""
    z, sd = standardize(x)
    path = fit.path.toarray()
    residuals = y[:, None] - mean(path[:, 0] + x @ path[:, 1:].T + np.reshape(offset, (-1, 1)))
    slopes = path[:, 1:] * np.where(np.isinf(sd), 0, sd)
    l1, l2 = np.outer([fit.l1_ratio, 1 - fit.l1_ratio], fit.penalties)[..., None]
    pull = residuals.T @ z / len(y) - l2 * slopes
    excess = np.where(slopes, np.abs(pull - l1 * np.sign(slopes)), np.abs(pull) - l1)
    return max(excess.max(), np.abs(residuals.mean(axis=0)).max())


@pytest.fixture
def passes(monkeypatch):
    seen, begin = [], Run.begin_step

    def counted(run, name, plan=None, table=None):
        seen.extend([name] * (table is not None))
        return begin(run, name, plan, table)

    monkeypatch.setattr(Run, "begin_step", counted)
    return seen


@pytest.fixture(params=["summarized", "streamed"])
def route(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr("tallgrass.stats.lasso.lasso._MOST_SUMMARIZED_COLUMNS", 0)


@pytest.mark.parametrize("l1_ratio", [1.0, 0.4])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_the_weighted_path_and_its_errors_agree_with_scikit_learn(l1_ratio, form, route):
    x, y = make_rows(203, 12, density=0.6)
    weights, folds = np.arange(203) % 4 / 2, assign_folds(np.arange(203), 4)
    fit = tg.lasso(tg.read(form(x)).replanned(50), y, l1_ratio, 12, 4, weights=weights)
    (z, sd), errors = standardize(x, weights), []
    for penalty, coef in zip(fit.penalties, fit.path.toarray(), strict=True):
        peer = ElasticNet(penalty, l1_ratio=l1_ratio, tol=1e-13, max_iter=10**6)
        assert_allclose(coef[0] + x @ coef[1:], peer.fit(z, y, weights).predict(z), atol=1e-6)
        assert_allclose(coef[1:-2] * sd[:-2], peer.coef_[:-2], atol=1e-5)
        squares = [(y - peer.fit(z, y, weights * (folds != at)).predict(z)) ** 2 for at in range(4)]
        errors.append(np.average(np.choose(folds, squares), weights=weights))
    assert_allclose(fit.cv_errors, errors, rtol=1e-6)
    assert fit.nonzero[0] == 0 < fit.nonzero[1] and not fit.path[:, -2:].nnz
    assert fit.penalty == fit.penalties[np.argmin(errors)]
    assert_array_equal(fit.coef, fit.path.toarray()[np.argmin(errors)])
    assert_allclose(fit.predict(form(x)).compute(), fit.coef[0] + x @ fit.coef[1:], atol=1e-10)
    assert fit.converged and fit.gaps.max() <= 1e-7 and fit.nobs == 152


def test_narrow_data_takes_one_pass_however_it_is_conditioned(passes):
    x, y = make_rows(500, 30)
    x[:, 7], x[:, 8] = x[:, 4], x[:, 2] * (1 + 1e-6 * np.sin(np.arange(500)))
    fit = tg.lasso(x, y)
    assert len(passes) == 1 and fit.converged and len(fit.penalties) == 100
    assert find_violation(fit, x, y) < 1e-7


@pytest.mark.parametrize(("form", "density"), [(np.asarray, 1.0), (sparse.csr_array, 0.1)])
def test_wide_data_takes_a_few_passes(form, density, passes):
    x, y = make_rows(120, 4000, density=density)
    fit = tg.lasso(form(x), y, penalties=30, folds=3)
    assert len(passes) <= 12 and fit.converged and len(fit.penalties) == 30
    assert find_violation(fit, x, y) < 1e-7


@pytest.mark.parametrize("l1_ratio", [1.0, 0.5])
def test_a_gap_bounds_the_distance_from_the_minimum(l1_ratio, monkeypatch):
    monkeypatch.setattr("tallgrass.stats.lasso.descent._MOST_ROUNDS", 0)
    x, y = make_rows(100, 10)
    with pytest.warns(tg.ConvergenceWarning, match="duality gap"):
        fit = tg.lasso(x, y, l1_ratio, 8, None)
    z = standardize(x)[0]
    best = enet_path(z, y - y.mean(), l1_ratio=l1_ratio, alphas=fit.penalties, tol=1e-12, max_iter=10**6)[1]
    size = l1_ratio * np.abs(best).sum(axis=0) + (1 - l1_ratio) * (best**2).sum(axis=0) / 2
    least = ((y[:, None] - y.mean() - z @ best) ** 2).mean(axis=0) / 2 + fit.penalties * size
    assert (fit.gaps >= 1 - least / (y.var() / 2) - 1e-12).all() and not fit.converged


@pytest.mark.parametrize(("width", "form"), [(10, np.asarray), (1500, sparse.csr_array)])
@pytest.mark.parametrize("family", ["logistic", "poisson"])
def test_a_family_meets_its_optimality_conditions(family, width, form):
    x, eta = make_rows(150, width, density=0.3)
    rng, mean = np.random.default_rng(0), special.expit if family == "logistic" else np.exp
    y = 1.0 * (rng.random(150) < mean(eta - 1)) if family == "logistic" else rng.poisson(mean(eta / 2))
    fit = tg.lasso(form(x), y, 0.9, 15, 3, family, tol=1e-10)
    assert fit.converged and np.argmin(fit.cv_errors) > 0
    assert find_violation(fit, x, y, mean) < 1e-4


def test_a_poisson_formula_with_an_offset_agrees_with_statsmodels():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"a": rng.normal(size=300), "kind": rng.choice(list("pqr"), 300), "t": rng.random(300)}
    )
    frame["y"] = rng.poisson(np.exp(frame.a / 2 + 3 * frame.t))
    fit = tg.lasso(frame, "y ~ a + kind + offset(3 * t)", 1, [0.05], None, "poisson", standardize=False)
    peer = sm.GLM.from_formula("y ~ a + kind", frame, family=sm.families.Poisson(), offset=3 * frame.t)
    peer = peer.fit_regularized(alpha=[0, 0.05, 0.05, 0.05], cnvrg_tol=1e-12, maxiter=2000)
    assert_allclose(fit.coef, peer.params[fit.names], atol=1e-5)
    assert_allclose(fit.fitted.compute(), peer.fittedvalues, rtol=1e-4)


def test_without_an_intercept_or_scaling_it_is_scikit_learns(route):
    x, y = make_rows(80, 8)
    fit = tg.lasso(x, y, 1, [0.1], None, intercept=False, standardize=False)
    peer = ElasticNet(0.1, l1_ratio=1, fit_intercept=False, tol=1e-14, max_iter=10**7).fit(x, y)
    assert_allclose(fit.predict(x).compute(), peer.predict(x), atol=1e-6)


def test_far_columns_and_a_far_response_change_no_slope(route):
    x, y = (np.round(each * 1024) / 1024 for each in make_rows(100, 8))
    near, far = (tg.lasso(x + shift, y + shift, penalties=10, folds=3) for shift in (0, 2.0**30))
    assert far.converged
    assert_allclose(far.path[:, 1:].toarray(), near.path[:, 1:].toarray(), rtol=1e-5, atol=1e-9)


def test_a_path_that_needs_too_many_columns_ends_and_says_so(monkeypatch):
    monkeypatch.setattr("tallgrass.stats.lasso.losses.MOST_HESSIAN_ENTRIES", 40**2)
    x, y = make_rows(120, 1500)
    with pytest.warns(tg.ConvergenceWarning, match="path ends"):
        fit = tg.lasso(x, y, penalties=30, folds=None)
    assert 20 < fit.nonzero[-1] <= 40 and find_violation(fit, x, y) < 1e-7
    with pytest.raises(tg.InputError, match="first penalty"):
        tg.lasso(x, y, 0.0)


def test_it_saves_and_applies(tmp_path):
    x, y = make_rows(100, 8)
    fit = tg.lasso(x, y)
    fit.save(tmp_path / "fit")
    tg.apply(tmp_path / "fit", x, tmp_path / "new.npy")
    assert_array_equal(np.load(tmp_path / "new.npy"), fit.fitted.compute())
    assert_array_equal(tg.load(tmp_path / "fit").path.toarray(), fit.path.toarray())
    assert list(fit.summary().coef) == list(fit.coef[fit.coef != 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l1_ratio": 2}, "between 0 and 1"),
        ({"penalties": [1, 0]}, "above 0"),
        ({"penalties": 10**9}, "limit"),
        ({"folds": 1}, "2 or more"),
        ({"folds": 50}, "fewer rows"),
        ({"formula": "y ~ a | b"}, "no bar"),
        ({"formula": "y ~ 1"}, "no predictors"),
        ({"formula": "c ~ a"}, "No predictor varies"),
        ({"family": "logistic"}, "from 0 to 1"),
    ],
)
def test_bad_input_is_refused(options, message):
    frame = pd.DataFrame({"y": np.arange(20.0), "a": np.arange(20) ** 2, "b": np.arange(20) % 2, "c": 0.1})
    with pytest.raises(tg.InputError, match=message):
        tg.lasso(frame, **{"formula": "y ~ a"} | options)


@pytest.mark.parametrize(("words", "count"), [("7", 7), ("7.0", 1), ("2 1", 2)])
def test_on_the_command_line_one_whole_number_is_a_count_of_penalties(words, count, tmp_path):
    for name, values in zip("xy", make_rows(100, 10), strict=True):
        np.save(tmp_path / name, values)
    files = [str(tmp_path / name) for name in ("x.npy", "y.npy", "fit")]
    assert main(["lasso", *files[:2], "--out", files[2], "--penalties", *words.split()]) == 0
    assert len(tg.load(files[2]).penalties) == count
