import bz2
import csv
import gzip
import io
import lzma
import zipfile

import numpy as np
import pandas as pd
import pytest
from engine.toy import add_up
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import tallgrass as tg
from tallgrass.data.text import records
from tallgrass.demo.tour import flights_file

CLEAN = "a,name,b\n1.5,Zoë,-2\n3,Al,4e3\n5,Bo,6\n"
VALUES = [[1.5, -2], [3, 4000], [5, 6]]


def saved(folder, content, name="t.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def zipped(data, names=("t.csv",)):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in (*names, "__MACOSX/._t.csv"):
            archive.writestr(name, data)
    return buffer.getvalue()


SAME = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "empty lines": "\n" + CLEAN.replace("\n", "\n\n  \n"),
    "empty rows": ",,\n" + CLEAN.replace("\n", "\n,,\n"),
    "title": "Sales, 2024\n\n" + CLEAN,
    "padded title": "Sales,,\n,,\n" + CLEAN,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "comment header": "# " + CLEAN,
    "spaces": CLEAN.replace(",", " , "),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "all quoted": '"' + CLEAN.rstrip().replace(",", '","').replace("\n", '"\n"') + '"\n',
    "quoted line ends": CLEAN.replace("Al", '"A,""l""\n7,8,9\n"'),
    "inches": CLEAN.replace("Al", '5" pipe'),
    "semicolons in text": CLEAN.replace("Zoë", "Z;o").replace("Al", "A;l").replace("Bo", "B;o"),
    "typeset minus": CLEAN.replace("-", "−"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": CLEAN.replace("1.5", '"1,5"'),
    "a decimal mark for each column": "a;name;b\n1,5;Zoë;-2\n3;Al;4000.0\n5;Bo;6\n",
    "thousands with commas": CLEAN.replace("4e3", '"4,000.0"'),
    "thousands with points": "a;name;b\n1,5;Zoë;-2\n3;Al;4.000,0\n5;Bo;6\n",
    "thousands with spaces": CLEAN.replace("4e3", "4 000"),
    "CR CR LF": CLEAN.replace("\n", "\r\r\n"),
    "a long gap": CLEAN.replace("\n", "\n" * 100_000),
    "runs of spaces": CLEAN.replace(",", "   ").replace("\n", " \n  "),
    "comments": "# Sales\n# by month, in 2024\n" + CLEAN.replace("3,Al", "# a note\n3,Al"),
    "row labels": pd.read_csv(io.StringIO(CLEAN)).to_csv(),
}


@pytest.mark.parametrize("form", SAME)
def test_a_file_as_people_save_it_gives_the_clean_result(tmp_path, form):
    table = tg.read(saved(tmp_path, SAME[form]))
    assert table.columns == ["a", "name", "b"]
    assert_array_equal(table[["a", "b"]], VALUES)


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("T.CSV", bytes),
        ("t.txt", bytes),
        ("t[1].csv", bytes),
        ("t.csv.GZ", gzip.compress),
        ("t.csv.bz2", bz2.compress),
        ("t.csv.xz", lzma.compress),
        ("t.zip", zipped),
    ],
)
def test_any_suffix_and_compression_is_read(tmp_path, small_parts, name, pack):
    content = CLEAN + CLEAN.partition("\n")[2] * 99
    assert_array_equal(tg.read(saved(tmp_path, pack(content.encode()), name), ["a", "b"]), VALUES * 100)


@pytest.mark.parametrize(
    "content",
    ['a,b\n"4,000","1,000.5"\n950,2\n', "a;b\n4.000;1.000,5\n950;2\n", "a;b\n4.000;1.000.000\n950;2\n"],
)
def test_a_mark_that_another_column_has_between_thousands_is_read_so(tmp_path, content):
    assert_array_equal(tg.read(saved(tmp_path, content))["a"], [4000, 950])


