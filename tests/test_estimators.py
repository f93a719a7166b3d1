import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import decomposition, linear_model, pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import tallgrass as tg
from tallgrass.estimators import PCA, Lasso, LinearRegression, RandomProjection, TruncatedSVD

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal(2, np.arange(1, 6), (3000, 5)), columns=list("abcde"))
Y = FRAME @ [1, 2, 3, 4, 5] + RNG.normal(size=3000)


@parametrize_with_checks([PCA(), TruncatedSVD(), RandomProjection(2), LinearRegression(), Lasso(0.01)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_lasso_is_scikit_learns():
    ours, theirs = (
        Lasso(0.5, l1_ratio=0.7).fit(FRAME, Y),
        linear_model.ElasticNet(0.5, l1_ratio=0.7, tol=1e-12),
    )
    assert_allclose(ours.predict(FRAME), theirs.fit(FRAME, Y).predict(FRAME), atol=1e-6)
    assert Lasso([5.0, 0.001]).fit(FRAME, Y).alpha_ == 0.001


@pytest.fixture(params=["frame", "array", "dask", "path"])
def data(request, tmp_path):
    FRAME.to_parquet(tmp_path / "x.parquet")
    return {
        "frame": FRAME,
        "array": FRAME.to_numpy(),
        "dask": da.from_array(FRAME.to_numpy(), (700, 5)),
        "path": tmp_path / "x.parquet",
    }[request.param]


@pytest.mark.parametrize(
    ("ours", "peer"),
    [
        (PCA(3, whiten=True), decomposition.PCA(3, whiten=True)),
        (PCA(0.8), decomposition.PCA(0.8)),
        (TruncatedSVD(3), decomposition.TruncatedSVD(3, algorithm="arpack")),
    ],
)
def test_decompositions_match(data, ours, peer):
    scores = ours.fit_transform(data)
    assert_allclose(scores, peer.fit_transform(FRAME), atol=1e-8)
    assert_allclose(ours.inverse_transform(scores), peer.inverse_transform(np.asarray(scores)), atol=1e-8)
    for name in (name for name in vars(peer) if name.endswith("_") and name != "feature_names_in_"):
        assert_allclose(getattr(ours, name), getattr(peer, name), atol=1e-8, err_msg=name)


def test_regression_matches(data):
    weights = RNG.uniform(size=3000)
    for y in (Y, np.column_stack([Y, -Y])):
        ours, peer = (
            LinearRegression().fit(data, y, weights),
            linear_model.LinearRegression().fit(FRAME, y, weights),
        )
        assert_allclose(ours.coef_, peer.coef_)
        assert_allclose(ours.predict(data), peer.predict(FRAME))
        assert_allclose(ours.score(data, y), peer.score(FRAME, y))


def test_a_column_may_be_the_response_and_dependent_columns_share_a_coefficient(tmp_path):
    frame = FRAME.assign(again=FRAME.a)
    frame.assign(y=Y).to_csv(tmp_path / "t.csv", index=False)
    ours, peer = (
        LinearRegression().fit(tmp_path / "t.csv", "y"),
        linear_model.LinearRegression().fit(frame, Y),
    )
    assert list(ours.feature_names_in_) == list(frame)
    assert_allclose([*ours.coef_, ours.intercept_], [*peer.coef_, peer.intercept_])
    assert_allclose(ours.score(tmp_path / "t.csv", "y"), peer.score(frame, Y))


def test_a_pipeline_pickles_without_its_rows():
    fitted = pipeline.make_pipeline(RandomProjection(5), PCA(), LinearRegression()).fit(FRAME, Y)
    assert_allclose(fitted[0].transform(FRAME), FRAME @ fitted[0].components_.T)
    assert len(stored := pickle.dumps(fitted)) < 20_000
    assert pickle.loads(stored).score(FRAME, Y) > 0.99


def test_a_fit_on_a_prepared_table_takes_raw_rows():
    frame = FRAME.assign(y=np.exp(Y / 50))
    table = tg.read(frame).assign(y="log(y)", s="a * b")
    assert LinearRegression().fit(table, "y").score(tg.read(frame), "y") > 0.99
    assert_allclose(PCA(2).fit(table).transform(frame), tg.pca(table, 2).scores)


def test_the_lassos_cv_is_a_count_of_folds_and_by_none_five():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 40))
    y = x[:, 0] + rng.normal(size=60)
    assert Lasso(cv=None).fit(x, y).alpha_ == Lasso(cv=5).fit(x, y).alpha_ > 0.05
    with pytest.raises(tg.InputError, match="cv"):
        Lasso(cv=[([0], [1])]).fit(x, y)
