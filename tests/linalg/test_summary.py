from functools import reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from linalg.matrices import normal, with_singular_values

import tallgrass as tg
from tallgrass.engine.executors.threads import Threads
from tallgrass.engine.run import Run
from tallgrass.linalg.core import summarize as summarizing
from tallgrass.linalg.core.shift import find_central_point
from tallgrass.linalg.core.summary import empty_summary, householder_summary, merge_summaries

ROWS = 20_000


def changed(edit, width=20):
    x = normal(ROWS, width)
    edit(x)
    return x


def good_fit(x):
    x[:, -1] = x[:, :-1].sum(axis=1) + 1e-7 * x[:, -1]


def constant_columns(x):
    x[:, [0, 5]] = 1.0, 0.1


def late_dependence(x):
    x[10_000:, :2] = 1e9 * x[10_000:, :1] + x[10_000:, :2]


def late_column(x):
    x[:15_000, 3] = 0


FAST = {
    "white noise": normal(ROWS, 20),
    "float32": normal(ROWS, 20).astype(np.float32),
    "large means": normal(ROWS, 20) + 1e9,
    "a trend": normal(ROWS, 20) + np.arange(ROWS)[:, None] * np.eye(20)[0],
    "mixed units": normal(ROWS, 20) * np.logspace(-100, 100, 20),
    "a very good fit": changed(good_fit),
    "constant columns": changed(constant_columns),
    "a column that starts late": changed(late_column),
    "condition 1e10": with_singular_values(np.logspace(0, -10, 20), ROWS),
}
SLOW = {
    "dependence that starts late": changed(late_dependence),
    "squares that overflow": normal(ROWS, 20) * 1e200,
    "squares that underflow": normal(ROWS, 20) * 1e-200,
}


def summary_of(x):
    return summarizing.summarize(Run(Threads()), tg.read(x).replanned(len(x)))


@pytest.mark.parametrize("name", [*FAST, *SLOW])
def test_each_kind_of_block_keeps_the_digits_of_householder(name):
    x = (FAST | SLOW)[name]
    summary = summary_of(x)
    shifted = x.astype(float) - x[0]
    scales = np.abs(shifted).max(axis=0) + (shifted == 0).all(axis=0)
    centred = (shifted - shifted.mean(axis=0)) / scales
    expected = np.linalg.svd(centred, compute_uv=False)
    found = np.linalg.svd(summary.r / scales, compute_uv=False)
    assert np.array_equal(summary.r, np.triu(summary.r))
    np.testing.assert_allclose(found, expected, rtol=1e-13, atol=2e-15 * expected[0])
    mean = ((summary.origin - x[0]) + summary.offset) / scales
    np.testing.assert_allclose(mean, shifted.mean(axis=0) / scales, atol=1e-13, rtol=0)


@pytest.mark.parametrize("name", [*FAST, *SLOW])
def test_householder_is_only_the_last_resort(name, monkeypatch):
    calls, leaf = [], summarizing.householder_leaf
    monkeypatch.setattr(summarizing, "householder_leaf", lambda block: calls.append(1) or leaf(block))
    summary_of((FAST | SLOW)[name])
    assert len(calls) == (name in SLOW)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 12), min_size=1, max_size=6).filter(any), st.integers(1, 9))
def test_merged_summaries_of_any_split_give_the_covariance(sizes, width):
    x = normal(sum(sizes), width) + 3
    parts = np.split(x, np.cumsum(sizes)[:-1])
    summary = reduce(
        merge_summaries,
        [householder_summary([p], find_central_point(p)) if len(p) else empty_summary(width) for p in parts],
    )
    centred = x - x.mean(axis=0)
    assert summary.r.shape == (min(len(x) - 1, width), width)
    np.testing.assert_allclose(summary.mean, x.mean(axis=0), rtol=1e-13)
    np.testing.assert_allclose(summary.r.T @ summary.r, centred.T @ centred, atol=1e-12)
    np.testing.assert_allclose(summary.uncentred().T @ summary.uncentred(), x.T @ x, atol=1e-11)
