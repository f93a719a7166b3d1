"""The two whole jobs on many columns, with their answers held against peers and the truth."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.sparse.linalg import lsmr
from sklearn import linear_model, preprocessing

import tallgrass as tg

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::tallgrass.ConvergenceWarning")]


def test_real_text_is_fitted_as_scipy_and_scikit_learn_fit_it(tmp_path, monkeypatch):
    if not Path("/usr/share/games/fortunes/computers").exists():
        pytest.skip("the package fortunes is not installed")
    monkeypatch.chdir(tmp_path)
    job = runpy.run_path(str(EXAMPLES / "text_classifier.py"))
    x = preprocessing.normalize(sparse.load_npz("words.npz"))[job["is_training"]]
    y = job["is_computing"][job["is_training"]]
    peer = linear_model.LogisticRegression(C=10, tol=1e-12, solver="newton-cg").fit(x, y)
    assert_allclose(job["ridge"].coef, np.append(peer.intercept_, peer.coef_), atol=1e-5)
    assert_allclose(tg.lstsq(x, y, ridge=1.0).coef, lsmr(x, 1.0 * y, 1.0, 1e-13, 1e-13)[0], atol=1e-8)
    peer = linear_model.Lasso(4e-4, tol=1e-11, max_iter=10**4).fit(x, y)
    found = tg.lasso(x, y, penalties=[4e-4], folds=None, standardize=False)
    assert_allclose(found.fitted.compute(), peer.predict(x), atol=1e-7)
    assert job["right"].mean() > 1.02 * (1 - y.mean())


def test_components_leave_only_the_causal_markers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = runpy.run_path(str(EXAMPLES / "genotypes.py"))
    plain, adjusted = (np.flatnonzero(job[name].pvalues < 0.05 / 6000) for name in ("plain", "adjusted"))
    assert len(plain) > 100 and list(adjusted) == job["causal"]
