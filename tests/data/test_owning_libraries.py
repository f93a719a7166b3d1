"""Random content, written by the library that owns each format, is read as that library reads it."""

import csv

import anndata
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pytest
import scipy.io
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import tallgrass as tg
from tallgrass.data.sources import sparse_parts

pytestmark = pytest.mark.filterwarnings("ignore")
TYPES = ["i1", "u1", "i2", "u2", "i4", "i8", "f4", "f8"]


def seeded(test):
    """The test takes a generator, a way to choose among options, and an empty folder."""

    def run(monkeypatch, tmp_path):
        monkeypatch.setattr(sparse_parts, "PART_ENTRIES", 40)
        for seed in range(40):
            print("seed", seed)
            (folder := tmp_path / str(seed)).mkdir()
            rng = np.random.default_rng(seed)
            test(rng, lambda *options, rng=rng: options[rng.integers(len(options))], folder)

    run.__name__ = test.__name__
    return run


def numbers(rng, shape, kind):
    return (rng.uniform(0, 100, shape) - 50 * (np.dtype(kind).kind != "u")).astype(kind)


def assert_reads(table, wanted, rtol=0):
    """With the missing values in their places."""
    wanted, table = np.asarray(wanted, float).reshape(len(wanted), -1), table.parsed().replanned(4)
    blocks = (table.block(at)().gapped(3, judged=False) for at in range(table.blocks))
    batches = [each.toarray() if table.sparse else each.copy() for block in blocks for each, _ in block]
    assert_allclose(np.concatenate(batches), wanted, rtol)


def some_frame(rng, one_of, rows=23):
    frame = pd.DataFrame(
        {f"c {at}": numbers(rng, rows, one_of(*TYPES, "?")) for at in range(rng.integers(2, 5))}
    )
    frame["holed"] = (
        pd.Series(numbers(rng, rows, "i4")).astype(one_of("f8", "Int32")).mask(rng.random(rows) < 0.2)
    )
    labels = rng.permutation(rows)
    indexes = [
        frame.index,
        pd.Index(labels),
        pd.Index([f"r{each}" for each in labels]),
        pd.RangeIndex(5, 5 + rows),
    ]
    return frame.set_axis(one_of(*indexes))


@seeded
def test_text(rng, one_of, folder):
    frame, path = some_frame(rng, one_of), folder / f"t.csv{one_of('', '.gz', '.bz2', '.xz', '.zip')}"
    sep, decimal = one_of((",", "."), (";", ","), (";", "."), ("\t", "."), ("\t", ","), ("|", "."))
    index, encoding = one_of(True, False), one_of("utf-8", "utf-8-sig", "utf-16", "cp1252")
    if encoding == "utf-16":  # pandas can't read back all that it compresses so.
        path = folder / "t.csv"
    frame.assign(note=rng.choice(["é", 'a "b"', "c,d;e", "f\ng", "# h"], len(frame)), half=0.5).to_csv(
        path,
        sep=sep,
        decimal=decimal,
        index=index,
        encoding=encoding,
        na_rep=one_of("", "NA", "NULL", "#N/A"),
        float_format=one_of(None, "%.2f", "%.6e"),
        quoting=one_of(csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC),
        lineterminator=one_of("\n", "\r\n"),
    )
    wanted = pd.read_csv(
        path,
        sep=sep,
        decimal=decimal,
        encoding=encoding,
        index_col=0 if index else None,
        float_precision="round_trip",
    )
    table = tg.read(path, encoding=None if "8" in encoding else encoding)
    assert (table.columns, table.row_labels().tolist()) == (list(wanted), wanted.index.tolist())
    assert_reads(table[list(frame)], wanted[list(frame)].astype(float))


