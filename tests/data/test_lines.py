"""Every line of a text file is a row, a row that is counted as dropped, or a line that is told as skipped."""

import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import tallgrass as tg
from tallgrass.data.text import parsing, records

SEEDED = settings(
    max_examples=60,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.fixture
def saved(tmp_path):
    def save(lines, name="t.csv"):
        (tmp_path / name).write_text(lines.replace(" / / ", "\n\n").replace(" / ", "\n") + "\n")
        return tmp_path / name

    return save


def frame_of(table):
    return tg.fold(table, lambda frame: frame, lambda a, b: pd.concat([a, b]), frames=True)


@pytest.mark.parametrize("mark", "#%")
@pytest.mark.parametrize("plain_rows", [0, 3000])
def test_a_marked_line_is_a_row_if_the_first_column_is_text_anywhere(saved, small_parts, mark, plain_rows):
    lines = f"unit,area,rent / 12,50,900 / {mark}4,60,1000 / 7,80,1500 / {mark}9,30,700 / "
    path = saved(lines + "1,50,900 / " * plain_rows + "B2,45,800")
    area, rent = np.array(
        [[50, 900], [60, 1000], [80, 1500], [30, 700], *[[50, 900]] * plain_rows, [45, 800]]
    ).T
    fit = tg.regress(path, "rent ~ area")
    assert (fit.nobs, fit.dropped) == (5 + plain_rows, 0)
    assert_allclose(fit.coef, np.polyfit(area, rent, 1)[::-1])


def test_a_marked_line_among_numbers_is_refused_until_comment_settles_it(saved):
    path = saved("x,y / 1,2 / #3,4 / # a note / 5,6")
    with pytest.raises(tg.InputError, match=r"t\.csv, line 3: .*comment="):
        np.asarray(tg.read(path))
    assert_array_equal(tg.read(path, comment="#"), [[1, 2], [5, 6]])
    assert_array_equal(tg.read(saved("x,y / 1,2 / #3,4"), ["y"], comment=""), [[2], [4]])
    assert_array_equal(tg.read(saved("// by hand / x,y / 1,2 / // 3,4"), comment="//"), [[1, 2]])


@pytest.mark.parametrize("error", ["#DIV/0!", "#REF!", "#NAME?", "#WERT!", '"#VALUE!"'])
def test_a_spreadsheet_error_in_the_first_column_is_an_error_at_its_line(saved, error):
    path = saved(f"x,y / 1,2 / {error},3 / 2,5 / 4,9")
    with pytest.raises(tg.InputError, match='line 3, column "x"'):
        tg.pca(path)
    assert tg.pca(tg.read(path, missing="drop", na=error.strip('"'))).dropped == 1


@pytest.mark.parametrize(
    ("lines", "options"),
    [
        ("t,x,y / 1,10,5, / 2,20,7, / 3,40,8, / 4,45,12,", {}),
        ("t,x,y, / 1,10,5 / 2,20,7 / 3,40,8 / 4,45,12", {}),
        ("t;x;y / 1;10;5;; / 2;20;7;; / 3;40;8;; / 4;45;12;;", {"header": True}),
        ("Title / t,x,y / 1,10,5, / 2,20,7, / 3,40,8, / 4,45,12,", {"skip_rows": 1}),
        ('"t" "x" "y" / "1" 1 10 5 / "2" 2 20 7 / "3" 3 40 8 / "4" 4 45 12', {}),
        ("t x y / ann 1 10 5 / bo 2 20 7 / cy 3 40 8 / di 4 45 12", {"header": True}),
    ],
)
def test_a_header_of_another_length_than_the_rows_shifts_no_column(saved, lines, options):
    assert_allclose(tg.regress(tg.read(saved(lines), **options), "x ~ t").coef[1], 12.5)


@pytest.mark.parametrize(
    "title", ["Household budgets, 1857 / ", "Budgets,1857", "Budgets, by Engel", "By,Engel / In,1857 / "]
)
def test_a_title_with_as_many_cells_as_the_table_is_no_header(saved, title):
    table = tg.read(saved(f"{title} / income,food / 420,255 / 541,310 / 901,485".replace("/  /", "/ /")))
    assert table.columns == ["income", "food"]
    assert_array_equal(table, [[420, 255], [541, 310], [901, 485]])


@pytest.mark.parametrize("lines", ["a,b / m,kg / 1,2 / 3,4", "name,b / bo,1 / al,oops / cy,2 / di,3"])
def test_a_row_of_units_or_a_slip_does_not_become_the_header(saved, lines):
    with pytest.raises(tg.InputError, match=r'line [23], column "b"'):
        np.asarray(tg.read(saved(lines), ["b"]))


def test_the_world_banks_file_is_read(saved):
    lines = (
        '"Data Source","WDI", / / "Last Updated Date","2024-06-28", / / "Country","Code","1960","1961", / '
    )
    table = tg.read(saved(lines + '"A","AAA","1","2",'))
    assert table.columns == ["Country", "Code", "1960", "1961"]
    assert_array_equal(table[["1960", "1961"]], [[1, 2]])
    with pytest.raises(tg.InputError, match="header or data"):
        tg.read(saved("Ann,1900,1901 / Bob,1910,1990"))


@pytest.mark.parametrize("space", "\u00a0\u202f\u2009'’")
def test_marks_that_only_stand_between_thousands_are_read_so(saved, space):
    path = saved(f"size,y / 1{space}200,1 / 1{space}350.5,2 / 990,3")
    assert_allclose(tg.regress(path, "y ~ size").coef, np.polyfit([1200, 1350.5, 990], [1, 2, 3], 1)[::-1])


def test_numbers_with_a_unit_are_not_silently_a_category(saved):
    with pytest.raises(tg.InputError, match=r"write C\(w\)"):
        tg.regress(saved("w,y" + "".join(f" / {at % 3} kg,{at}" for at in range(30))), "y ~ w")


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        ("a,1,2 / b,3,5 / c,4,9 / Total,8,16", 5),
        ("a,1,2 / b,3,5 / c,4,9 / / TOTAL:,8,5.3 / ,,", 6),
        ("All,8,16 / a,1,2 / b,3,5 / c,4,9", 2),
        ("1,1,2 / 2,3,5 / 3,4,9 / Summe,8,16", 5),
        ("a,1,2 / b,3,5 / c,5,11 / Mean,3,6", 5),
        ("a,1,2 / b,3,5 / c,4,9 / d,1,1 / e,2,2 / ,11,19", 7),
    ],
)
def test_a_row_of_totals_is_refused_by_its_line(saved, rows, line):
    with pytest.raises(tg.InputError, match=f"line {line}: the row seems to sum"):
        tg.regress(path := saved(f"name,x,y / {rows}"), "y ~ x")
    left_out, kept = (tg.read(path, totals=each) for each in (True, False))
    assert tg.regress(left_out, "y ~ x").nobs + 1 == tg.regress(kept, "y ~ x").nobs == len(kept["x"].array)
    assert left_out.skipped_lines().query("kind == 'totals'").line.tolist() == [line]
    assert np.max(left_out["x"]) <= 5


