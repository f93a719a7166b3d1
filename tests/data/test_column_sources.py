from collections import Counter
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from engine.toy import add_up
from numpy.testing import assert_allclose, assert_array_equal

import tallgrass as tg
from tallgrass.data.sources import columns

ROWS = 120
FRAME = pd.DataFrame(
    {
        "x": np.random.default_rng(0).normal(size=ROWS),
        "name": [f"n{row % 7}" for row in range(ROWS)],
        "n": np.arange(ROWS, dtype=np.uint16) * 500,
        "flag": np.arange(ROWS) % 3 == 0,
        "day": pd.date_range("2024-01-01", periods=ROWS),
    },
    index=np.arange(ROWS) ** 2,
)
NUMBERS = ["n", "x", "flag"]
VALUES = FRAME[NUMBERS].to_numpy(float)


def parquet_file(frame, folder):
    frame.to_parquet(folder / "t.PARQUET", row_group_size=25)
    return folder / "t.PARQUET"


def parquet_folder(frame, folder):
    dd.from_pandas(frame, npartitions=12).to_parquet(folder / "parts", write_metadata_file=True)
    (folder / "parts/_SUCCESS").touch()
    return folder / "parts"


FORMS = {
    "pandas": lambda frame, _: frame,
    "nullable": lambda frame, _: frame.convert_dtypes(),
    "arrow": lambda frame, _: pa.Table.from_pandas(frame, preserve_index=False),
    "dask": lambda frame, _: dd.from_pandas(frame, npartitions=5),
    "parquet file": parquet_file,
    "parquet folder": parquet_folder,
}


@pytest.fixture(params=FORMS)
def form(request, tmp_path):
    return lambda frame: FORMS[request.param](frame, tmp_path)


def test_columns_are_chosen_by_name_and_the_index_is_not_one(form):
    table = tg.read(form(FRAME))
    assert table.columns == list(FRAME)
    assert_array_equal(table[NUMBERS], VALUES)
    assert_array_equal(table[["x", "x"]].replanned(17), VALUES[:, [1, 1]])


def test_text_and_dates_are_named_only_when_used(form):
    with pytest.raises(tg.InputError, match=r'column "name".*Nor are these columns numbers: "day"'):
        add_up(form(FRAME))


def test_a_missing_number_is_named_or_dropped_and_missing_text_is_neither(form):
    holed = FRAME.copy()
    holed.iloc[3, 0], holed.iloc[50, 1] = np.nan, None
    data = form(holed)
    with pytest.raises(tg.InputError, match='row 3, column "x": the value is missing'):
        add_up(tg.read(data, NUMBERS))
    assert_array_equal(tg.read(data, missing="drop")["n"], np.delete(VALUES[:, 0], 3))


def test_workers_give_the_bits_of_threads(form, two_workers):
    table = tg.read(form(FRAME), NUMBERS)
    sums = add_up(table, client=two_workers).sums
    assert_allclose(sums, VALUES.sum(axis=0))
    assert_array_equal(sums, add_up(table).sums)


def test_a_job_knows_its_input_from_other_input(form, tmp_path):
    data = form(FRAME)
    add_up(tg.read(data, NUMBERS), out=tmp_path / "job")
    assert add_up(tg.read(data, NUMBERS), out=tmp_path / "job").passes == 1
    with pytest.raises(tg.StoreError, match="other input"):
        add_up(tg.read(form(FRAME.assign(x=1.5)), NUMBERS), out=tmp_path / "job")


def test_float32_columns_stay_float32(form):
    table = tg.read(form(FRAME.astype({"x": "float32"})))
    assert (table["x"].dtype, table[NUMBERS].dtype) == (np.float32, np.float64)


def test_a_series_is_a_vector():
    for series in (FRAME.x, dd.from_pandas(FRAME, npartitions=3).x):
        assert tg.read(series).columns == ["x"]
        assert_array_equal(tg.read(series), FRAME.x.to_numpy(), strict=True)


