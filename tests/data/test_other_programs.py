"""Arrays, fields and sparse matrices, written by the libraries that people write them with."""

import tracemalloc

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import xarray
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import tallgrass as tg

RNG = np.random.default_rng(0)
X = RNG.normal(size=(90, 12))
S = sparse.random_array((300, 40), density=0.1, format="csr", rng=0)


@pytest.mark.parametrize(
    "layout",
    [{"zarr_format": 2, "chunks": (40, 5)}, {"chunks": (10, 3), "shards": (30, 6)}, {"chunks": (90, 1)}],
    ids=["v2", "sharded", "by column"],
)
def test_zarr_in_any_layout_inside_a_group(layout, tmp_path):
    zarr.create_array(tmp_path / "g", name="deep/x", shape=X.shape, dtype="f8", **layout)[:] = X
    assert_array_equal(tg.read(tmp_path / "g").replanned(25), X)


def test_hdf5_datasets_are_chosen_by_name_and_stacked_by_glob(tmp_path):
    for at, rows in enumerate(np.split(X, 2)):
        with h5py.File(tmp_path / f"{at}.h5", "w") as file:
            file.create_dataset("run/x", data=rows, chunks=(7, 5), compression="gzip")
            file["y"] = rows[:, 0]
    with pytest.raises(tg.InputError, match="--variable"):
        tg.read(tmp_path / "0.h5")
    assert_array_equal(tg.read(tmp_path / "*.h5", variable="run/x"), X)
    assert_array_equal(tg.read(tmp_path / "0.h5/y"), X[:45, 0])


def test_a_column_of_lists_is_a_matrix(tmp_path):
    frame = pd.DataFrame({"name": "a", "embedding": list(X)})
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=40)
    for source in (frame, tmp_path / "a.parquet"):
        assert_array_equal(tg.read(source, ["embedding"]), X)
        with pytest.raises(tg.InputError, match='"name"'):
            tg.pca(source)
    frame.at[50, "embedding"] = np.ones(3)
    with pytest.raises(tg.InputError, match=r"row 50.*has 3 values"):
        tg.pca(frame[["embedding"]])


@pytest.mark.parametrize("form", ["memory", "dask", "v2.zarr", "v3.zarr", "a.nc", "a.npy"])
def test_pca_of_an_ocean_leaves_out_the_land_and_weighs_by_area(form, tmp_path):
    field = (np.round(100 * X) / 4 + 280).reshape(90, 3, 4)
    field[:, 1, 2:] = np.nan
    data = xarray.Dataset({"sst": (("time", "lat", "lon"), field)}, {"lat": [0.0, 40, 80], "time": range(90)})
    packed = {"sst": {"dtype": "int16", "scale_factor": 0.25, "add_offset": 280.0, "_FillValue": -9999}}
    source = {"memory": data, "dask": data.chunk(time=40, lon=2).sst}.get(form, tmp_path / form)
    if form.endswith("zarr"):
        data.to_zarr(source, zarr_format=int(form[1]), encoding=packed, consolidated=False)
    elif form == "a.nc":
        data.to_netcdf(source, engine="h5netcdf", encoding=packed)
    elif form == "a.npy":
        np.save(source, np.asfortranarray(field))
    areas, sea = np.cos(np.radians(data.lat.values))[:, None], ~np.isnan(field[0])
    tg.pca(source, 3, column_weights=areas, keep=["scores"], out=tmp_path / "job")
    pca = tg.load(tmp_path / "job")

    u, s, vt = np.linalg.svd(((field - field.mean(axis=0)) * np.sqrt(areas))[:, sea], full_matrices=False)
    assert_array_equal(np.isnan(pca.components), np.broadcast_to(~sea, (3, 3, 4)))
    assert_allclose(np.abs(pca.components[:, sea]), np.abs(vt[:3]), atol=1e-10)
    assert_allclose(np.abs(pca.scores), np.abs(u * s)[:, :3], atol=1e-8)
    assert_allclose(pca.transform(field), pca.scores, atol=1e-8)
    whole = tg.pca(field, column_weights=areas)
    assert_allclose(whole.inverse_transform(whole.scores), field)


def test_a_cell_that_is_missing_only_at_times_is_an_error():
    field = X.reshape(90, 3, 4).copy()
    field[:, 0, 0] = field[7, 2, 3] = np.nan
    with pytest.raises(tg.InputError, match="row 7, column 11"):
        tg.pca(field)
    assert tg.pca(tg.read(field, missing="drop")).dropped == 1
    with pytest.raises(tg.InputError, match="column_weights"):
        tg.pca(field, column_weights=[1, 2, 3, 4])


def saved_sparse(folder, name):
    if name.endswith("npz"):
        sparse.save_npz(folder / name, S.asformat(name[:3]))
    elif name.endswith("mtx"):
        scipy.io.mmwrite(folder / name, S)
    else:
        cells = anndata.AnnData(sparse.csr_matrix(S), obsm={"other": np.ones((300, 2))})
        (cells.write_h5ad if name.endswith("h5ad") else cells.write_zarr)(folder / name)
    return folder / name


@pytest.mark.filterwarnings("ignore:.*zarr", "ignore:Consolidated")
@pytest.mark.parametrize("name", ["csr.npz", "csc.npz", "a.mtx", "a.h5ad", "a.zarr"])
def test_a_sparse_file_gives_the_dense_answers(name, tmp_path, two_workers):
    path, dense, b = saved_sparse(tmp_path, name), S.toarray(), np.arange(300.0)
    assert tg.read(path).sparse
    assert_allclose(tg.lstsq(path, b).coef, np.linalg.lstsq(dense, b)[0])
    values = np.linalg.svd(dense, compute_uv=False)
    assert_allclose(tg.svd(path, 3).s, values[:3])
    assert_allclose(tg.power_iteration(path, gram=True).values, values[0] ** 2)
    assert_allclose(tg.project(path, 5).array, tg.project(dense, 5).array, atol=1e-12)
    tg.pca(path, 3, method="randomized", tol=1e-9, out=tmp_path / "job", client=two_workers)
    assert_allclose(tg.load(tmp_path / "job").scores, tg.pca(dense, 3).scores, atol=1e-6)


def test_a_file_that_claims_a_huge_size_is_refused_in_little_memory(tmp_path):
    zarr.create_array(tmp_path / "wide.zarr", shape=(10, 10**9), chunks=(1, 10**6), dtype="f8")
    (tmp_path / "a.mtx").write_text("%%MatrixMarket matrix coordinate real general\n9 9 9000000000\n")
    tracemalloc.start()
    for path in tmp_path.iterdir():
        with pytest.raises(tg.InputError, match=r"limit|far more"):
            tg.pca(path, 2)
    assert tracemalloc.get_traced_memory()[1] < 50e6
    tracemalloc.stop()


def test_a_hundred_thousand_columns():
    wide = (
        RNG.normal(size=(40, 100_000)).astype(np.float32)
        * np.geomspace(1, 0.01, 40, dtype=np.float32)[:, None]
    )
    centred = wide - wide.mean(axis=0, dtype=float)
    assert_allclose(
        tg.pca(wide, 2).singular_values ** 2, np.linalg.eigvalsh(centred @ centred.T)[:-3:-1], rtol=1e-7
    )
    diagonal = np.linspace(1, 2, 100_000)
    A = sparse.diags_array(diagonal, format="csr")
    assert_allclose(tg.lstsq(A, np.ones(100_000)).coef, 1 / diagonal, rtol=1e-6)
    with pytest.raises(tg.InputError, match="GiB"):
        tg.lstsq(A, np.ones(100_000), method="qr")
