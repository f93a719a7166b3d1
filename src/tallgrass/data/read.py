"""From whatever the user passes as data to a `Table`."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

import dask.array as da
import numpy as np
import scipy.sparse

from tallgrass.data.files import find_paths
from tallgrass.data.formats import open_paths
from tallgrass.data.options import Options
from tallgrass.data.source import Source, quoted
from tallgrass.data.sources.lazy import DaskSource
from tallgrass.data.sources.memory import ArraySource, SparseSource
from tallgrass.data.table import Part, Table
from tallgrass.errors import InputError
from tallgrass.store.remote import AnyPath, as_path

# A path or URL, a list or glob of paths, a Table, an array, a data frame or a sparse matrix.
Data = Annotated[Any, "data"]
Missing = Literal["error", "drop"]


def read(
    source: Data,
    columns: Sequence[str] | None = None,
    missing: Missing = "error",
    *,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    skip_rows: int | None = None,
    header: bool | None = None,
    variable: str | None = None,
) -> Table:
    """Open data as a table. No rows are read until they are used.

    Args:
        source: A path, a list or glob of paths, an array, a data frame, a sparse matrix or a table.
        columns: The columns to use. By default, all.
        missing: Whether a missing or infinite value in those columns is an error, or drops its row.
        delimiter: In a text file, the character between cells; "space" is any run of spaces. By default it is
            found out, as are decimal, skip_rows and header.
        decimal: The decimal mark, "." or ",". Once it is given, the other may stand between thousands.
        encoding: That of a text file that is not UTF-8, such as cp1252 or utf-16.
        skip_rows: The lines above the header or the data.
        header: Whether the first row has the columns' names.
        variable: The array to read in a Zarr group, or in an HDF5, NetCDF or .npz file.
    """
    if isinstance(source, Table):
        table = source.current()
    else:
        opened = open_source(
            source, Options(delimiter, decimal, encoding, skip_rows, header, variable).checked()
        )
        table = Table((Part(opened),), vector=opened.vector)
    return chosen(table, columns, missing)


def chosen(table: Table, columns: Sequence[str] | None = None, missing: Missing = "error") -> Table:
    if missing not in ("error", "drop"):
        raise InputError(f'missing must be "error" or "drop", not {missing!r}.')
    if columns is not None:
        table = table[columns]
    if not table.width:
        raise InputError(f"{table.label} has no columns.")
    return replace(table, drop=True) if missing == "drop" else table


def open_source(data: Data, options: Options) -> Source:
    if (
        _is_path(data)
        and (inside := re.fullmatch(r"(.*\.(?:h5|hdf5|h5ad|nc))/(.+)", os.fspath(data)))
        and as_path(inside[1]).is_file()
    ):
        data, options = inside[1], Options(variable=inside[2])
    if paths := paths_of(data):
        source = open_paths(paths, options)
        source.reopen = partial(open_source, source.locator, source.options)
        return source
    if _is_a(data, "h5py", "Dataset", "Group"):
        return open_source(data.file.filename, Options(variable=data.name.strip("/") or options.variable))
    if _is_a(data, "xarray", "Dataset"):
        if options.variable not in data and (options.variable or len(data) != 1):
            raise InputError(f"The dataset holds {quoted(list(data))}. Pass one of them.")
        data = data[options.variable or next(iter(data))]
    if _is_a(data, "xarray", "DataArray"):
        data = data.data
    if isinstance(data, da.Array):
        return DaskSource(data)
    if scipy.sparse.issparse(data):
        return SparseSource(data)
    if _is_a(data, "zarr", "Array", "Group"):
        if _is_a(data.store, "zarr.storage", "LocalStore"):
            return open_source(data.store.root / data.path, options)
        if _is_a(data.store, "zarr.storage", "FsspecStore"):
            # By its URL, since the array itself would carry its secret key into every task.
            return open_source(data.store.fs.unstrip_protocol(f"{data.store.path}/{data.path}"), options)
        if _is_a(data, "zarr", "Array"):
            return DaskSource(da.from_zarr(data))
        raise InputError(f"The Zarr group is not on disk. Pass one of its arrays: {quoted(sorted(data))}.")
    return _open_frame(data) or ArraySource(_as_array(data))


def paths_of(data: Data) -> list[AnyPath]:
    """Empty unless the data is one or more paths."""
    given = data if isinstance(data, list | tuple) else [data]
    return [path for each in given for path in find_paths(each)] if all(map(_is_path, given)) else []


def _open_frame(data: Data) -> Source | None:
    if _is_a(data, "pandas", "DataFrame", "Series"):
        from tallgrass.data.sources.frames import FrameSource

        return FrameSource(data, "the series" if data.ndim == 1 else "the data frame")
    if _is_a(data, "dask.dataframe", "DataFrame", "Series"):
        from tallgrass.data.sources.frames import DaskFrameSource

        return DaskFrameSource(data)
    # Arrow tables, and the frames of other libraries that offer themselves as one.
    if hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns"):
        import pandas as pd
        import pyarrow as pa

        from tallgrass.data.sources.frames import FrameSource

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
    return sys.modules.get(module) is not None and isinstance(
        data, tuple(getattr(sys.modules[module], name) for name in classes)
    )
