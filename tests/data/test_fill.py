"""`fill` and `normalize(norm="l2")`, against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from parts.interrupts import at_step
from scipy import sparse
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import normalize

import tallgrass as tg
from tallgrass.cli.main import main

RNG = np.random.default_rng(0)
X = np.where(RNG.random((300, 4)) < 0.1, np.nan, RNG.poisson([1, 2, 3, 0.3], (300, 4)))
FRAME = pd.DataFrame(X, columns=list("abcy")).assign(g=RNG.choice(["u", "v"], 300))
IMPUTER = SimpleImputer().fit(X)


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array, np.float32])
def test_gaps_get_a_number_or_their_columns_mean(kind):
    table = tg.read(kind(X)).replanned(70)
    assert_array_equal(table.fill(-1), np.nan_to_num(X, nan=-1))
    assert_allclose(table.fill("mean")[["x2", "x0"]], IMPUTER.transform(X)[:, [2, 0]], rtol=1e-6)
    assert (table.fill("mean").sparse, table.fill(0).dtype) == (table.sparse, table.dtype)


def test_the_means_are_learnt_in_the_job_and_kept_for_new_data(tmp_path, two_workers):
    np.save(tmp_path / "x.npy", X)
    table, peer = tg.read(tmp_path / "x.npy").fill("mean"), tg.pca(IMPUTER.transform(X), 2)
    with at_step(1), pytest.raises(KeyboardInterrupt):
        tg.pca(table, 2, out=tmp_path / "job")
    fit = tg.pca(table, 2, out=tmp_path / "job", client=two_workers)
    assert fit.passes == peer.passes + 1
    assert_array_equal(fit.components, tg.pca(table, 2).components)
    fit.save(tmp_path / "model")
    for scores in (fit.scores, tg.load(tmp_path / "job").scores, fit.transform(table)):
        assert_allclose(scores, peer.scores, atol=1e-12)
    assert_allclose(tg.load(tmp_path / "model").transform(X[:20]), peer.scores[:20], atol=1e-12)


def test_text_passes_by_and_the_means_are_of_the_chosen_rows(tmp_path):
    FRAME.to_csv(tmp_path / "t.csv", index=False)
    fit = tg.regress(tg.read(tmp_path / "t.csv").where("a > 0").fill("mean"), "y ~ b + c + g")
    means = FRAME[FRAME.a > 0].mean(numeric_only=True)
    peer = tg.regress(FRAME[FRAME.a > 0].fillna(means), "y ~ b + c + g")
    assert_allclose(fit.coef, peer.coef)
    assert_allclose(fit.predict(FRAME[["g", "c", "b"]]), peer.predict(FRAME.fillna(means)))


def test_what_cannot_be_filled_is_refused_or_dropped():
    with pytest.raises(tg.InputError, match="row 0, column 1: the value is missing"):
        tg.pca(tg.read([[1, np.nan], [2, np.nan]]).fill("mean"))
    with pytest.raises(tg.InputError, match="row 1, column 0: the value is infinite"):
        tg.pca(tg.read([[1, 2], [np.inf, 3]]).fill("mean"))
    with pytest.raises(tg.InputError, match='a finite number or "mean"'):
        tg.read(X).fill("median")
    assert_array_equal(tg.read(X, missing="drop").fill("mean"), X[~np.isnan(X).any(axis=1)])


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("size", [1, 1e200])
def test_rows_are_scaled_to_a_length(kind, size, tmp_path):
    values = np.nan_to_num(X) * [-1, 1, 1, 1]
    table = tg.read(kind(values * size)).normalize(total=1, norm="l2")
    assert_allclose(table, normalize(values))
    fit = tg.pca(table, 2, out=tmp_path / "job")
    assert_allclose(fit.transform(kind(values)), fit.scores, atol=1e-12)
    with pytest.raises(tg.StoreError, match="other input"):
        tg.pca(tg.read(kind(values * size)).normalize(1), 2, out=tmp_path / "job")


def test_both_are_options_of_a_command(tmp_path):
    np.save(tmp_path / "x.npy", X)
    words = f"describe {tmp_path}/x.npy --fill mean --normalize 1 --norm l2 --out {tmp_path}/job"
    assert main(words.split()) == 0
    assert_allclose(tg.load(tmp_path / "job").mean, normalize(IMPUTER.transform(X)).mean(axis=0))