REFUSED = {
    "one column of decimal commas": ("a\n1,5\n2,5\n", "line 2: .* decimal"),
    "thousands": ('a,b\n"1,234",2\n', "could be decimal marks"),
    "two decimal marks": ("a;b\n1,5;1\n2.5;2\n", 'line [23], column "a".*decimal'),
    "points that may group": ("a;b\n1.200;3\n2.400;5\n950;1\n", "points could be decimal marks"),
    "points beside decimal commas": ("a\tb\n1.200\t3,5\n950\t1\n", "points could be decimal marks"),
    "a lone column of such points": ("a\n1.200\n950\n", "points could be decimal marks"),
    "too many columns": (",".join(map("c{}".format, range(50_001))), "the limit for text"),
    "Latin-1": (CLEAN.encode("latin-1"), "line 2: the text is not UTF-8"),
    "late Latin-1": (b"a,b\n" + b"1,2\n" * 500 + b"1,\xe9\n", "line 502: the text is not UTF-8"),
    "UTF-16": (CLEAN.encode("utf-16"), "not UTF-8"),
    "short row": ("a,b\n1,2\n\n3\n5,6\n", "line 4: the row has 1 cells"),
    "long first row": ("a,b\n1,2,3\n3,4\n5,6\n", "line 2: the row has 3 cells"),
    "short header": ("a,b\n1,2,3\n4,5,6\n", "line 2: data with 3 cells"),
    "open quotation": ('a,b\n1,2\n3,"4\n5,6\n', "line 3: a quotation mark is never closed"),
    "two open quotations": ('a,b\n1,"x\n2,y\n3,"z\n4,w\n', "line 2: a quotation mark"),
    "header repeated": ("a,b\n1,2\na,b\n3,4\n", 'line 3, column "a"'),
    "column without a name": ("a,,b\n1,2,3\n", "column 2 has a value, but no name"),
    "years for names": ("2019,2020\n1.5,2\n3.5,4\n", "could be the header or data"),
    "positions for names": ("0,1,2\n5,3,1\n", "could be the header or data"),
    "text without a header": ("1,x\n2,y\n", "could be the header or data"),
    "truth values and numbers": ("a\ntrue\n2\n", 'line 2, column "a"'),
    "empty column": ("a,b\n1,\n2,\n", 'column "b": there are no values'),
    "header only": ("a,b\n", "no rows"),
    "nothing": ("\n", "is empty"),
}


@pytest.mark.parametrize("form", REFUSED)
def test_a_doubtful_file_is_refused_with_the_cause(tmp_path, form):
    content, cause = REFUSED[form]
    with pytest.raises(tg.InputError, match=rf"t\.csv.*{cause}"):
        add_up(saved(tmp_path, content))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv.gz", gzip.compress(CLEAN.encode())[:-12], "can't be read"),
        ("t.zip", zipped(CLEAN, ["a.csv", "b.csv"]), "holds a.csv, b.csv"),
        ("t.xlsx", zipped(CLEAN), "Save it as CSV"),
    ],
    ids=["cut short", "two files", "workbook"],
)
def test_a_bad_container_is_refused_on_opening(tmp_path, name, content, cause):
    with pytest.raises(tg.InputError, match=cause):
        tg.read(saved(tmp_path, content, name))


def test_a_file_of_numbers_alone_has_no_header_and_keeps_every_bit(tmp_path):
    values = np.random.default_rng(0).normal(size=(50, 3)) * [1e-300, 1, 1e300]
    np.savetxt(tmp_path / "t.csv", values, delimiter=",")
    np.savetxt(tmp_path / "v.csv", values[:, 1])
    assert tg.read(tmp_path / "t.csv").columns == ["x0", "x1", "x2"]
    assert_array_equal(tg.read(tmp_path / "t.csv"), values)
    assert_array_equal(tg.read(tmp_path / "v.csv"), values[:, 1], strict=True)


@pytest.mark.parametrize("spelling", ["", " ", "NA", "N/A", "#N/A", "NaN", "null", "None", '""'])
def test_a_missing_value_is_placed_by_its_line_or_dropped(tmp_path, spelling):
    path = saved(tmp_path, f'Title\na,t,b\n1,"two\nlines",2\n\n3,x,{spelling}\n5,,6\n')
    with pytest.raises(tg.InputError, match=r't\.csv, line 6, column "b": the value is missing'):
        add_up(tg.read(path, ["a", "b"]))
    assert_array_equal(tg.read(path, missing="drop")["a"], [1, 5])


def test_a_lone_column_keeps_the_missing_values_that_pandas_wrote(tmp_path):
    pd.Series([1, None, 3], name="y").to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(tg.InputError, match='line 3, column "y"'):
        add_up(tmp_path / "t.csv")


def test_truth_values_are_ones_and_zeros(tmp_path):
    assert_array_equal(tg.read(saved(tmp_path, "a,b\nTrue,FALSE\nFalse,TRUE\n")), np.eye(2))


