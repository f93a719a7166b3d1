"""A table with a log is its live files, however it is named, or it is refused."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
from deltalake import DeltaTable, write_deltalake

import tallgrass as tg

FRAME = pd.DataFrame({"x": np.arange(100.0), "zip": ["01234", "1234"] * 50, "k": [1] * 50 + [2] * 50})


@pytest.fixture
def table(tmp_path):
    root = tmp_path / "lake/table"
    write_deltalake(root, FRAME.assign(x=-1.0), partition_by=["k", "zip"])
    write_deltalake(root, FRAME, partition_by=["k", "zip"], mode="overwrite")
    return root


def values(source):
    return sorted(np.asarray(tg.read(source)["x"]))


def commit(root, action):
    (root / f"_delta_log/{DeltaTable(root).version() + 1:020}.json").write_text(json.dumps(action))


@pytest.mark.parametrize("name", ["table", "table/**/*.parquet", "table/k=*", "*", ".", "table/*/*/*"])
def test_a_delta_table_is_its_live_rows(table, name):
    assert values(table.parent / name) == list(FRAME.x)


def test_a_partition_of_it_is_too_and_has_the_logs_values(table, tmp_path):
    assert values(table / "k=2") == values(tg.read(table, where="k == 2")) == list(FRAME.x[50:])
    fit = tg.regress(table / "*/*/*.parquet", "x ~ 0 + C(zip)", out=tmp_path / "job")
    assert fit.names == ["C(zip)[01234]", "C(zip)[1234]"]
    np.testing.assert_allclose(tg.load(tmp_path / "job").fitted, fit.fitted)


def test_a_log_that_a_checkpoint_has_shortened_is_read(table):
    DeltaTable(table).create_checkpoint()
    (table / f"_delta_log/{0:020}.json").unlink()
    assert values(table) == list(FRAME.x)


@pytest.mark.slow
def test_a_delta_table_on_s3_is_read_with_the_same_keys(table, s3, s3_server):
    s3_server.files.put(str(table), f"{s3}/table", recursive=True)
    assert values(f"{s3}/table") == list(FRAME.x)


def test_what_the_files_alone_cannot_give_is_refused(table, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(tg.InputError, match=r"\[delta\]"):
        patch.setitem(sys.modules, "deltalake", None)
        tg.read(table)
    features = {"readerFeatures": ["later"], "writerFeatures": ["later"]}
    commit(table, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    with pytest.raises(tg.InputError, match="can't be read by its files"):
        tg.read(table)


def test_rows_that_the_log_deletes_are_refused(tmp_path):
    write_deltalake(tmp_path, FRAME, configuration={"delta.enableDeletionVectors": "true"})
    assert values(tmp_path) == list(FRAME.x)
    lines = (tmp_path / f"_delta_log/{0:020}.json").read_text().splitlines()
    (added,) = (each["add"] for each in map(json.loads, lines) if "add" in each)
    vector = {"storageType": "u", "pathOrInlineDv": "ab^-aqEH.-t@S}K{vb[*k^", "offset": 1}
    commit(tmp_path, {"add": added | {"deletionVector": vector | {"sizeInBytes": 36, "cardinality": 2}}})
    with pytest.raises(tg.InputError, match="can't be read by its files"):
        tg.read(tmp_path)


@pytest.mark.parametrize(
    ("mark", "kind"),
    [
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
        ("_spark_metadata/0", "Spark"),
        ("data/k=1/_committed_123", "Databricks"),
    ],
)
@pytest.mark.parametrize("name", ["table", "table/data", "table/data/k=1", "table/data/*/*.parquet", "."])
def test_any_other_log_is_refused(tmp_path, mark, kind, name):
    FRAME[:50].to_parquet(tmp_path / "table/data", partition_cols=["k"])
    (tmp_path / "table" / mark).parent.mkdir(exist_ok=True)
    (tmp_path / "table" / mark).touch()
    with pytest.raises(tg.InputError, match=kind):
        tg.read(tmp_path / name)
    assert values(list(tmp_path.rglob("*.parquet"))) == list(FRAME.x[:50])