def test_a_row_of_totals_can_be_left_out_and_a_firm_named_total_is_data(saved, small_parts):
    path = saved("name,x,y / " + "a,1,2 / b,3,5 / " * 500 + "Total,2000,3500")
    with pytest.raises(tg.InputError, match=r"line 1002.*totals=True"):
        tg.regress(tg.read(path, comment="#"), "y ~ x")
    assert tg.regress(tg.read(path, totals=True), "y ~ x").nobs == 1000
    assert tg.regress(tg.read(path, comment="Total"), "y ~ x").nobs == 1000
    assert tg.regress(saved("name,x,y / Shell,1,2 / BP,3,5 / Eni,4,9 / Total,5,7"), "y ~ x").nobs == 4


def test_na_takes_the_place_of_the_usual_marks_in_text_and_in_a_store(saved, tmp_path):
    path = saved("region,y / EU,1 / NA,2 / EU,*** / NA,4 / EU,2 / ***,9 / EU,-999.0")
    with pytest.raises(tg.InputError, match=r"line 4.*--na"):
        tg.regress(path, "y ~ region", missing="drop")
    table = tg.read(path, missing="drop", na=["***", -999])
    for data in (table, tg.ingest(table, tmp_path / "store")):
        fit = tg.regress(data, "y ~ region", missing="drop")
        assert (fit.names, fit.nobs) == (["Intercept", "region[T.NA]"], 4)
        assert_allclose(fit.coef, [1.5, 1.5])
    assert frame_of(table).region.fillna("missing").tolist() == ["EU", "NA", "NA", "EU", "missing"]
    tg.regress(table, "y ~ region", out=tmp_path / "job")
    assert_allclose(tg.load(tmp_path / "job").fitted, [1.5, 3, 3, 1.5])


