import json
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from linalg.matrices import NIST_SETS, digits, nist_problem, record_passes
from numpy.testing import assert_allclose
from scipy.stats import t as student
from sklearn.linear_model import Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict

import tallgrass as tg
from tallgrass.cli.main import main
from tallgrass.demo.tour import flights_file
from tallgrass.stats.regression.folds import assign_folds


@pytest.fixture(scope="module")
def panel():
    rng = np.random.default_rng(0)
    firm = rng.integers(40, size=1200)
    frame = pd.DataFrame(
        {"a": rng.normal(size=1200) + firm / 9, "b": rng.normal(size=1200) + 50, "firm": firm}
    )
    frame["y"] = frame.a + np.sin(firm) + rng.normal(size=1200) * (1 + np.abs(frame.b - 50))
    frame["kind"] = rng.choice(["p", "q", "r"], 1200)
    return frame.assign(
        w=rng.uniform(0.2, 3, 1200), name=[f"firm {each}" for each in firm], big=firm + 10**12
    )


def blocks(frame):
    return tg.read(frame).replanned(170)


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("cov", ["classical", "hc0", "hc1", "hc2", "hc3", "cluster"])
def test_errors_agree_with_statsmodels_and_absorbing_equals_indicators(cov, weights, panel):
    options = {"weights": weights, "cov": cov, "groups": "name" if cov == "cluster" else None}
    kind = {"classical": {}, "cluster": {"cov_type": "cluster", "cov_kwds": {"groups": panel.firm}}}
    for formula, absorb in [("y ~ a + b + kind", None), ("y ~ a + b + kind + C(firm)", "name")]:
        model = smf.wls(formula, panel, weights=panel.w if weights else 1.0)
        peer = model.fit(use_t=True, **kind.get(cov, {"cov_type": cov.upper()}))
        fit = tg.regress(blocks(panel), "y ~ a + b + kind", absorb=absorb, **options)
        for ours, theirs in [(fit.coef, peer.params), (fit.stderr, peer.bse), (fit.pvalues, peer.pvalues)]:
            assert_allclose(ours, theirs[fit.names], rtol=1e-7)
        assert_allclose([fit.r2, fit.df_resid, fit.aic], [peer.rsquared, peer.df_resid, peer.aic])
        assert_allclose([fit.residuals, fit.fitted], [peer.resid, peer.fittedvalues], atol=1e-9)
        assert_allclose(fit.leverage, (model.wexog * model.pinv_wexog.T).sum(axis=1))
        assert absorb or fit.fvalue == pytest.approx(peer.fvalue)
        if cov == "classical" or not absorb:
            wanted = peer.get_prediction(model.exog[:5], transform=False, weights=1.0)
            # With clusters it predicts with other degrees of freedom than it tests with.
            reach = student.ppf(0.95, getattr(peer, "df_resid_inference", peer.df_resid)) * wanted.se_obs
            found = fit.predict(panel[:5], interval="prediction", alpha=0.1)
            assert_allclose(found, wanted.predicted_mean[:, None] + np.outer(reach, [0, -1, 1]), rtol=1e-7)


def test_clusters_may_be_text_large_numbers_or_arrays_in_any_number_of_passes(panel, monkeypatch):
    wanted = tg.regress(panel, "y ~ a", cov="cluster", groups=["firm", "kind"])
    monkeypatch.setattr("tallgrass.stats.regression.sandwich.MOST_SUMS", 30)
    x, y = panel[["a"]].to_numpy(), panel.y.to_numpy()
    for groups in [(panel.big.to_numpy(), panel.kind.to_numpy()), panel[["name", "kind"]]]:
        fit = tg.regress(blocks(x), y, cov="cluster", groups=groups)
        assert fit.clusters == [40, 3]
        assert_allclose(fit.stderr, wanted.stderr)


def test_petersens_five_standard_errors(reference_data, capsys):
    folder = reference_data / "petersen"
    published = json.loads((folder / "reference.json").read_text())["published"]
    clustered = {"firm": "firm", "year": "year", "firm_and_year": "firm,year"}
    options = {"ols": [], "white": ["--cov", "hc1"]}
    options |= {name: ["--cov", "cluster", "--groups", groups] for name, groups in clustered.items()}
    for name, words in options.items():
        assert main(["regress", str(folder / "petersen.csv"), "y ~ x", "--json", *words]) == 0
        found = json.loads(capsys.readouterr().out)["stderr"]
        assert [f"{each:.4f}" for each in found] == published.get("stderr", published)[name]


@pytest.mark.slow
def test_flights_with_categories_agree_with_statsmodels():
    formula = "arr_delay ~ dep_delay + distance + C(carrier) + origin"
    fit = tg.regress(flights_file(), formula, missing="drop")
    peer = smf.ols(formula, pd.read_csv(flights_file())).fit()
    assert (fit.nobs, fit.dropped) == (327_346, 9430)
    assert_allclose([fit.coef, fit.stderr], [peer.params[fit.names], peer.bse[fit.names]], rtol=1e-9)


