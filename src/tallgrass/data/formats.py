"""From paths to the source of their format. Each format's library loads when it is first needed."""

from collections.abc import Sequence
from typing import Any

from tallgrass.data.files import FileSet, files_under, is_zarr
from tallgrass.data.ingested import IngestedSource
from tallgrass.data.npy import NpySource
from tallgrass.data.source import Source, quoted
from tallgrass.errors import InputError, StoreError
from tallgrass.store.job import open_folder
from tallgrass.store.manifest import read_manifest
from tallgrass.store.remote import AnyPath, RemotePath

_FORMATS = {".npy": "array", ".parquet": "Parquet", ".parq": "Parquet", ".pq": "Parquet"}
_TEXT_SUFFIXES = {".csv", ".tsv"}
_FOREIGN_SUFFIXES = {
    *(".xls", ".xlsx", ".xlsm", ".ods", ".json", ".jsonl", ".pkl", ".pickle", ".feather", ".arrow"),
    *(".npz", ".mtx", ".h5", ".hdf5", ".h5ad", ".nc", ".mat", ".tar", ".tgz", ".zst"),
}


def open_paths(paths: Sequence[AnyPath]) -> Source:
    """Files, stores and folders of files, stacked by rows."""
    found = tuple(file for path in paths for file in _contents(path))
    files = FileSet(found, paths[0] if len(paths) == 1 and found[0] != paths[0] else None)
    formats = {_format(path): path for path in reversed(found)}
    if len(formats) > 1:
        listed = " and ".join(f"{path} ({name})" for name, path in formats.items())
        raise InputError(f"{listed} differ in format, so they can't be stacked. Name files of one format.")
    if "Parquet" in formats:
        from tallgrass.data.parquet import ParquetSource

        return ParquetSource(files)
    if "text" in formats:
        from tallgrass.data.text.source import TextSource

        return TextSource(files)
    sources = [_open_zarr(path) if is_zarr(path) else NpySource(path) for path in found]
    if len(sources) == 1:
        return sources[0]
    from tallgrass.data.stacked import StackedSource

    return StackedSource(files, sources)


def _contents(path: AnyPath) -> list[AnyPath]:
    if not path.is_dir() or is_zarr(path):
        return [path]
    files = [
        file
        for file in files_under(path)
        if file.suffix.lower() in _FORMATS
        or _TEXT_SUFFIXES & {*map(str.lower, file.suffixes)}
        or _is_parquet(file)
    ]
    if not files:
        raise InputError(
            f"{path} is not a Zarr store, and holds no Parquet, CSV or .npy files. Check the path."
        )
    return files


def _format(path: AnyPath) -> str:
    suffix = path.suffix.lower()
    if isinstance(path, RemotePath) and suffix in _FORMATS:
        return _FORMATS[suffix]  # Looking closer would cost several requests for each part.
    if is_zarr(path):
        return "array"
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device, which can't be read twice. Save the data to a file.")
    if suffix in _FOREIGN_SUFFIXES:
        raise InputError(
            f"{path}: Tallgrass does not read {suffix} files. Save it as CSV, Parquet, .npy or Zarr."
        )
    return _FORMATS.get(suffix) or ("Parquet" if _is_parquet(path) else "text")


def _is_parquet(path: AnyPath) -> bool:
    try:
        with path.open("rb", buffering=64) as file:
            # The magic word, then the first byte of a page's header.
            return file.read(5) == b"PAR1\x15"
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}.") from error


def _open_zarr(path: AnyPath) -> Source:
    folder = open_folder(path)
    manifest = read_manifest(folder)
    if manifest is not None and manifest.request.operation == "ingest":
        return IngestedSource(folder, manifest)
    if manifest is not None and manifest.result is None:
        raise StoreError(f"The job in {path} has not finished. Run the same command again to resume it.")
    import zarr

    from tallgrass.data.zarr_array import ZarrSource, open_zarr

    try:
        node = open_zarr(path)
    except (ValueError, TypeError, KeyError, OSError) as error:
        raise InputError(
            f"{path} can't be opened as Zarr ({error}). Restore it, or write it again."
        ) from error
    if isinstance(node, zarr.Array):
        return ZarrSource(path, node)
    arrays = sorted(manifest.arrays) if manifest else _arrays_in(node)
    if len(arrays) == 1:
        return ZarrSource(path / arrays[0], node[arrays[0]])
    if not arrays:
        raise InputError(f"{path} is a Zarr group without arrays. Check the path.")
    raise InputError(
        f"{path} is a Zarr group of several arrays: {quoted(arrays)}. Name one, as in {path / arrays[0]}."
    )


def _arrays_in(group: Any) -> list[str]:
    return sorted(name for name, member in group.members(max_depth=None) if hasattr(member, "shape"))