def test_a_number_marks_a_missing_value_in_any_source(tmp_path):
    values = np.array([[1, 2], [-999, 3], [4, 5]], np.int16)
    pd.DataFrame(values, columns=["a", "b"]).to_parquet(tmp_path / "a.parquet")
    np.save(tmp_path / "a.npy", values)
    for source in (values, values.astype("f4"), pd.DataFrame(values), *tmp_path.iterdir()):
        assert_array_equal(tg.read(source, missing="drop", na=-999), [[1, 2], [4, 5]])
    assert values[1, 0] == -999


LINES = {
    "1,2.5": "row",
    "3,": "dropped",
    "": "empty",
    " ,": "empty",
    "# so, it, is": "comment",
    "%": "comment",
}


@SEEDED
@given(
    st.lists(st.sampled_from(list(LINES)), max_size=30), st.sampled_from(["\n", "\r\n", "\r"]), st.booleans()
)
@pytest.mark.slow
def test_every_line_is_accounted_for(tmp_path, monkeypatch, lines, ending, packed):
    monkeypatch.setattr(records, "PART_BYTES", 64)
    lines = [*["1,2.5"] * 3, *lines]
    content = ending.join(["Title", "a,b", *lines, ""]).encode()
    (path := tmp_path / f"t.csv{'.gz' * packed}").write_bytes(gzip.compress(content) if packed else content)
    kinds = ["heading", "heading", *map(LINES.get, lines)]
    table = tg.read(path, missing="drop")
    fit = tg.fit_gaussian(table)
    assert (fit.rows, fit.dropped) == (kinds.count("row"), kinds.count("dropped"))
    skipped = [
        [str(path), line, kind] for line, kind in enumerate(kinds, 1) if kind not in ("row", "dropped")
    ]
    assert table.skipped_lines().to_numpy().tolist() == skipped


NUMBERS = [
    "1",
    "-2.5",
    "1e3",
    "+4",
    ".5",
    "5.",
    " 7",
    "8 ",
    "NA",
    "",
    "nan",
    "inf",
    '"9"',
    "1,5",
    "4.000",
    str(2**60),
]
WORDS = ["a", "NA", "", " b ", '"c,;d"', '"e""f"', '5" pipe', '"g\nh"', "x^", "é", '""']


@settings(SEEDED, max_examples=150)
@given(
    st.lists(st.tuples(*map(st.sampled_from, (NUMBERS, WORDS, NUMBERS))), min_size=1, max_size=3),
    st.sampled_from([None, ".", ","]),
    st.sampled_from([None, ["a", "b"]]),
)
@pytest.mark.slow
def test_the_straight_way_gives_what_a_look_at_each_cell_does(tmp_path, monkeypatch, rows, decimal, columns):
    (path := tmp_path / "t.csv").write_text(
        "a;t;b\n" + "1;z;2\n" * 250 + "".join(";".join(row) + "\n" for row in rows)
    )

    def outcome():
        try:
            return frame_of(tg.read(path, columns, decimal=decimal)).to_csv()
        except tg.InputError as error:
            return str(error)

    straight = outcome()
    with monkeypatch.context() as patch:
        patch.setattr(parsing, "_convert_straight", lambda *_: {})
        assert outcome() == straight


def test_only_a_part_that_fails_is_looked_at_cell_by_cell_and_only_in_the_columns_in_use(
    saved, small_parts, monkeypatch
):
    table = tg.read(saved("a,b,c / " + "1.5,x,2 / NA,y,3 / " * 400 + "−1,z,4"), ["a", "c"], "drop")
    assert table.faults() == [None, None]
    looks, as_text = [], parsing._split_as_text
    monkeypatch.setattr(parsing, "_split_as_text", lambda *given: looks.append(given[2]) or as_text(*given))
    assert_allclose(np.asarray(table).sum(axis=0), [599, 804])
    assert looks == [[0, 2]]


@pytest.mark.parametrize("lines", ["1,2,3 / 4,5 / 6,7,8,9", "1,2,3 / 4,5,6,7"])
def test_a_ragged_row_is_refused_though_the_columns_in_use_are_there(saved, lines):
    with pytest.raises(tg.InputError, match=r"line 303: the row has \d cells"):
        np.asarray(tg.read(saved("a,b,c / " + "1,2,3 / " * 300 + lines), ["a"]))


def test_a_late_cell_of_many_lines_is_read_wherever_the_file_is_cut(saved, small_parts):
    path = saved("a,t,b / " + "1,x,2 / " * 300 + '3,"' + "5,y,6 / " * 400 + '",4 / 7,z,')
    with pytest.raises(tg.InputError, match='line 703, column "b"'):
        np.asarray(tg.read(path, ["a", "b"]))
    assert_array_equal(tg.read(path, ["a", "b"], "drop"), [[1, 2]] * 300 + [[3, 4]])