def test_types_are_judged_over_the_whole_file(tmp_path, small_parts):
    path = saved(tmp_path, "n,late\n" + "1,\n" * 10_000 + "1.5,hello\n")
    assert add_up(tg.read(path, ["n"])).sums == [10_001.5]
    assert add_up(tg.read(path, missing="drop")["n"]).sums == [10_001.5]
    with pytest.raises(tg.InputError, match=r't\.csv, line 10002, column "late": "hello" is not a number'):
        add_up(path)


def test_files_are_stacked_by_column_name(tmp_path):
    saved(tmp_path, "a,b\n1,2\n", "2.csv")
    saved(tmp_path, "a,b\n", "3.csv")
    saved(tmp_path, "b;a\n4;3\n", "10.csv")
    assert_array_equal(tg.read(str(tmp_path / "*.csv")), [[1, 2], [3, 4]])
    assert_array_equal(tg.read([tmp_path / "10.csv", str(tmp_path / "2.csv")]), [[4, 3], [2, 1]])
    np.save(tmp_path / "x.npy", np.ones((1, 2)))
    with pytest.raises(tg.InputError, match="differ in format"):
        tg.read(tmp_path)


def test_a_row_past_the_limit_is_refused(tmp_path, small_parts, monkeypatch):
    monkeypatch.setattr(records, "MOST_RECORD_BYTES", 5000)
    with pytest.raises(tg.InputError, match="line 302: the row is longer"):
        add_up(saved(tmp_path, "a,b\n" + "1,2\n" * 300 + '1,"2\n' + "1,2\n" * 3000))


@settings(
    max_examples=40,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.lists(
        st.tuples(st.floats(-1e300, 1e300), st.text('ab"é,;\t\r\n ', max_size=8)), min_size=1, max_size=25
    ),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.integers(20, 200),
)
def test_what_the_csv_module_writes_is_read_back_wherever_it_is_cut(
    tmp_path, monkeypatch, rows, delimiter, quoting, part_bytes
):
    monkeypatch.setattr(records, "PART_BYTES", part_bytes)
    with (tmp_path / "t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("x", "note"), *rows])
    assert_array_equal(tg.read(tmp_path / "t.csv")["x"], [number for number, _ in rows])


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (b"a;b\n1,500;-2\n3;4.000\n5;6\n", {"decimal": ","}),
        (b'a,b\n1.5,-2\n3,"4,000"\n5,6\n', {"decimal": "."}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (CLEAN.replace(",", ":").encode(), {"delimiter": ":"}),
        (("x,y,z\n" + CLEAN).encode(), {"skip_rows": 1}),
    ],
)
def test_an_option_settles_what_is_refused_without_it(tmp_path, content, options):
    path = saved(tmp_path, content)
    with pytest.raises(tg.InputError):
        np.asarray(tg.read(path, ["a", "b"]))
    assert_array_equal(tg.read(path, ["a", "b"], **options), VALUES)
    tg.pca(tg.read(path, ["a", "b"], **options), out=tmp_path / "job")
    assert tg.load(tmp_path / "job").scores.compute().shape == (3, 2)


@pytest.mark.slow
def test_every_way_of_saving_the_flights_gives_the_same_regression(tmp_path):
    flights = pd.read_csv(flights_file())[::20].rename(columns={"distance": "距離"})
    formula = "arr_delay ~ dep_delay + 距離 + origin"
    flights["dep_delay"] /= 8
    ways = {
        "a.csv": {},
        "b.csv": {
            "sep": ";",
            "decimal": ",",
            "encoding": "utf-8-sig",
            "lineterminator": "\r\n",
            "index": False,
        },
        "c.tsv.gz": {"sep": "\t", "na_rep": "NA"},
        "d.zip": {"quoting": csv.QUOTE_ALL, "na_rep": "#N/A"},
        "e.txt": {"sep": " ", "na_rep": "NA", "index": False},
    }
    for name, options in ways.items():
        flights.to_csv(tmp_path / name, **options)
    flights.to_parquet(tmp_path / "parts", partition_cols=["origin"])
    flights.reset_index().to_feather(tmp_path / "f.arrow")
    wanted = tg.regress(flights, formula, missing="drop")
    for path in tmp_path.iterdir():
        fit = tg.regress(path, formula, missing="drop")
        assert (fit.names, fit.nobs) == (wanted.names, wanted.nobs)
        np.testing.assert_allclose([fit.coef, fit.stderr], [wanted.coef, wanted.stderr], rtol=1e-10)