@seeded
def test_parquet_and_feather(rng, one_of, folder):
    frame, path = some_frame(rng, one_of).rename_axis(one_of(None, "id")), folder / "t"
    if one_of(False, False, True):
        frame = frame.set_index(pd.Index(rng.integers(3, size=len(frame)), name="wave"), append=True)
    if one_of(True, False):
        options = {
            "compression": one_of(None, "snappy", "zstd", "gzip"),
            "use_dictionary": one_of(True, False),
        }
        frame.to_parquet(
            path,
            index=one_of(None, True, False),
            row_group_size=one_of(5, 99),
            data_page_version=one_of("1.0", "2.0"),
            **options,
        )
        wanted = pd.read_parquet(path)
    else:
        frame.to_feather(path, compression=one_of("uncompressed", "lz4", "zstd"), chunksize=one_of(5, 99))
        wanted = pd.read_feather(path)
    table = tg.read(path)
    assert table.columns == list(wanted)
    pd.testing.assert_index_equal(table.row_labels(), wanted.index)
    assert_reads(table, wanted.astype(float))


@seeded
def test_partitioned_folders(rng, one_of, folder):
    levels = {
        "year": [2019, 2020, None],
        "my key": ["a b", "c/d", "e=f", "é%"],
        "code": ["1e3", "1000"],
        "n": [-1, 10, 2],
    }
    keys = {name: (levels[name] * 12)[:24] for name in rng.permutation(list(levels))[:2].tolist()}
    table = pa.table({"row": np.arange(24), "x": rng.normal(size=24), **keys})
    form = one_of("parquet", "ipc")
    pyarrow.dataset.write_dataset(
        table, folder, format=form, partitioning=list(keys), partitioning_flavor="hive"
    )
    wanted = pyarrow.dataset.dataset(folder, format=form, partitioning="hive").to_table().to_pandas()
    found = tg.fold(
        one_of(folder, folder / "**" / "part*"),
        lambda each: each,
        lambda a, b: pd.concat([a, b]),
        frames=True,
    )
    pd.testing.assert_frame_equal(
        *(each.set_index("row").sort_index() for each in (found, wanted)), check_dtype=False
    )


@seeded
@pytest.mark.slow
def test_what_xarray_writes(rng, one_of, folder):
    dims = one_of(("time",), ("time", "station"), ("time", "lat", "lon"))
    sizes = [9, 3, 4][: len(dims)]
    labels = {
        "time": pd.date_range("2001-01-01", periods=9),
        "station": list("xyz"),
        "lat": [5.0, 0, -5],
        "lon": range(4),
    }
    values = np.where(rng.random(sizes) < 0.15, np.nan, rng.uniform(1, 50, sizes))
    data = xr.Dataset({"v": (dims, values)}, {dim: labels[dim] for dim in dims}).assign_coords(height=2.0)
    encoding = one_of(
        {},
        {"dtype": "f4"},
        {"dtype": "f4", "_FillValue": -1e30},
        {"dtype": "f8", "_FillValue": None, "missing_value": -99.0},
        {"dtype": "i2", "_FillValue": -9, "scale_factor": one_of(0.01, np.float32(0.01)), "add_offset": 3.0},
        {"dtype": "i1", "_FillValue": -1, "_Unsigned": "true", "scale_factor": 0.25},
        {"dtype": "i4", "_FillValue": 0},
    )
    engine, path = one_of("zarr", "zarr", "h5netcdf", "netcdf4", "scipy"), folder / "a"
    if engine == "zarr":
        chunks = {"chunks": [rng.integers(1, size + 1).item() for size in sizes]}
        plain = {name: float(each) if name == "scale_factor" else each for name, each in encoding.items()}
        data.to_zarr(
            path, zarr_format=one_of(2, 3), consolidated=one_of(True, False), encoding={"v": plain | chunks}
        )
    else:
        data.to_netcdf(
            path,
            engine=engine,
            encoding={"v": encoding | ({} if engine == "scipy" else {"zlib": one_of(True, False)})},
        )
    wanted, dim = xr.load_dataset(path, engine=engine).v, one_of(None, *dims)
    # In Zarr 2, this mark can't be told from the default fill value.
    na = 0 if encoding.get("_FillValue") == 0 and (path / ".zgroup").exists() else None
    table, wanted = tg.read(path, dim=dim, na=na), wanted.transpose(dim or "time", ...)
    assert_reads(table, wanted, 1e-6)
    assert table.row_labels().tolist() == wanted.indexes[wanted.dims[0]].tolist()
    assert (
        list(table.coords) == [name for name in table.coords if name in wanted.dims[1:]] != []
        or wanted.ndim == 1
    )
    for name, found in table.coords.items():
        assert_array_equal(found.astype(wanted[name].dtype), wanted[name])


