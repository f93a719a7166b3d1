from collections import Counter

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import zarr
from engine.toy import add_up
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from zarr.codecs import BytesCodec, Crc32cCodec

import tallgrass as tg
from tallgrass.data.sources import npy
from tallgrass.data.sources.chunk_files import ChunkFileReader

X = np.random.default_rng(0).normal(size=(107, 5))
CHECKSUMMED = {"compressors": [Crc32cCodec()]}
LAYOUTS = {
    "v3 plain": {"compressors": None},
    "v3 checksummed": CHECKSUMMED,
    "v3 big-endian": {"compressors": None, "serializer": BytesCodec(endian="big")},
    "v3 compressed": {},
    "v3 sharded": {"shards": (40, 5)},
    "v3 column chunks": {"chunks": (50, 2), "compressors": None},
    "v2 plain": {"zarr_format": 2, "compressors": None},
    "v2 compressed": {"zarr_format": 2},
    "v2 Fortran": {"zarr_format": 2, "compressors": None, "order": "F"},
}
DIRECT = {"v3 plain", "v3 checksummed", "v3 big-endian", "v2 plain"}


def stored(path, values=X, **layout):
    layout = {"chunks": (20, *values.shape[1:])} | layout
    zarr.create_array(path, shape=values.shape, dtype=values.dtype, **layout)[:] = values
    return path


@pytest.mark.parametrize("layout", LAYOUTS)
def test_zarr_gives_its_values_in_any_layout_and_any_blocks(tmp_path, layout):
    table = tg.read(stored(tmp_path / "x.zarr", **LAYOUTS[layout]))
    assert_array_equal(table, X)
    assert_array_equal(table[["x3", "x0"]].replanned(33), X[:, [3, 0]])
    assert isinstance(table.sources[0].read(0, 1, None)(), ChunkFileReader) == (layout in DIRECT)


@pytest.mark.parametrize("layout", ["v3 plain", "v3 compressed", "v2 plain"])
def test_an_absent_chunk_of_a_foreign_array_is_its_fill_value(tmp_path, layout):
    array = zarr.create_array(
        tmp_path / "x", shape=(50, 2), chunks=(20, 2), dtype=float, fill_value=7, **LAYOUTS[layout]
    )
    array[:20] = 1
    assert_array_equal(tg.read(array), np.repeat([[1, 1], [7, 7]], [20, 30], axis=0))


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: bytes([data[0] ^ 1]) + data[1:]])
def test_a_direct_read_names_a_damaged_chunk_whichever_rows_it_wants(tmp_path, damage):
    chunk = stored(tmp_path / "x", **CHECKSUMMED) / "c/2/0"
    chunk.write_bytes(damage(chunk.read_bytes()))
    with pytest.raises(tg.StoreError, match="x/c/2/0"):
        tg.read(tmp_path / "x").replanned(7).array[50:55].compute()


def test_a_compressed_chunk_that_is_cut_short_is_an_input_error(tmp_path):
    chunk = stored(tmp_path / "x") / "c/2/0"
    chunk.write_bytes(chunk.read_bytes()[:-20])
    with pytest.raises(tg.InputError, match="can't be read as Zarr"):
        add_up(tmp_path / "x")


def test_a_group_stands_for_its_only_array_and_otherwise_lists_them(tmp_path):
    group = zarr.open_group(tmp_path / "g", mode="w")
    with pytest.raises(tg.InputError, match="no arrays"):
        tg.read(tmp_path / "g")
    group.create_array("inner/a", data=X)
    assert_array_equal(tg.read(group), X)
    group.create_array("b", data=X[:, 0])
    with pytest.raises(tg.InputError, match='"b", "inner/a"'):
        tg.read(tmp_path / "g")
    assert_array_equal(tg.read(tmp_path / "g/b"), X[:, 0])


def test_a_zarr_array_in_memory_is_read():
    assert_array_equal(tg.read(zarr.create_array({}, data=X, chunks=(30, 2))), X)


@pytest.mark.parametrize("order", "CF")
def test_npy_is_read_once_and_block_by_block(tmp_path, monkeypatch, order):
    values = np.random.default_rng(1).normal(size=(4000, 6))
    np.save(tmp_path / "x.npy", np.asarray(values, order=order))
    reads, fill = [], npy._NpyReader._fill

    def counting(self, file, element, target):
        reads.append(target.nbytes)
        fill(self, file, element, target)

    monkeypatch.setattr(npy._NpyReader, "_fill", counting)
    table = tg.read(tmp_path / "x.npy").replanned(250)
    assert not reads
    assert_array_equal(table, values)
    assert sum(reads) == values.nbytes
    assert max(reads) <= values[:250].nbytes
    reads.clear()
    assert_array_equal(table["x1"].beside(table["x4"]), values[:, [1, 4]])
    assert sum(reads) == values.nbytes // (3 if order == "F" else 1)


@pytest.mark.parametrize("size", [0, 5, 1000])
def test_an_npy_file_that_is_cut_short_is_refused_on_opening(tmp_path, size):
    np.save(path := tmp_path / "x.npy", X)
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(tg.InputError, match=r"x\.npy is not a whole"):
        tg.read(path)


