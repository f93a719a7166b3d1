import tracemalloc

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse

import tallgrass as tg


def make_study(rows=300, width=12):
    rng = np.random.default_rng(0)
    genotypes = rng.binomial(2, 0.3, (rows, width)).astype(np.int8)
    covariates = np.column_stack([rng.normal(size=(rows, 2)), genotypes[:, 1]])
    genotypes[:, 2], genotypes[:, 3] = 2, 0
    return genotypes, rng.normal(size=(rows, 2)) + genotypes[:, :1] + covariates[:, :2], covariates


def fit_each(x, y, covariates):
    fits = [sm.OLS(y, np.column_stack([each, np.ones(len(y)), covariates])).fit() for each in x.T]
    return [[each.params[0], each.bse[0], each.tvalues[0], each.pvalues[0]] for each in fits]


@pytest.mark.parametrize("form", [np.asarray, np.float32, sparse.csr_array, lambda x: x + 1e9])
def test_it_agrees_with_statsmodels(form):
    x, y, covariates = make_study()
    awkward = np.column_stack([covariates + np.array([1e6, 0, 0]), np.ones(300), 2 * covariates[:, 1]])
    found = tg.scan(tg.read(form(x)).replanned(70), y, awkward)
    tested = [0, *range(4, 12)]
    for response, values in zip(found.responses, y.T, strict=True):
        table = found.summary()[response]
        assert list(table) == ["coef", "stderr", "t", "p"]
        assert_allclose(table.iloc[tested], fit_each(x[:, tested], values, covariates), rtol=1e-7)
        assert table.iloc[1:4].isna().all(axis=None)
    assert (found.rank, found.df_resid) == (4, 295)


def test_columns_are_named_and_covariates_may_be_left_out(tmp_path):
    x, y, covariates = make_study()
    frame = pd.DataFrame({"a": x[:, 0], "height": y[:, 0], "b": x[:, 5], "age": covariates[:, 0]})
    frame.to_csv(tmp_path / "study.csv", index=False)
    found = tg.scan(tmp_path / "study.csv", "height", ["age"]).summary()
    assert list(found.index) == ["a", "b"]
    assert_allclose(found, fit_each(x[:, [0, 5]], y[:, 0], frame.age))
    assert_allclose(tg.scan(x[:, 4:], y[:, 0]).summary(), fit_each(x[:, 4:], y[:, 0], np.zeros((300, 0))))


def test_gaps_are_refused_or_filled():
    x, y, covariates = make_study()
    x = x[:, 4:].copy()
    x[5, 2] = -1
    table = tg.read(x, na=[-1])
    with pytest.raises(tg.InputError, match=r"row 5, column 2.*fill"):
        tg.scan(table, y[:, 0], covariates)
    filled = np.where(x < 0, np.delete(x[:, 2], 5).mean(), x)
    found = tg.scan(table.fill("mean"), y[:, 0], covariates)
    assert_allclose(found.summary(), fit_each(filled, y[:, 0], covariates), rtol=1e-6)


def test_int8_is_never_copied_to_floats(tmp_path, one_thread):
    x, y, covariates = make_study(2000, 5000)
    table = tg.read(x).replanned(2000)
    tg.scan(x[:, :5], y, covariates)
    tracemalloc.start()
    tg.scan(table, y, covariates)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * x.nbytes


def test_what_leaves_nothing_to_test_is_refused():
    x, y, covariates = make_study()
    with pytest.raises(tg.InputError, match="constant, given the covariates"):
        tg.scan(x, covariates[:, 0] + 1, covariates)
    with pytest.raises(tg.InputError, match="too few"):
        tg.scan(x[:4], y[:4], covariates[:4])


def test_a_sparse_column_far_from_zero_costs_no_digits():
    rng = np.random.default_rng(0)
    x, y = rng.binomial(2, 0.3, (300, 4)).astype(float), rng.normal(size=300)
    far = tg.scan(tg.read(sparse.csr_array(x + 1.7e13 * np.eye(4)[0])).replanned(100), y)
    assert_allclose(far.coef, [np.polyfit(each, y, 1)[0] for each in x.T], rtol=1e-9)
