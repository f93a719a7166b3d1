"""Every operation of linear algebra through a job folder and a cluster."""

import json

import numpy as np
import pytest
import xarray
from linalg.matrices import in_blocks, normal, record_passes, with_singular_values
from numpy.testing import assert_array_equal

import tallgrass as tg

# Each call, and its per-row field.
CALLS = {
    "lstsq": (lambda a, **job: tg.lstsq(a[a.columns[1:]], a["x0"], **job), None),
    "lstsq of two targets": (lambda a, **job: tg.lstsq(a[a.columns[2:]], a[["x0", "x1"]], **job), None),
    "qr": (tg.qr, "q"),
    "svd": (tg.svd, "u"),
    "randomized svd": (lambda a, **job: tg.svd(a, 3, "randomized", **job), "u"),
    "polished svd": (lambda a, **job: tg.svd(a, 18, "randomized", **job), "u"),
    "pca": (lambda a, **job: tg.pca(a, 3, True, **job), "scores"),
    "project": (lambda a, **job: tg.project(a, 5, **job), "array"),
    "power": (lambda a, **job: tg.power_iteration(a, gram=True, **job), None),
    "regress": (lambda a, **job: tg.regress(a, "x0 ~ x1 + x2", **job), "residuals"),
}


@pytest.fixture
def table(tmp_path):
    np.save(tmp_path / "a.npy", with_singular_values(np.logspace(0, -9, 18), 12_000, 30))
    return in_blocks(tmp_path / "a.npy", 2500)


@pytest.mark.parametrize("name", CALLS)
def test_a_result_stored_by_a_cluster_has_the_bits_of_threads(
    name, table, tmp_path, two_workers, monkeypatch
):
    call, field = CALLS[name]
    plain = call(table)
    call(table, out=tmp_path / "job", client=two_workers)
    passes = record_passes(monkeypatch)
    for stored in tg.load(tmp_path / "job"), call(table, out=tmp_path / "job"):
        assert json.dumps(stored.to_dict()) == json.dumps(plain.to_dict())
        assert repr(stored) == repr(plain)
        if field:
            assert_array_equal(getattr(stored, field), getattr(plain, field))
    assert not passes
    assert xarray.open_datatree(tmp_path / "job", engine="zarr", consolidated=False).data_vars


def test_a_stored_pseudoinverse_loads_as_its_array(tmp_path):
    a = normal(40, 3)
    tg.pinv(a, out=tmp_path / "job", keep=["transposed"])
    np.testing.assert_allclose(tg.load(tmp_path / "job"), np.linalg.pinv(a), atol=1e-14)
