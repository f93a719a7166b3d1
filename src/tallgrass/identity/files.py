"""The files and stores that other libraries' objects read."""

import os
import re
from pathlib import Path
from typing import Any

from tallgrass.credentials import host_with_secret
from tallgrass.errors import Unavailable
from tallgrass.identity.contents import is_a
from tallgrass.store.remote import AnyPath, RemotePath

_DATA_FILE = re.compile(
    r"(?i)\.(npy|npz|zarr|parquet|parq|pq|arrow|feather|orc|csv|tsv|h5|hdf5?|h5ad|nc4?|mtx|tiff?|fits|grib2?)"
    r"(\.(gz|bz2|xz|zip|zst))?/?$"
)


def names_data(text: str) -> bool:
    return len(text) < 4096 and _DATA_FILE.search(text) is not None


def path_on(filesystem: Any, name: str) -> AnyPath | None:
    """A path on an fsspec file system, or on this machine. None where its files can't be listed."""
    filesystem = getattr(filesystem, "sync_fs", filesystem)
    if filesystem is None or "file" in filesystem.protocol:
        return (
            None if "://" in name.removeprefix("file://") else Path(name.removeprefix("file://")).absolute()
        )
    url = filesystem.unstrip_protocol(name).rstrip("/")
    if host_with_secret(url) is not None:
        return None
    return RemotePath(
        url, {key: each for key, each in filesystem.storage_options.items() if key != "asynchronous"}
    )


def zarr_root(store: Any) -> AnyPath | None:
    """Where a Zarr store keeps its keys, each as a file."""
    if is_a(store, "zarr.storage", "WrapperStore"):
        return zarr_root(store._store)
    if is_a(store, "zarr.storage", "LocalStore"):
        return Path(store.root).absolute()
    return path_on(store.fs, store.path) if is_a(store, "zarr.storage", "FsspecStore") else None


def files_of(value: Any) -> list[AnyPath | None] | None:
    """Those of an object that stands for open files. None for any other object."""
    if is_a(value, "zarr.storage", "ZipStore"):
        return [Path(value.path).absolute()]
    if is_a(value, "h5py", "Dataset"):
        return [*hdf5_files(value)]
    if is_a(value, "h5py", "Group"):
        return [Path(value.file.filename).absolute()]
    if is_a(value, "fsspec.core", "OpenFile"):
        return [path_on(value.fs, value.path)]
    if is_a(value, "xarray.backends", "CachingFileManager"):
        return [
            path_on(None, os.fspath(each)) for each in value._args[:1] if isinstance(each, str | os.PathLike)
        ]
    if is_a(value, "dask.dataframe.dask_expr.io.parquet", "FragmentWrapper"):
        return [path_on(None, value.fragment.path)]
    return None


def hdf5_files(dataset: Any, depth: int = 16) -> list[Path]:
    """Its own, and those that hold its values. HDF5 would silently read a source that is absent as zeros."""
    import h5py

    own = Path(dataset.file.filename).absolute()
    files = [own, *(Path(name).absolute() for name, _, _ in dataset.external or ())]
    sources = dataset.virtual_sources() if dataset.is_virtual and depth else ()
    for name, inside in dict.fromkeys((each.file_name, each.dset_name) for each in sources):
        prefix = os.environ.get("HDF5_VDS_PREFIX", ".").replace("${ORIGIN}", str(own.parent))
        places = (
            [own] if name == "." else [Path(prefix, name), own.parent / name, own.parent / Path(name).name]
        )
        # HDF5 looks beside the file before it looks in the working folder.
        places = places if "HDF5_VDS_PREFIX" in os.environ else [*places[1:], places[0]]
        found = next((each.absolute() for each in places if each.is_file()), None)
        if found is not None:
            with h5py.File(found) as file:
                if inside in file:
                    files += hdf5_files(file[inside], depth - 1)
                    continue
        raise Unavailable(
            f'{own}: the virtual dataset "{dataset.name}" takes its values from "{inside}" in {name}, '
            "which is absent. Put that file back."
        )
    return list(dict.fromkeys(files))
