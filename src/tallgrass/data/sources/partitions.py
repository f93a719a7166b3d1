"""The columns that folders such as year=2013 give their files."""

import posixpath
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tallgrass.data.files import FileSet
from tallgrass.errors import InputError


def find_partitions(files: FileSet, as_ids: bool = False) -> list[dict[str, Any]]:
    """For each file, an Arrow scalar by each column's name. As ids, numbers such as 007 are text."""
    if files.partitions is not None:
        return list(files.partitions)
    root = str(files.folder or posixpath.commonprefix(list(map(str, files.paths))).rpartition("/")[0])
    inside = [str(path)[len(root) :].lstrip("/") for path in files.paths]
    if not any("=" in posixpath.dirname(path) for path in inside):
        return [{} for _ in inside]
    from pyarrow import dataset, fs

    try:
        # With no fragments to inspect, only the paths are looked at.
        options = dataset.FileSystemFactoryOptions(
            partitioning=dataset.HivePartitioning.discover(infer_dictionary=True)
        )
        factory = dataset.FileSystemDatasetFactory(
            fs.LocalFileSystem(), inside, dataset.ParquetFileFormat(), options
        )
        names = factory.inspect(fragments=0).names
        as_text = dataset.HivePartitioning(pa.schema([(name, pa.string()) for name in names]))
        found = [dataset.get_partition_keys(as_text.parse(path)) for path in inside]
    except pa.ArrowException as error:
        raise InputError(
            f"The folders of {files.label} can't be read as partitions ({error}). Rename them."
        ) from None
    texts = {name: pa.array([each.get(name) for each in found], pa.string()) for name in names}
    are_ids = {
        name: as_ids and pc.match_substring_regex(each, r"^0\d").true_count for name, each in texts.items()
    }
    columns = {name: each if are_ids[name] else _find_type(each) for name, each in texts.items()}
    return [{name: values[at] for name, values in columns.items()} for at in range(len(found))]


def _find_type(texts: Any) -> Any:
    """Numbers or truth values, unless that would merge two of them, as 1e3 and 1000."""
    for kind in (pa.int64(), pa.float64(), pa.bool_()):
        with suppress(pa.ArrowInvalid):
            values = texts.cast(kind)
            return values if len(values.unique()) == len(texts.unique()) else texts
    return texts
