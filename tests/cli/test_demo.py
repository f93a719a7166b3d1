import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from sklearn.decomposition import PCA

import tallgrass as tg
from tallgrass.demo.tour import FORMULA, MEASURES, flights_file


def run_demo(folder):
    command = [sys.executable, "-m", "tallgrass", "demo", "--workers", "2"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    return folder / "tallgrass-demo", run_demo(folder)


@pytest.fixture(scope="module")
def flights():
    return pd.read_csv(flights_file())


@pytest.mark.slow
def test_the_dashboard_is_on_loopback_and_nothing_else_is_logged(demo):
    assert re.fullmatch(
        r"Dashboard: (http://127\.0\.0\.1:\d+/[0-9a-f]{32})/status\nJobs: \1/tallgrass\n", demo[1].stderr
    )


def test_the_regression_agrees_with_statsmodels(demo, flights):
    fit, peer = tg.load(demo[0] / "regress"), smf.ols(FORMULA, flights).fit()
    assert len(flights) == 336_776
    assert fit.nobs == peer.nobs
    np.testing.assert_allclose(fit.coef, peer.params, rtol=1e-10)
    np.testing.assert_allclose(fit.stderr, peer.bse, rtol=1e-10)


def test_the_spectra_agree_with_scikit_learn_and_numpy(demo, flights):
    measures = flights[MEASURES].dropna()
    peer = PCA(4).fit((measures - measures.mean()) / measures.std())
    np.testing.assert_allclose(tg.load(demo[0] / "pca").explained_variance, peer.explained_variance_)
    values = np.linalg.svd(measures, compute_uv=False)[:2] ** 2
    np.testing.assert_allclose(tg.load(demo[0] / "power").values, values)
    assert tg.load(demo[0] / "project").array.shape == (len(measures), 6)


def test_eight_schools_agrees_with_the_reference(demo, reference_data):
    folder = reference_data / "posteriordb" / "eight_schools-eight_schools_noncentered"
    reference = json.loads((folder / "reference.json").read_text())["parameters"]
    samples = tg.load(demo[0] / "schools")
    assert samples.converged
    assert samples["mu"].shape[0] == 4096
    for name in ("mu", "tau"):
        ours, theirs = samples.summary().loc[name], reference[name]
        assert abs(ours["mean"] - theirs["mean"]) < 4 * np.hypot(ours["mcse_mean"], theirs["mcse_mean"])
        assert ours["sd"] == pytest.approx(theirs["sd"], rel=0.05)


@pytest.mark.slow
def test_a_second_run_writes_nothing_and_prints_the_same(demo):
    folder, first = demo
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    assert run_demo(folder.parent).stdout == first.stdout
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before