@seeded
def test_what_the_netcdf_library_writes(rng, one_of, folder):
    form = one_of("NETCDF4", "NETCDF4_CLASSIC", "NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET")
    kind = one_of("i2", "i4", "f4", "f8", *["u2"] * (form == "NETCDF4"))
    stored = np.abs(numbers(rng, (9, 4), kind))
    rules = {
        "valid_range": np.array([5, 45], kind),
        "valid_min": np.array(10, kind),
        "missing_value": one_of(stored[0, 0], stored[1, :2]),
        "scale_factor": 0.5,
        "add_offset": 100.0,
    }
    with netCDF4.Dataset(folder / "a.nc", "w", format=form) as file:
        file.createDimension("row", one_of(None, 9))
        file.createDimension("column", 4)
        variable = file.createVariable("v", kind, ("row", "column"), fill_value=one_of(None, 77))
        variable.set_auto_maskandscale(False)
        variable[:4], variable[5:9] = stored[:4], stored[5:]
        variable.setncatts({name: each for name, each in rules.items() if one_of(True, False)})
    with netCDF4.Dataset(folder / "a.nc") as file:
        assert_reads(tg.read(folder / "a.nc"), file["v"][:].astype(float).filled(np.nan), 1e-6)


@pytest.mark.parametrize("engine", ["h5netcdf", "scipy"])
@pytest.mark.parametrize(
    ("stored", "attrs", "wanted"),
    [
        (np.uint16([40_000, 7]).view("i2"), {"_Unsigned": "true", "scale_factor": 0.01}, [400, 0.07]),
        (
            np.uint16([40_000, 7]).view("i2"),
            {"_Unsigned": "true", "valid_range": np.int16([10, -2])},
            [40_000, np.nan],
        ),
        (np.int16([0, 1]), {"missing_value": 1e20}, [0, 1]),
        (np.float32([1e20, 1]), {"missing_value": 1e20}, [np.nan, 1]),
        (np.float32([9.96921e36, 1]), {}, [np.nan, 1]),
        (np.int16([500, 900]), {"scale_factor": 0.1, "valid_range": np.float32([0, 60])}, [50, np.nan]),
    ],
)
def test_the_conventions_of_netcdf(tmp_path, engine, stored, attrs, wanted):
    xr.Dataset({"v": ("row", stored, attrs)}).to_netcdf(
        tmp_path / "a.nc", engine=engine, encoding={"v": {"_FillValue": None}}
    )
    assert_reads(tg.read(tmp_path / "a.nc"), wanted, 1e-12)


@seeded
def test_plain_arrays(rng, one_of, folder):
    values = numbers(rng, one_of((11,), (11, 5), (11, 2, 3)), one_of(*TYPES, "?", "f2", ">f8", ">i2"))
    chunks, form = (
        tuple(rng.integers(1, size + 1).item() for size in values.shape),
        one_of("npy", "npz", "h5", "zarr", "zarr"),
    )
    path = folder / f"a.{form}"
    if form == "h5":
        with h5py.File(path, "w") as file:
            file.create_dataset(
                "g/x", data=values, **one_of({}, {"chunks": chunks, "compression": one_of("gzip", "lzf")})
            )
    elif form == "zarr":
        layout = one_of(
            {"zarr_format": 2, "order": one_of("C", "F")}, {}, {"shards": tuple(2 * each for each in chunks)}
        )
        zarr.create_array(
            path,
            data=values,
            chunks=one_of(chunks, (3, *values.shape[1:])) if len(layout) != 1 else chunks,
            compressors=one_of(None, "auto"),
            **layout,
        )
    else:
        (np.save if form == "npy" else one_of(np.savez, np.savez_compressed))(
            path, np.asarray(values, order=one_of("C", "F"))
        )
    assert_reads(tg.read(path), values)


