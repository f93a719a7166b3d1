"""What other libraries' objects hold, as plainer values, and the files that they read.

No library is imported to ask. This module and `graphs` are all that look inside such objects.
"""

import copyreg
import dataclasses
import enum
import io
import os
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

from tallgrass.arguments import is_a
from tallgrass.credentials import host_with_secret
from tallgrass.errors import Unavailable
from tallgrass.store.remote import AnyPath, RemotePath

# By module, the classes that don't change what is computed, or that hold credentials.
_INERT = {
    "_thread": ("LockType", "RLock"),
    "threading": ("Condition", "Semaphore"),
    "multiprocessing.synchronize": ("SemLock", "Condition"),
    "asyncio": ("Lock", "Condition", "Semaphore"),
    "logging": ("Logger", "LoggerAdapter"),
    "os": ("_Environ",),
    "dask.utils": ("SerializableLock",),
    "distributed": ("Client", "Lock", "MultiLock", "Semaphore"),
    "filelock": ("BaseFileLock",),
    "fsspec": ("AbstractFileSystem",),
    "pyarrow.fs": ("FileSystem",),
    "rich.console": ("Console",),
    "tqdm.std": ("tqdm",),
    "xarray.backends.locks": ("SerializableLock", "CombinedLock", "DummyLock"),
}
_ABC_DATA = type(vars(io.IOBase)["_abc_impl"])


def is_inert(value: object) -> bool:
    if value is sys.stdout or value is sys.stderr or isinstance(value, _ABC_DATA):
        return True
    if isinstance(value, io.IOBase):  # A log that is only written to.
        return not value.closed and not value.readable()
    if is_a(value, "numpy.random", "RandomState"):
        return value is np.random.mtrand._rand
    return any(is_a(value, module, *classes) for module, classes in _INERT.items())


def content_of(value: Any) -> tuple[Any, ...] | None:
    """The data in an object of a well-known kind, or None."""
    kind = type(value)
    library = kind.__module__.partition(".")[0]
    if isinstance(value, np.dtype | os.PathLike | re.Pattern | enum.Enum):
        return (str(value) if isinstance(value, os.PathLike) else ascii(value),)
    if isinstance(value, np.generic):
        return value.dtype.str, value.tobytes()
    if isinstance(value, np.ma.MaskedArray):
        return np.asarray(value.data), np.ma.getmaskarray(value)
    if library in ("jax", "jaxlib") and hasattr(value, "__array__") and hasattr(value, "sharding"):
        is_key = str(value.dtype).startswith("key")
        return (np.asarray(sys.modules["jax"].random.key_data(value) if is_key else value),)
    if is_a(value, "torch", "Tensor"):
        return (value.detach().cpu().numpy(),)
    if is_a(value, "scipy.sparse", "sparray", "spmatrix"):
        # Sorted, as many of SciPy's methods leave it.
        rows = value.tocsr()
        rows = rows if rows.has_sorted_indices else rows.sorted_indices()
        return rows.shape, rows.data, rows.indices, rows.indptr
    if is_a(value, "pandas", "DataFrame"):
        return value.index, value.columns, *(column.array for _, column in value.items())
    if is_a(value, "pandas", "RangeIndex"):
        return value.name, value.start, value.stop, value.step
    if is_a(value, "pandas", "Series", "Index"):
        return (
            value.name,
            getattr(value, "index", None),
            value.to_numpy() if value.dtype == object else value.array,
        )
    if is_a(value, "pandas.api.extensions", "ExtensionArray"):
        return str(value.dtype), getattr(value, "categories", None), _column(value)
    if is_a(value, "xarray", "Variable"):
        return value.dims, value._data
    if is_a(value, "xarray", "DataArray"):
        return value.variable, *value.coords.variables.items()
    if is_a(value, "xarray", "Dataset"):
        return tuple(value.variables.items())
    if is_a(value, "pyarrow", "Schema", "DataType"):
        return (str(value),)
    if is_a(value, "pyarrow", "Table", "RecordBatch", "Array", "ChunkedArray"):
        return (value.to_pandas(),)
    if kind.__name__ == "_BackendData":  # Dask's holder of a pandas frame.
        return (value._data,)
    # A wrapper such as `jax.jit`, `lru_cache` or Numba's.
    if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
        return (value.__wrapped__,)
    return None


def attributes_of(value: Any) -> dict[str, Any]:
    """Without those that a `cached_property` has left."""
    kind, found = type(value), dict(getattr(value, "__dict__", {}))
    slots: Any = vars(copyreg)["_slotnames"](kind)
    found |= {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return {
        name: each
        for name, each in found.items()
        if "cached_property" not in type(getattr(kind, name, None)).__name__.lower()
    }


def pickled_parts(value: Any) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """What pickling would keep of a library's object: its public and private parts. None for a handle."""
    if isinstance(value, io.IOBase) or hasattr(value, "__next__"):
        return None
    if dataclasses.is_dataclass(value):
        return tuple(getattr(value, field.name, None) for field in dataclasses.fields(value)), {}
    try:
        reduced = copyreg.dispatch_table.get(type(value), lambda each: each.__reduce_ex__(4))(value)
    except Exception:
        return None
    if isinstance(reduced, str):
        return (reduced,), {}
    _, arguments, state, items, members = (*reduced, None, None, None)[:5]
    if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):  # With slots.
        state = (state[0] if isinstance(state[0], dict) else {"": state[0]}) | state[1]
    inner = {}
    if isinstance(state, dict):
        inner = {name: each for name, each in state.items() if str(name).startswith("_")}
        state = tuple(each for each in state.items() if each[0] not in inner)
    return (arguments, state, tuple(items or ()), tuple(members or ())), inner


def _column(values: Any) -> Any:
    if values.dtype.kind in "biufcmM" and type(values).__name__ == "NumpyExtensionArray":
        return values.to_numpy()
    try:
        return (
            sys.modules["pandas"]
            .util.hash_pandas_object(sys.modules["pandas"].Series(values), index=False)
            .to_numpy()
        )
    except (TypeError, ValueError):  # Lists and other nested values.
        return np.asarray(values, object)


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
