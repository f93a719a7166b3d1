import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import tallgrass as tg
from tallgrass.data import block_tasks


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(block_tasks, "_LEAST_BLOCK_BYTES", 1 << 10)


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array, sparse.csc_array])
@pytest.mark.parametrize("seed", range(4))
def test_it_matches_pandas(kind, seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(rng.normal(size=9) * 3, size=(500, 9)) * (rng.random((500, 9)) < rng.random(9))
    values[rng.random(values.shape) < 0.05] = np.nan
    values[:, 0], values[:, 1], values[:, 2], values[:300, 3], values[7, 4] = 0, np.nan, -0.1, np.nan, np.inf
    values = values.astype(np.float32 if seed % 2 else float)
    frame = pd.DataFrame(values.astype(float)).replace(np.inf, np.nan)
    wanted = [
        frame.count(),
        frame.isna().sum(),
        frame.mean(),
        frame.std(),
        frame.min(),
        frame.max(),
        (frame.abs() > 0).sum(),
    ]
    summary = tg.describe(kind(values)).summary()
    assert list(summary) == ["count", "missing", "mean", "sd", "min", "max", "nonzero"]
    assert_allclose(summary.T, wanted, rtol=1e-12, atol=1e-14)
    assert summary.sd["x2"] == 0


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("mean", "scale"), [(1e15, 1), (0, 1e-200), (0, 1e200)])
def test_it_keeps_its_digits(kind, mean, scale):
    steps = np.random.default_rng(0).integers(0, 9, (999, 1))
    assert_allclose(tg.describe(kind(mean + scale * steps * 1.0)).sd, scale * steps.std(ddof=1), rtol=1e-13)


def test_text_is_counted_and_drop_keeps_the_rows_that_a_selection_keeps(tmp_path):
    (tmp_path / "t.csv").write_text("name,x,none\nann,1,\nNA,3,\nbob,,\ncy,8,\n")
    summary = tg.describe(tmp_path / "t.csv").summary()
    assert list(summary["count"]) == [3, 3, 0]
    assert_array_equal(summary["mean"], [np.nan, 4, np.nan])
    found = tg.describe(tg.read(tmp_path / "t.csv", ["name", "x"]), missing="drop")
    assert (found.rows, found.dropped, found.mean[1]) == (3, 1, 4)
    assert_array_equal(tg.read(tmp_path / "t.csv", ["name", "x"], "drop")["x"], [1, 3, 8])


@pytest.mark.parametrize("covariance", ["diagonal", "isotropic"])
def test_a_wide_gaussian_of_independent_columns_needs_no_matrix(covariance, tmp_path):
    values = np.random.default_rng(0).normal(5, 2, (10, 200_000))
    tg.fit_gaussian(values, covariance, out=tmp_path / "job")
    fit, variances = tg.load(tmp_path / "job"), values.var(axis=0)
    variances = variances if covariance == "diagonal" else np.full(200_000, variances.mean())
    wanted = stats.norm(values.mean(axis=0), np.sqrt(variances)).logpdf(values).sum(axis=1)
    assert_allclose(fit.variances, variances)
    assert_allclose(fit.logpdf(values), wanted)
    assert_allclose(fit.log_likelihood, wanted.sum())
    assert_allclose(fit.marginal([3, 1]).cov, np.diag(variances[[3, 1]]))
    assert_allclose(fit.condition({0: 1.0}).mean, values.mean(axis=0)[1:])
    assert_allclose(np.mean(fit.mahalanobis(fit.sample(3)) ** 2), 200_000, rtol=0.01)
    assert "variances" in repr(fit)
    with pytest.raises(tg.InputError, match="Use variances"):
        fit.linear(np.ones(200_000))
