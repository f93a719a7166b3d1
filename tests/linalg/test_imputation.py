"""`pca` with missing="impute"."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse, stats
from scipy.linalg import subspace_angles

import tallgrass as tg
from tallgrass.cli.main import main


def make_rows(rows=600, width=30, noise=0.1, share=0.3, seed=0):
    """Some columns have many more gaps than others."""
    rng = np.random.default_rng(seed)
    axes = np.linalg.qr(rng.normal(size=(width, 3))).Q
    whole = rng.normal(size=(rows, 3)) * [5, 3, 2] @ axes.T + noise * rng.normal(size=(rows, width)) + 4
    return axes, whole, np.where(rng.random(whole.shape) < rng.uniform(0, 2 * share, width), np.nan, whole)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_it_recovers_a_subspace_better_than_the_means_do(form):
    axes, whole, gappy = make_rows()
    fit, true = tg.pca(tg.read(form(gappy)).replanned(170), 3, missing="impute"), tg.pca(whole, 3)
    filled = tg.pca(tg.read(gappy).fill("mean"), 3)
    angle, by_means = (subspace_angles(each.components.T, axes).max() for each in (fit, filled))
    assert angle < 0.03 and 5 * angle < by_means
    assert fit.converged and fit.passes < 30 and (fit.rows, fit.dropped) == (600, 0)
    assert_allclose(fit.explained_variance, true.explained_variance, rtol=0.02)
    assert np.abs(fit.inverse_transform(fit.scores).compute() - whole).std() < 0.1


def test_it_is_the_maximum_of_the_likelihood():
    _, _, gappy = make_rows(60, 4, noise=1.0, share=0.15)
    patterns = np.unique(np.isfinite(gappy), axis=0)

    def find_misfit(point):
        mean, covariance = point[:4], np.outer(point[4:8], point[4:8]) + point[8] ** 2 * np.eye(4)
        return -sum(
            stats.multivariate_normal(mean[has], covariance[np.ix_(has, has)])
            .logpdf(gappy[(np.isfinite(gappy) == has).all(axis=1)][:, has])
            .sum()
            for has in patterns[patterns.any(axis=1)]
        )

    best = optimize.minimize(find_misfit, np.r_[np.full(4, 4.0), np.ones(5)]).x
    fit = tg.pca(gappy, 1, missing="impute", tol=1e-9)
    assert_allclose(fit.mean, best[:4], atol=1e-4)
    assert_allclose(abs(fit.components[0] @ best[4:8]), np.linalg.norm(best[4:8]), rtol=1e-8)
    assert_allclose(fit.explained_variance * 59 / 60, best[4:] @ best[4:], rtol=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"scale": True}, {"column_weights": np.arange(1.0, 31), "whiten": True}]
)
def test_without_gaps_it_is_plain_pca(options):
    whole = make_rows()[1]
    fit, plain = tg.pca(whole, 3, missing="impute", tol=1e-9, **options), tg.pca(whole, 3, **options)
    for name in ("components", "explained_variance", "explained_variance_ratio", "mean", "scores"):
        assert_allclose(np.asarray(getattr(fit, name)), np.asarray(getattr(plain, name)), atol=1e-7)


def test_rows_of_exactly_low_rank_are_completed():
    _, whole, gappy = make_rows(noise=0.0)
    fit = tg.pca(gappy, 3, missing="impute", tol=1e-7)
    assert_allclose(fit.inverse_transform(fit.transform(gappy)).compute(), whole, atol=1e-4)


def test_empty_rows_and_columns_and_new_rows(tmp_path):
    gappy = make_rows()[2]
    gappy[3], gappy[:, 5] = np.nan, np.nan
    fit = tg.pca(gappy, 2, missing="impute", out=tmp_path / "job", keep=["scores"])
    scores = fit.scores.compute()
    assert np.isfinite(scores).all() and np.isnan(fit.components[:, 5]).all()
    assert_allclose(scores[3], 0, atol=1e-9)
    assert_allclose(tg.load(tmp_path / "job").transform(gappy[:5]).compute(), scores[:5], atol=1e-9)
    tg.apply(tmp_path / "job", gappy, tmp_path / "new.npy")
    assert_allclose(np.load(tmp_path / "new.npy"), scores, atol=1e-9)
    gappy[7, 1] = np.inf
    with pytest.raises(tg.InputError, match="row 7, column 1: the value is infinite"):
        fit.transform(gappy).compute()


def test_more_iterations_carry_it_on(tmp_path):
    gappy = make_rows(noise=2.0)[2]
    with pytest.warns(tg.ConvergenceWarning, match="max_iter"):
        tg.pca(gappy, 4, missing="impute", max_iter=1, out=tmp_path)
    carried, whole = (tg.pca(gappy, 4, missing="impute", out=out) for out in (tmp_path, None))
    assert_array_equal(carried.components, whole.components)


@pytest.mark.parametrize(("missing", "rows"), [("drop", 2), ("impute", 4)])
def test_the_command_drops_rows_before_it_selects_columns(missing, rows, tmp_path):
    np.save(tmp_path / "a.npy", [[1, 2, 3], [2, 5, np.nan], [4, 1, np.nan], [3, 7, 1]])
    words = ["--select", "x0,x1", "--missing", missing, "-k", "1", "--out", str(tmp_path / "job")]
    assert main(["pca", str(tmp_path / "a.npy"), *words]) == 0
    assert tg.load(tmp_path / "job").rows == rows


def test_a_gap_points_to_imputing():
    with pytest.raises(tg.InputError, match='missing="impute"'):
        tg.pca(make_rows()[2], 2)
    with pytest.raises(tg.InputError, match="k as a count"):
        tg.pca(make_rows()[2], missing="impute")


def test_sparse_rows_keep_their_digits_beside_a_column_far_from_zero():
    gappy, weights = make_rows()[2], np.arange(30.0)
    gappy[:, 1] += 1.7e9
    dense, found = (
        tg.pca(rows, 3, missing="impute", column_weights=weights) for rows in (gappy, sparse.csr_array(gappy))
    )
    assert_allclose(found.explained_variance, dense.explained_variance, rtol=1e-6)
    assert_allclose(found.mean, dense.mean, rtol=1e-6)
    assert_allclose(found.scores, dense.scores, atol=1e-4)
