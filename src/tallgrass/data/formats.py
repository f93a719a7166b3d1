"""From paths to the source of their format. Each format's library loads when it is first needed."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tallgrass.data.files import FileSet, files_under, is_zarr
from tallgrass.data.options import Options
from tallgrass.data.source import Source
from tallgrass.data.sources.chunked_array import ChunkedSource
from tallgrass.data.sources.containers import Member, find_variable, list_variable
from tallgrass.data.sources.ingested import IngestedSource
from tallgrass.data.sources.npy import NpySource
from tallgrass.data.sources.sparse_files import open_matrix_market, open_npz, open_sparse_group
from tallgrass.errors import InputError, StoreError, Unavailable
from tallgrass.store.job import open_folder
from tallgrass.store.listing import Listing
from tallgrass.store.manifest import read_manifest
from tallgrass.store.remote import AnyPath, RemotePath

_SUFFIXES = {
    "npy": ".npy",
    "npz": ".npz",
    "Matrix Market": ".mtx",
    "HDF5": ".h5 .hdf5 .hdf .h5ad .nc .nc4",
    "Parquet": ".parquet .parq .pq",
    "Arrow": ".arrow .arrows .feather .ipc",
    "text": ".csv .tsv",
}
_FORMATS = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
# For Parquet, the magic word and the first byte of a page's header.
_MAGIC = {
    b"PAR1\x15": "Parquet",
    b"\x89HDF\r": "HDF5",
    b"ARROW1": "Arrow",
    b"%%MatrixMarket": "Matrix Market",
}
_FOREIGN = {
    ".xls",
    ".xlsx",
    ".xlsm",
    ".ods",
    ".json",
    ".jsonl",
    ".pkl",
    ".pickle",
    ".mat",
    ".tar",
    ".tgz",
    ".zst",
}
_TABULAR = {"Parquet", "Arrow", "text"}


def open_paths(paths: Sequence[AnyPath], options: Options) -> Source:
    """Files, stores and folders of files, stacked by rows."""
    found = tuple(file for path in paths for file in _contents(path))
    files = FileSet(found, paths[0] if len(paths) == 1 and found[0] != paths[0] else None)
    each = list(map(format_of, found))
    formats = dict(zip(reversed(each), reversed(found), strict=True))
    if len(formats) > 1 and formats.keys() & _TABULAR:
        listed = " and ".join(f"{path} ({name})" for name, path in formats.items())
        raise InputError(f"{listed} differ in format, so they can't be stacked. Name files of one format.")
    if "text" in formats:
        from tallgrass.data.text.source import TextSource

        return TextSource(files, options)
    if formats.keys() & _TABULAR:
        from tallgrass.data.sources.columnar import ColumnarSource, RecordBatch, RowGroup

        return ColumnarSource(files, RowGroup if "Parquet" in formats else RecordBatch)
    sources = [
        _open_array(path, name, options, len(found) == 1) for path, name in zip(found, each, strict=True)
    ]
    for source in sources:
        source.options = Options(variable=options.variable)
    if len(sources) == 1:
        return sources[0]
    from tallgrass.data.sources.stacked import StackedSource

    return StackedSource(files, sources)


def format_of(path: AnyPath) -> str:
    named = _by_suffix(path)
    if isinstance(path, RemotePath) and named:
        return named  # Looking closer would cost several requests for each part.
    if is_zarr(path):
        return "Zarr"
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device, which can't be read twice. Save the data to a file.")
    if path.suffix.lower() in _FOREIGN:
        raise InputError(
            f"{path}: Tallgrass does not read {path.suffix} files. Save it as CSV, Parquet, .npy or Zarr."
        )
    return (named != "text" and named) or _by_magic(path) or "text"


def _contents(path: AnyPath) -> list[AnyPath]:
    if not path.is_dir() or is_zarr(path):
        return [path]
    files = [file for file in files_under(path) if _by_suffix(file) or _by_magic(file)]
    if not files:
        raise InputError(
            f"{path} is not a Zarr store, and holds no Parquet, CSV or .npy files. Check the path."
        )
    return files


def _by_suffix(path: AnyPath) -> str | None:
    suffixes = [
        suffix for suffix in map(str.lower, path.suffixes) if suffix not in (".gz", ".bz2", ".xz", ".zip")
    ]
    return _FORMATS.get(suffixes[-1]) if suffixes else None


def _by_magic(path: AnyPath) -> str | None:
    try:
        with path.open("rb", buffering=64) as file:
            head = file.read(16)
    except OSError as error:
        raise Unavailable(f"{path} can't be read: {error.strerror}.") from error
    return next((name for magic, name in _MAGIC.items() if head.startswith(magic)), None)


def _open_array(path: AnyPath, kind: str, options: Options, alone: bool) -> Source:
    if kind == "npy":
        return NpySource(path)
    if kind == "npz":
        return open_npz(path, options.variable, stage=alone)
    if kind == "Matrix Market":
        return open_matrix_market(path)
    known = None
    if kind == "Zarr" and (manifest := read_manifest(folder := open_folder(path))):
        if manifest.request.operation == "ingest":
            return IngestedSource(folder, manifest)
        if manifest.result is None or not manifest.is_settled:
            raise StoreError(f"The job in {path} has not finished. Run the same command again to resume it.")
        known = sorted(manifest.arrays)
    variable = find_variable(path, kind == "HDF5", options.variable, known)
    return variable.use(partial(_source_of, variable, list_variable(variable)))


def _source_of(variable: Member, listings: tuple[Listing, ...], node: Any) -> Source:
    return (ChunkedSource if hasattr(node, "shape") else open_sparse_group)(variable, listings, node)
