import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
import statsmodels.formula.api as smf
from linalg.matrices import NIST_SETS, digits, in_blocks, nist_problem, normal, record_passes
from numpy.testing import assert_allclose

import tallgrass as tg


@pytest.fixture
def frame():
    frame = pd.DataFrame(normal(400, 3) + np.array([1, 5, 0]), columns=["a", "b", "y"])
    return frame.assign(y=frame.y + 0.1 * frame.a, note="text")


@pytest.mark.parametrize("formula", ["y ~ b + a", "y ~ a + b - 1", "y ~ 0 + a", "y ~ 1"])
def test_everything_agrees_with_statsmodels_in_one_pass(frame, formula, monkeypatch):
    passes = record_passes(monkeypatch)
    fit, peer = tg.regress(frame, formula, refine=False), smf.ols(formula, frame).fit()
    assert passes == ["summarize"]
    assert (fit.names, fit.nobs, fit.rank, fit.aliased) == (
        list(peer.params.index),
        400,
        len(peer.params),
        [],
    )
    for ours, theirs in [
        (fit.coef, peer.params),
        (fit.stderr, peer.bse),
        (fit.tvalues, peer.tvalues),
        (fit.pvalues, peer.pvalues),
        (fit.conf_int(0.1), peer.conf_int(0.1)),
        (fit.r2, peer.rsquared),
        (fit.residual_sd, peer.scale**0.5),
        (fit.fitted, peer.fittedvalues),
        (fit.residuals, peer.resid),
        (fit.leverage, peer.get_influence().hat_matrix_diag),
        (fit.predict(frame[["b", "a"]][:9] + 1), peer.predict(frame[["b", "a"]][:9] + 1)),
    ]:
        assert_allclose(ours, theirs, rtol=1e-10, atol=1e-14)


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_array])
def test_arrays_give_the_same_fit_as_statsmodels(layout):
    x, y = normal(300, 2), normal(300, seed=1)
    fit, peer = tg.regress(layout(x), y), sm.OLS(y, sm.add_constant(x)).fit()
    assert fit.names == ["Intercept", "x0", "x1"]
    assert_allclose([fit.coef, fit.stderr], [peer.params, peer.bse], rtol=1e-11)
    assert_allclose(fit.predict(x) + fit.residuals, y, atol=1e-14)


@pytest.mark.parametrize("name", NIST_SETS)
def test_nist_errors_match_the_certified_values(reference_data, name):
    a, y, certified = nist_problem(reference_data, name)
    fit = tg.regress(a[:, int(certified["intercept"]) :], y, intercept=certified["intercept"])
    wanted = 7 if name == "Filip" else 12
    assert digits(fit.r2, certified["r2"]) > wanted
    if float(certified["residual_sd"]):
        assert digits(fit.stderr, certified["stderr"]) > wanted
        assert digits(fit.residual_sd, certified["residual_sd"]) > wanted
    else:
        assert fit.residual_sd < 1e-14 * np.abs(y).max()


def test_a_predictor_far_from_zero_costs_no_digits():
    x = 4e9 + np.arange(100)
    y = 2 * (x - 4e9) + 1
    fit = tg.regress(x, y)
    assert fit.rank == 2
    assert_allclose(fit.coef, [1 - 8e9, 2], rtol=1e-14)
    assert_allclose(fit.fitted, y, atol=1e-12)


def dependent_columns(kind, rows):
    rng = np.random.default_rng(1)
    x, flag, duration = rng.normal(size=rows), rng.random(rows) < 0.3, 3600 * rng.random(rows)
    start = 1.7e9 + np.sort(1e6 * rng.random(rows))
    return {
        "duplicate": [x, flag, x],
        "complement": [x, flag, 1 - flag],
        "constant": [x, flag, np.full(rows, 0.1)],
        "zero": [x, flag, np.zeros(rows)],
        "whole seconds": [start.round(), start.round() + duration.round(), duration.round()],
        "rounded seconds": [start, start + duration, duration],
    }[kind]


@pytest.mark.parametrize("block_rows", [997, 50_000])
@pytest.mark.parametrize(
    "kind", ["duplicate", "complement", "constant", "zero", "whole seconds", "rounded seconds"]
)
def test_the_later_of_dependent_columns_is_named_and_left_out(kind, block_rows):
    x = np.column_stack([*dependent_columns(kind, 100_000), normal(100_000, seed=2)])
    y = normal(100_000, seed=3)
    fit, without = tg.regress(in_blocks(x, block_rows), y), tg.regress(x[:, [0, 1, 3]], y)
    assert (fit.aliased, fit.rank) == (["x2"], 4)
    assert np.isnan([fit.coef[3], fit.stderr[3], fit.pvalues[3]]).all()
    assert_allclose(np.delete([fit.coef, fit.stderr], 3, axis=1), [without.coef, without.stderr], rtol=1e-8)
    assert "aliased" in repr(fit)


def test_no_more_rows_than_terms_fits_exactly_without_errors():
    x, y = normal(3, 5), normal(3, seed=1)
    fit = tg.regress(x, y)
    assert (fit.rank, fit.aliased) == (3, ["x2", "x3", "x4"])
    assert np.isnan(fit.stderr).all()
    assert_allclose(fit.fitted, y)
    assert tg.regress(x[:1], y[:1]).coef[0] == y[0]


def test_missing_values_matter_only_in_the_columns_used(frame):
    frame.loc[[3, 77], "a"] = frame.loc[[77, 200], "y"] = frame.loc[5, "b"] = np.nan
    with pytest.raises(tg.InputError, match=r'column "a".*missing'):
        tg.regress(frame, "y ~ a")
    fit, peer = tg.regress(frame, "y ~ a", missing="drop"), smf.ols("y ~ a", frame).fit()
    assert (fit.nobs, fit.dropped) == (397, 3)
    assert_allclose(fit.residuals, peer.resid, atol=1e-13)
    assert fit.predict(frame, missing="drop").shape == (398,)


def test_a_loaded_fit_predicts(frame, tmp_path):
    fit = tg.regress(frame, "y ~ a + b", out=tmp_path / "job")
    assert_allclose(tg.load(tmp_path / "job").predict(frame), fit.fitted)


def test_the_response_may_be_a_file(tmp_path):
    x = normal(20)
    np.save(tmp_path / "y~1.npy", 3 * x + 1)
    assert_allclose(tg.regress(x, str(tmp_path / "y~1.npy")).coef, [1, 3])


@pytest.mark.parametrize(
    "formula, message",
    [
        ("y ~ aa", 'Did you mean "a"'),
        ("y ~ note", "note"),
        ("y ~ 0", "nothing to fit"),
        ("y", "before its ~"),
    ],
)
def test_a_formula_that_does_not_suit_the_table_is_refused(frame, formula, message):
    with pytest.raises(tg.InputError, match=message):
        tg.regress(frame, formula)


def test_a_family_has_one_response_and_one_penalty():
    with pytest.raises(tg.InputError, match="only one response"):
        tg.glm(normal(9, 2), normal(9, 2))
    with pytest.raises(tg.InputError, match="one penalty"):
        tg.glm(normal(9, 2), normal(9, 1), ridge=[1, 2])
