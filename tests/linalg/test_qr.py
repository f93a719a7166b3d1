import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from linalg.matrices import assert_orthonormal, in_blocks, normal, record_passes, with_singular_values
from numpy.testing import assert_allclose

import tallgrass as tg


def test_a_well_conditioned_matrix_takes_one_pass_and_agrees_with_numpy(monkeypatch):
    a = normal(20_000, 12)
    passes = record_passes(monkeypatch)
    found = tg.qr(a)
    q, r = np.linalg.qr(a)
    signs = np.sign(np.diag(r))
    assert_allclose(found.r, signs[:, None] * r, atol=1e-11)
    assert_allclose(found.q, q * signs, atol=1e-14)
    assert passes == ["summarize"]


@pytest.mark.parametrize("condition", [1e3, 1e12, 1e18])
@pytest.mark.parametrize("kept", [False, True])
def test_q_is_orthonormal_at_any_condition_and_in_any_blocks(condition, kept, tmp_path):
    a = with_singular_values(np.geomspace(1, 1 / condition, 40), 3001) * np.logspace(-8, 8, 40)
    gappy = np.insert(a, [0, 5, 1000], np.nan, axis=0)
    options = {"out": tmp_path / "qr", "keep": ["q"]} if kept else {}
    found = tg.qr(in_blocks(gappy, 1001, missing="drop"), **options)
    q = np.asarray(found.q)
    assert_orthonormal(q)
    errors = np.linalg.norm(q @ found.r - a, axis=0) / np.linalg.norm(a, axis=0)
    assert errors.max() < (2e-14 if condition < 1e13 else 1e-12)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 30), st.integers(1, 10), st.integers(0, 10), st.integers(2, 30))
def test_qr_and_pinv_exist_for_any_shape_and_rank(rows, columns, rank, block_rows):
    a = normal(rows, rank) @ normal(rank, columns, seed=1)
    found = tg.qr(in_blocks(a, block_rows))
    q = np.asarray(found.q)
    assert q.shape == (rows, min(rows, columns))
    assert_orthonormal(q, 1e-12)
    assert_allclose(q @ found.r, a, atol=1e-12)
    assert np.array_equal(found.r, np.triu(found.r))
    assert_allclose(tg.pinv(in_blocks(a, block_rows)), np.linalg.pinv(a, rcond=1e-12), atol=1e-9)


def test_the_pseudoinverse_of_an_ill_conditioned_matrix_is_a_left_inverse():
    a = with_singular_values(np.logspace(0, -9, 10), 2000)
    assert_allclose(tg.pinv(a).compute() @ a, np.eye(10), atol=1e-6)