def test_python_objects_are_numbers_if_all_of_them_are():
    frame = pd.DataFrame({"a": [Decimal("0.1"), None], "b": [10**30, 2], "c": [1, "x"], "d": [1j, 2]})
    assert_array_equal(tg.read(frame, ["a", "b"], "drop"), [[0.1, 1e30]])
    with pytest.raises(tg.InputError, match="row 1, column \"c\": 'x' is not"):
        add_up(tg.read(frame, ["c"]))
    with pytest.raises(tg.InputError, match="complex"):
        add_up(tg.read(frame, ["d"]))


COMPUTED = Counter()


def _partition(number):
    COMPUTED[number] += 1
    return FRAME.iloc[30 * number :][: 30 * (number != 1)]


def test_each_partition_of_a_dask_frame_is_computed_once_in_a_pass():
    table = tg.read(dd.from_map(_partition, range(4), meta=FRAME.iloc[:0]).query("n > 0"), NUMBERS)
    COMPUTED.clear()
    assert_allclose(add_up(table).sums, np.delete(VALUES, [0, *range(30, 60)], axis=0).sum(axis=0))
    assert max(COMPUTED.values()) == 1


def test_parquet_parts_are_matched_by_name_whatever_their_order_and_types(tmp_path):
    pq.write_table(pa.table({"a": [1, 2], "b": [3.5, 4.5]}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"b": [5, 6], "a": [7.5, 8.5]}), tmp_path / "2.parquet")
    pq.write_table(pa.table({"b": [None], "a": [9]}), tmp_path / "3.parquet")
    assert_array_equal(tg.read(tmp_path, missing="drop"), [[1, 3.5], [2, 4.5], [7.5, 5], [8.5, 6]])
    with pytest.raises(tg.InputError, match=r'3\.parquet, row 0, column "b"'):
        add_up(tmp_path)
    pq.write_table(pa.table({"a": [1], "c": [2]}), tmp_path / "4.parquet")
    with pytest.raises(tg.InputError, match=r'4\.parquet .* only one of them has "b", "c"'):
        tg.read(tmp_path)


def test_parquet_blocks_are_cut_at_row_groups_unless_one_is_too_large(tmp_path, monkeypatch):
    source = tg.read(parquet_file(FRAME, tmp_path)).sources[0]
    assert source.chunks(60) == [0, 50, 100]
    assert source.chunks(10) == [0, 25, 50, 75, 100]
    monkeypatch.setattr(columns, "_MOST_SEGMENT_BYTES", 1)
    assert source.chunks(20)[:5] == [0, 20, 25, 45, 50]


def test_unused_parquet_columns_are_not_read(tmp_path):
    path = parquet_file(FRAME, tmp_path)
    data = bytearray(path.read_bytes())
    start = pq.read_metadata(path).row_group(1).column(0).dictionary_page_offset
    data[start : start + 40] = b"\xff" * 40
    path.write_bytes(data)
    assert_array_equal(tg.read(path)["n"], VALUES[:, 0])
    with pytest.raises(tg.InputError, match="can't be read as Parquet"):
        add_up(tg.read(path)["x"])


def test_a_loaded_result_reads_its_parquet_folder_again(tmp_path):
    add_up(tg.read(parquet_folder(FRAME, tmp_path), NUMBERS), out=tmp_path / "job")
    assert_allclose(tg.load(tmp_path / "job").shares, VALUES / VALUES.sum(axis=0))


def test_parquet_with_fewer_rows_than_its_footer_counts_is_refused(tmp_path):
    path = tmp_path / "short.parquet"
    pq.write_table(pa.table({"x": np.arange(37.0)}), path)
    whole = path.read_bytes()
    footer = len(whole) - 8 - pq.read_metadata(path).serialized_size
    # Thrift writes the counts 37 and 41 like this.
    path.write_bytes(whole[:footer] + whole[footer:].replace(b"\x16\x4a", b"\x16\x52"))
    assert pq.read_metadata(path).row_group(0).num_rows == 41
    with pytest.raises(tg.InputError, match="row 37: the file lacks rows"):
        tg.lstsq(path, np.ones(41))
