"""Files that are no part of a table, and input of a kind that can't be read."""

import bz2
import gzip
import io
import zipfile

import anndata
import h5py
import networkx
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import tallgrass as tg
from tallgrass.cli.main import main


def part(path, *values):
    path.parent.mkdir(parents=True, exist_ok=True)
    frame = pd.DataFrame({"x": values})
    frame.to_parquet(path) if path.suffix == ".parquet" else frame.assign(y=0).to_csv(path, index=False)


def column(source, name="x"):
    return np.asarray(tg.read(source)[name]).tolist()


def test_a_glob_leaves_out_what_writers_leave_beside_their_parts(tmp_path):
    part(tmp_path / "a.parquet", 1)
    part(tmp_path / "_temporary/0/a.parquet", 1)
    (tmp_path / "_SUCCESS").touch()
    assert column(tmp_path / "**/*.parquet") == column(tmp_path / "*") == [1]
    assert column(tmp_path / "_temporary/*/*") == [1]
    part(tmp_path / "_2019/a.parquet", 2)
    with pytest.raises(tg.InputError, match="_2019 is hidden"):
        tg.read(tmp_path / "**/*.parquet")
    with pytest.raises(tg.InputError, match="_2019 is hidden"):
        tg.read(tmp_path)


def test_no_part_of_a_folder_is_passed_over(tmp_path):
    part(tmp_path / "1.csv", 1)
    part(tmp_path / "2.txt", 2)
    (tmp_path / "README.txt").write_text("Our data, in parts.\n")
    assert column(tmp_path) == [1, 2]
    (tmp_path / "3.xlsx").write_bytes(b"PK")
    with pytest.raises(tg.InputError, match=r"3\.xlsx"):
        tg.read(tmp_path)
    (tmp_path / "3.xlsx").unlink()
    part(tmp_path / "c", 3)
    with pytest.raises(tg.InputError, match='"c" may or may not be among its parts'):
        tg.read(tmp_path)
    assert column([tmp_path / "*.csv", tmp_path / "c"]) == [1, 3]


def test_partitions_keep_their_values_apart(tmp_path):
    part(tmp_path / "k=1e3/flag=true/my%20key=1/a.parquet", 1, 2)
    part(tmp_path / "k=1000/flag=false/my%20key=0.5/a.parquet", 5, 6)
    assert (column(tmp_path, "flag"), column(tmp_path, "my key")) == ([1, 1, 0, 0], [1, 1, 0.5, 0.5])
    assert tg.regress(tmp_path, "x ~ C(k)").names == ["Intercept", "C(k)[T.1e3]"]


def stata(version):
    pd.DataFrame({"x": [1.0]}).to_stata(buffer := io.BytesIO(), version=version)
    return buffer.getvalue()


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("[Content_Types].xml", "")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.dta", stata(114), "Stata"),
        ("a", stata(118), "Stata"),
        ("a.sas7bdat", bytes(12) + b"\xc2\xea\x81\x60", "SAS"),
        ("a.sav", b"$FL2@(#) SPSS DATA FILE", "SPSS"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "Excel"),
        ("a.csv", zipped(), "Excel"),
        ("a.json.gz", gzip.compress(b"{}"), "JSON"),
        ("a.nc", b"CDF\x05", "CDF-5"),
        ("a.hdf", b"\x0e\x03\x13\x01", "HDF4"),
        ("a.npy.gz", gzip.compress(b"\x93NUMPY"), "Unpack it"),
        ("a.csv", gzip.compress(b"a\n1\n"), r"end its name in \.gz"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_foreign_file_is_refused_by_its_formats_name(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(tg.InputError, match=cause):
        tg.read(tmp_path / name)


class Endless:
    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        raise AssertionError("it was taken apart")


@pytest.mark.parametrize(
    "data",
    [
        Endless(),
        [Endless()],
        iter([1]),
        {1},
        networkx.path_graph(3),
        [anndata.AnnData(np.eye(3))],
        [pd.DataFrame([[1]])] * 2,
    ],
    ids=lambda each: type(each).__name__,
)
def test_an_unknown_object_is_refused_by_its_type(data):
    with pytest.raises(tg.InputError, match=f"A {type(data).__name__} .*can't be read as data"):
        tg.pca(data)


BANNER = "%%MatrixMarket matrix coordinate real general\n"


@pytest.mark.parametrize(
    "content",
    [
        BANNER + "%20 20 19\n" + "".join(f"{at} {at} 1\n" for at in range(1, 20)),
        "%%MatrixMarket vector coordinate real general\n2 1\n1 5\n",
        BANNER + "2 2 1\n1 1 1,5\n",
        BANNER + "2 2 2\n1 1 1\n",
        BANNER + "2 2 1\n3 1 1\n",
        "%%MatrixMarket matrix array real symmetric\n2 3\n1\n2\n3\n4\n5\n",
        "%%MatrixMarket matrix array real general\n0 3\n",
        "%%MatrixMarket matrix array real skew-symmetric\n1 1\n1\n2\n3\n4\n",
        "%%MatrixMarket matrix array real symmetric\n2 2\n1\n",
        BANNER + "2 2 1\n1 1.5\n",
    ],
    ids=range(10),
)
def test_a_bad_matrix_market_file_is_bad_input(tmp_path, content, capsys):
    (tmp_path / "a.mtx").write_text(content)
    assert main(["svd", str(tmp_path / "a.mtx")]) == 2
    assert "a.mtx can't be read as a matrix" in capsys.readouterr().err


def test_healthy_files_in_unusual_forms_are_read(tmp_path):
    (tmp_path / "a.mtx.bz2").write_bytes(bz2.compress(f"{BANNER}2 2 2\n1 1 1\n2 2 1".encode()))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["gone"], file["far"] = (
            np.eye(2),
            h5py.SoftLink("/no"),
            h5py.ExternalLink("no.h5", "x"),
        )
    held = h5py.File(io.BytesIO((tmp_path / "a.h5").read_bytes()))
    for source in (*tmp_path.iterdir(), held, held["x"]):
        assert_array_equal(tg.read(source), np.eye(2))