def test_rows_of_weight_zero_dont_count_and_a_negative_weight_is_refused(panel):
    weights = panel.w.mask((panel.index < 200) | (panel.kind == "r"), 0)
    fit = tg.regress(blocks(panel), "y ~ a + kind", weights, cov="hc1")
    wanted = tg.regress(panel[weights > 0], "y ~ a + kind", "w", cov="hc1")
    assert (fit.names, fit.nobs) == (wanted.names, wanted.nobs)
    assert_allclose([fit.coef, fit.stderr], [wanted.coef, wanted.stderr])
    with pytest.raises(tg.InputError, match="weights is -"):
        tg.regress(panel, "y ~ a", weights - 1)


def test_a_column_that_is_constant_within_the_absorbed_levels_is_aliased(panel):
    assert tg.regress(panel.assign(size=panel.firm * 0.1), "y ~ a + size", absorb="big").aliased == ["size"]


@pytest.mark.parametrize("intercept", [True, False])
def test_ridge_and_its_cross_validation_agree_with_scikit_learn_in_one_pass(intercept, monkeypatch):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(203, 40)) + 1
    y, penalties = x @ rng.normal(size=40) / 5 + 2 * rng.normal(size=203), np.geomspace(0.1, 1e4, 6)
    passes = record_passes(monkeypatch)
    fit = tg.regress(x, y, ridge=penalties, intercept=intercept)
    assert passes == ["summarize"]
    split = PredefinedSplit(assign_folds(np.arange(len(y)), 10))
    errors = [
        np.mean((cross_val_predict(Ridge(each, fit_intercept=intercept), x, y, cv=split) - y) ** 2)
        for each in penalties
    ]
    assert_allclose(fit.cv_errors, errors)
    peer = Ridge(penalties[np.argmin(errors)], fit_intercept=intercept).fit(x, y)
    assert_allclose(fit.coef, [peer.intercept_, *peer.coef_][not intercept :])


@pytest.mark.parametrize("options", [{}, {"weights": "w", "ridge": 3.0}, {"absorb": "firm"}])
def test_an_update_of_a_loaded_fit_equals_the_fit_to_all_rows(options, panel, tmp_path):
    old = panel[:500][panel.kind[:500] != "q"]
    tg.regress(old, "y ~ a * kind", out=tmp_path / "job", **options)
    fit = tg.load(tmp_path / "job").update(panel.drop(old.index), out=tmp_path / "more")
    whole = tg.regress(panel, "y ~ a * kind", **options)
    assert (fit.names, fit.nobs) == (whole.names, 1200)
    assert_allclose([fit.coef, fit.stderr], [whole.coef, whole.stderr])
    assert_allclose(tg.load(tmp_path / "more").predict(panel), whole.fitted)


def test_an_update_from_arrays_and_one_that_needs_the_old_rows(panel):
    x, y = panel[["a", "b"]].to_numpy(), panel.y.to_numpy()
    assert_allclose(tg.regress(x[:9], y[:9]).update(x[9:], y[9:]).stderr, tg.regress(x, y).stderr)
    with pytest.raises(tg.InputError, match="need the old rows"):
        tg.regress(x, y, cov="hc1").update(x, y)


def exact_solution(a, y):
    rows = np.vectorize(Fraction)(np.column_stack([a, y]))
    system = rows[:, :-1].T @ rows
    for at in range(len(system)):
        system[at] /= system[at, at]
        others = np.arange(len(system)) != at
        system[others] -= np.outer(system[others, at], system[at])
    return system[:, -1].astype(float)


@pytest.mark.parametrize("name", NIST_SETS)
def test_refinement_reaches_the_exact_solution_of_nist(name, reference_data):
    a, y, certified = nist_problem(reference_data, name)
    exact, first = exact_solution(a, y), int(certified["intercept"])
    assert digits(tg.lstsq(tg.read(a).replanned(7), y, refine=True).coef, exact) >= 15
    assert digits(tg.regress(a[:, first:], y, intercept=bool(first)).coef, exact) >= 15


@pytest.mark.parametrize("model", [{"formula": "y ~ x", "absorb": "g"}, {"formula": "y ~ x + C(g)"}])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda g: g, lambda g: g.astype("category")),
        (lambda g: g.map("{:03}".format), lambda g: g),
        (lambda g: g / 10, lambda g: (g / 10).astype("float32")),
        (lambda g: (g / 10).astype("float32"), lambda g: g / 10),
    ],
)
def test_ids_of_another_type_are_not_added_as_new_levels(model, before, after):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=["x", "y"])
    frame["g"] = np.arange(60) % 12
    fit = tg.regress(frame.assign(g=before(frame.g)), **model)
    assert fit.update(frame.assign(g=before(frame.g))).rank == fit.rank == 13
    with pytest.raises(tg.InputError, match='levels of "g"'):
        fit.update(frame.assign(g=after(frame.g)))
