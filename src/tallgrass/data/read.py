"""From whatever the user passes as data to a `Table`."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import dask.array as da
import numpy as np
import scipy.sparse

from tallgrass.data.files import find_paths
from tallgrass.data.formats import open_paths
from tallgrass.data.lazy import DaskSource
from tallgrass.data.memory import ArraySource, SparseSource
from tallgrass.data.source import Source, quoted
from tallgrass.data.table import Part, Table
from tallgrass.errors import InputError

# A path or URL, a list or glob of paths, a Table, an array, a data frame or a sparse matrix.
Data = Any
Missing = Literal["error", "drop"]


def read(source: Data, columns: Sequence[str] | None = None, missing: Missing = "error") -> Table:
    """Open data as a table. No rows are read until they are used.

    Args:
        source: A path, a list or glob of paths, an array, a data frame, a sparse matrix or a table.
        columns: The columns to use. By default, all.
        missing: Whether a missing or infinite value in those columns is an error, or drops its row.
    """
    if missing not in ("error", "drop"):
        raise InputError(f'missing must be "error" or "drop", not {missing!r}.')
    if isinstance(source, Table):
        table = source
    else:
        opened = open_source(source)
        table = Table((Part(opened),), vector=opened.vector)
    if columns is not None:
        table = table[columns]
    if not table.width:
        raise InputError(f"{table.label} has no columns.")
    return replace(table, drop=True) if missing == "drop" else table


def open_source(data: Data) -> Source:
    if _is_path(data):
        return open_paths(find_paths(data))
    if isinstance(data, list | tuple) and data and all(map(_is_path, data)):
        return open_paths([path for each in data for path in find_paths(each)])
    if isinstance(data, da.Array):
        return DaskSource(data)
    if scipy.sparse.issparse(data):
        return SparseSource(data)
    if _is_a(data, "zarr", "Array", "Group"):
        if _is_a(data.store, "zarr.storage", "LocalStore"):
            return open_source(data.store.root / data.path)
        if _is_a(data.store, "zarr.storage", "FsspecStore"):
            # By its URL, since the array itself would carry its secret key into every task.
            return open_source(data.store.fs.unstrip_protocol(f"{data.store.path}/{data.path}"))
        if _is_a(data, "zarr", "Array"):
            return DaskSource(da.from_zarr(data))
        raise InputError(f"The Zarr group is not on disk. Pass one of its arrays: {quoted(sorted(data))}.")
    return _open_frame(data) or ArraySource(_as_array(data))


def _open_frame(data: Data) -> Source | None:
    if _is_a(data, "pandas", "DataFrame", "Series"):
        from tallgrass.data.frames import FrameSource

        return FrameSource(data, "the series" if data.ndim == 1 else "the data frame")
    if _is_a(data, "dask.dataframe", "DataFrame", "Series"):
        from tallgrass.data.frames import DaskFrameSource

        return DaskFrameSource(data)
    # Arrow tables, and the frames of other libraries that offer themselves as one.
    if hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns"):
        import pandas as pd
        import pyarrow as pa

        from tallgrass.data.frames import FrameSource

        return FrameSource(pa.table(data).to_pandas(types_mapper=pd.ArrowDtype), "the Arrow table")
    return None


def _as_array(data: Data) -> Any:
    if np.ma.is_masked(data) and data.dtype.kind in "biuf":
        return np.ma.filled(data.astype(float), np.nan)
    try:
        array = np.asarray(data)
    except ValueError:
        raise InputError(
            "The rows of the data differ in length. Give each the same number of values."
        ) from None
    if array.dtype == object and not array.ndim:
        raise InputError(
            f"A {type(data).__name__} can't be read as data. "
            "Pass a path, an array, a data frame or a sparse matrix."
        )
    return array


def _is_path(data: Data) -> bool:
    return isinstance(data, str | os.PathLike)


def _is_a(data: Data, module: str, *classes: str) -> bool:
    """Without importing the module: no instance can exist unless it is loaded."""
    return module in sys.modules and isinstance(
        data, tuple(getattr(sys.modules[module], name) for name in classes)
    )