def test_arrays_in_files_are_stacked_in_natural_order(tmp_path):
    for number, rows in zip((1, 2, 9, 10), np.split(X, [40, 40, 90]), strict=True):
        np.save(tmp_path / f"part{number}.npy", rows)
    assert_array_equal(tg.read(str(tmp_path / "part*.npy")).replanned(30), X)
    assert_array_equal(tg.read(tmp_path), X)
    assert_array_equal(tg.read([stored(tmp_path / "z"), tmp_path / "part1.npy"]), np.vstack([X, X[:40]]))
    np.save(tmp_path / "part11.npy", X[:, :2])
    with pytest.raises(tg.InputError, match=r"part11\.npy has 2"):
        tg.read(str(tmp_path / "part*.npy"))


def test_a_missing_value_in_stacked_files_is_placed_in_its_own_file(tmp_path):
    np.save(tmp_path / "a.npy", X)
    np.save(tmp_path / "b.npy", np.where(X[3, 2] == X, np.nan, X))
    with pytest.raises(tg.InputError, match=r"b\.npy, row 3, column 2"):
        add_up([tmp_path / "a.npy", tmp_path / "b.npy"])


@pytest.mark.parametrize("chunks", [((7, 0, 100), (5,)), ((2,) * 53 + (1,), (2, 3)), ((0, 107, 0), (1, 4))])
def test_a_dask_array_is_read_in_any_chunks(chunks):
    table = tg.read(da.from_array(X, chunks=chunks))
    assert_array_equal(table, X)
    assert_array_equal(table.replanned(10), X)


def test_a_dask_array_may_have_unknown_chunks():
    lazy = da.from_array(X, chunks=(20, 5))
    assert_array_equal(tg.read(lazy[lazy[:, 0] > 0]), X[X[:, 0] > 0])


COMPUTED = Counter()


def _chunk(block_id=None):
    COMPUTED[block_id] += 1
    return X[20 * block_id[0] :][:20]


@pytest.mark.parametrize(
    "shaped",
    [
        lambda table: table,
        lambda table: table.replanned(7),
        lambda table: table[["x0", "x1"]].beside(table["x4"]),
        lambda table: tg.read(table, missing="drop")["x1"],
    ],
)
def test_each_chunk_of_a_dask_array_is_computed_once_in_a_pass(shaped):
    lazy = da.map_blocks(_chunk, chunks=((20,) * 5, (5,)), meta=np.empty((0, 0)))
    COMPUTED.clear()
    add_up(shaped(tg.read(lazy)))
    assert list(COMPUTED.values()) == [1] * 5


def test_a_sparse_matrix_stays_sparse_in_blocks():
    matrix = scipy.sparse.random_array((200, 30), density=0.1, rng=0, format="coo")
    table = tg.read(matrix).replanned(64)
    assert table.block(1)().read().format == "csr"
    assert_array_equal(table, matrix.toarray())


@pytest.mark.parametrize("dtype", [np.uint16, np.int8, np.int64, bool])
def test_whole_numbers_and_truth_values_do_not_wrap_around(tmp_path, dtype):
    top = 1 if dtype is bool else np.iinfo(dtype).max
    values = np.full((300, 2), top, dtype)
    for data in (values, da.from_array(values), stored(tmp_path / "x", values, compressors=None)):
        assert_allclose(add_up(data).sums, 300.0 * top)


def test_float32_stays_float32_unless_it_is_beside_more():
    single = tg.read(X.astype(np.float32))
    assert single.array.compute().dtype == np.float32
    assert single.beside(tg.read(X)).dtype == np.float64


def test_nested_lists_of_numbers_are_an_array():
    assert_array_equal(tg.read([[1, 2], [3, 4.5]]), [[1, 2], [3, 4.5]])
    assert tg.read((1, 2, 3)).array.shape == (3,)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (X + 0j, "complex"),
        (da.from_array(X + 0j), "complex"),
        (scipy.sparse.csr_array(X + 0j), "complex"),
        (np.ones((1,) * 17), "Reshape"),
        (np.ones((2, 0)), "no columns"),
        ([[1, 2], [3]], "differ in length"),
        ({"a": [1]}, "A dict can't be read"),
        ("no/such.csv", "does not exist"),
        ("no/such*.csv", "matches no file"),
    ],
)
def test_what_is_not_a_real_matrix_is_refused_with_the_cause(data, cause):
    with pytest.raises(tg.InputError, match=cause):
        tg.read(data)


@pytest.mark.parametrize(("value", "fault"), [(np.nan, "missing"), (-np.inf, "infinite")])
def test_one_bad_value_in_a_million_rows_is_named(value, fault):
    values = np.ones((1_000_000, 2))
    values[765_432, 1] = value
    with pytest.raises(tg.InputError, match=f"row 765432, column 1: the value is {fault}"):
        add_up(values)
    assert add_up(tg.read(values, missing="drop")).sums.tolist() == [999_999, 999_999]


def test_masked_values_are_missing():
    assert_array_equal(tg.read(np.ma.masked_equal([[1, 2], [3, 4]], 3), missing="drop"), [[1, 2]])


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.floats(0, 0.6), st.integers(5, 120), st.booleans())
def test_selections_of_a_dropping_table_keep_the_same_rows(seed, share, block_rows, sparse):
    values = np.where(np.random.default_rng(seed).random(X.shape) < share, np.nan, X)
    kept = values[~np.isnan(values).any(axis=1)]
    table = tg.read(scipy.sparse.csr_array(values) if sparse else values, missing="drop").replanned(
        block_rows
    )
    assert_array_equal(table["x2"], kept[:, 2])
    assert_array_equal(table[["x4", "x0"]], kept[:, [4, 0]])


def test_tables_side_by_side_must_have_equal_rows():
    with pytest.raises(tg.InputError, match=r"107 rows.*has 10\b"):
        tg.read(X).beside(tg.read(X[:10]))
