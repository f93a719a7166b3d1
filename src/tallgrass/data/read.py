"""From whatever the user passes as data to a `Table`."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import dask.array as da
import numpy as np
import scipy.sparse

from tallgrass.data.lazy import DaskSource
from tallgrass.data.memory import ArraySource, SparseSource
from tallgrass.data.npy import NpySource
from tallgrass.data.source import Source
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
    if isinstance(data, str | os.PathLike):
        return _open_path(Path(os.fspath(data).removeprefix("file://")).expanduser().resolve())
    if isinstance(data, da.Array):
        return DaskSource(data)
    if scipy.sparse.issparse(data):
        return SparseSource(data)
    if "zarr" in sys.modules and isinstance(data, sys.modules["zarr"].Array):
        if isinstance(data.store, sys.modules["zarr"].storage.LocalStore):
            return open_source(data.store.root / data.path)
        return DaskSource(da.from_zarr(data))
    if np.ma.is_masked(data):
        data = np.ma.filled(data.astype(float), np.nan)
    return ArraySource(np.asarray(data))


def _open_path(path: Path) -> Source:
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if path.suffix.lower() == ".npy":
        return NpySource(path)
    from tallgrass.data.zarr_array import ZarrSource

    return ZarrSource(path)