@seeded
@pytest.mark.slow
def test_sparse_files(rng, one_of, folder):
    size, symmetry = rng.integers(1, 30), one_of("general", "general", "symmetric", "skew-symmetric")
    values = numbers(rng, (size, size), one_of("f8", "f4", "i4")) * (
        rng.random((size, size)) < one_of(0, 0.1, 0.6)
    )
    values = {"general": values, "symmetric": values + values.T, "skew-symmetric": values - values.T}[
        symmetry
    ]
    if one_of(True, False):
        for name in ("1.npz", "2.npz"):
            sparse.save_npz(
                folder / name,
                sparse.coo_array(values).asformat(one_of("csr", "csc", "coo", "bsr")),
                one_of(True, False),
            )
        assert_reads(tg.read(folder / "1.npz"), values)
        assert_reads(tg.read(folder), np.vstack([values, values]))
    else:
        matrix = one_of(values, sparse.coo_array(values))
        field = (
            "pattern" if sparse.issparse(matrix) and symmetry != "skew-symmetric" and one_of(0, 1) else None
        )
        scipy.io.mmwrite(folder / "a.mtx", matrix, "a\nnote", field, symmetry=symmetry)
        assert_reads(tg.read(folder / "a.mtx"), sparse.coo_array(scipy.io.mmread(folder / "a.mtx")).toarray())


@seeded
@pytest.mark.slow
def test_anndata(rng, one_of, folder):
    def matrix(width):
        values = numbers(rng, (21, width), one_of("f4", "f8", "i4")) * (rng.random((21, width)) < 0.5)
        return one_of(np.asarray, sparse.csr_matrix, sparse.csc_matrix)(values)

    obs = pd.DataFrame(
        {"batch": "a"}, pd.Index([f"c{each}" for each in rng.permutation(21)], name=one_of(None, "cell"))
    )
    cells = anndata.AnnData(
        matrix(7), obs, pd.DataFrame(index=pd.Index(list("gfedcba"), name=one_of(None, "gene")))
    )
    cells.raw = cells
    cells = cells[:, 2:].copy()
    cells.layers["counts"], cells.obsm["embedding"] = matrix(5), matrix(2)
    one_of(cells.write_zarr, cells.write_h5ad)(folder / "a")
    variable, wanted, genes = one_of(
        (None, cells.X, cells.var_names),
        (one_of("counts", "layers/counts"), cells.layers["counts"], cells.var_names),
        ("raw/X", cells.raw.X, cells.raw.var_names),
        ("obsm/embedding", cells.obsm["embedding"], ["x0", "x1"]),
    )
    for source in (folder / "a", cells):
        table = tg.read(source, variable=variable)
        assert (table.columns, table.sparse) == (list(genes), sparse.issparse(wanted))
        pd.testing.assert_index_equal(table.row_labels(), cells.obs_names)
        assert_reads(table, sparse.coo_array(wanted).toarray())


def test_a_matrix_by_column_is_sorted_into_rows_a_part_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(sparse_parts, "PART_ENTRIES", 500)
    matrix = sparse.random_array((400, 50), density=0.3, format="csc", rng=0)
    anndata.AnnData(sparse.csc_matrix(matrix)).write_h5ad(tmp_path / "a.h5ad")
    sizes, read = [], h5py.Dataset.__getitem__
    monkeypatch.setattr(
        h5py.Dataset,
        "__getitem__",
        lambda *given, **more: sizes.append(len(found := read(*given, **more))) or found,
    )
    pca = tg.pca(tmp_path / "a.h5ad", 3, out=tmp_path / "job")
    assert_allclose(pca.scores, tg.pca(matrix.toarray(), 3).scores, atol=1e-10)
    assert max(sizes) == 500
