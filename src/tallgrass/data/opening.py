"""From whatever the user passes as data to its source."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

import numpy as np
import scipy.sparse

from tallgrass.arguments import is_a
from tallgrass.data.dask_array import da
from tallgrass.data.folders import find_files
from tallgrass.data.from_files import open_files
from tallgrass.data.options import Options
from tallgrass.data.source import Source
from tallgrass.data.sources.annotated import annotate_from, matrix_in
from tallgrass.data.sources.axes import Axes, index_along, rows_first
from tallgrass.data.sources.coding import Coding
from tallgrass.data.sources.containers import choose, variables
from tallgrass.data.sources.lazy import DaskSource, to_scipy
from tallgrass.data.sources.memory import MemorySource
from tallgrass.errors import InputError
from tallgrass.store.remote import as_path, is_usual_server

# A path or URL, a list or glob of paths, a Table, an array, a data frame or a sparse matrix.
Data = Annotated[Any, "data"]


def open_source(data: Data, options: Options) -> Source:
    if options.label is not None:
        from tallgrass.data.sources.frames import open_label

        return open_label(open_source(data, options._replace(label=None)), options.label)
    if (
        _is_path(data)
        and (inside := re.fullmatch(r"(.*\.(?:h5|hdf5|h5ad|nc))/(.+)", os.fspath(data)))
        and as_path(inside[1]).is_file()
    ):
        data, options = inside[1], options._replace(variable=inside[2])
    if paths := list_paths(data):
        source = open_files(find_files(paths, options), options)
        source.origin = source.origin._replace(reopen=partial(open_source, source.origin.locator))
    elif (source := _open_object(data, options)).origin.locator is None:
        variable = options.variable if is_a(data, "anndata", "AnnData") else None
        source.origin = source.origin._replace(
            options=Options(na=options.na, variable=variable, has_index=options.has_index),
            reopen=partial(_open_along, data, options) if source.schema.dims else None,
        )
    if options.dim is not None and not source.schema.dims:
        raise InputError(f"{source.label} has no named dimensions. Leave out dim.")
    if source.schema.sparse and 0 in options.missing_numbers:
        raise InputError(f"{source.label} is sparse, so 0 can't mark a missing value.")
    if options.has_index is False:
        source.labels = source.labels._replace(names=())
    return source


def list_paths(data: Data) -> list[str | os.PathLike[str]]:
    """Empty unless the data is one or more paths."""
    given = data if isinstance(data, list | tuple) else [data]
    return list(given) if all(map(_is_path, given)) else []


def _open_along(data: Data, given: Options, wanted: Options) -> Source:
    return open_source(data, given._replace(dim=wanted.dim))


def _open_object(data: Data, options: Options) -> Source:
    if is_a(data, "dask.array", "Array"):
        return DaskSource(data)
    if scipy.sparse.issparse(data := to_scipy(data)):
        return MemorySource(data)
    if is_a(data, "xarray", "Dataset"):
        found = {
            str(name): bool(each.ndim)
            for name, each in data.variables.items()
            if name in data.data_vars or name == options.variable
        }
        data = data[choose(found, options.variable, "The dataset")]
    if is_a(data, "xarray", "DataArray"):
        axes = Axes.of(data, options.dim, "the labelled array")
        values = _decode(data.data, Coding.of_labelled(data)) if data.dtype.kind in "iuf" else data.data
        source = _open_object(rows_first(values, axes.axis), options)
        axes.label(source, partial(index_along, data.coords.to_dataset(), axes.row_dim))
        return source
    if is_a(data, "anndata", "AnnData"):
        name, matrix = matrix_in(data, options.variable)
        if data.isbacked and not data.is_view and name in ("X", "raw/X"):
            # Only the matrix is on disk. Opened again, the file would give its own labels.
            source = open_source(data.filename, options._replace(variable=name))
            source.origin = source.origin._replace(reopen=None)
        else:
            source = _open_object(matrix, Options())
        annotate_from(source, data, name)
        return source
    if is_a(data, "h5py", "Dataset", "Group") or is_a(data, "zarr", "Array", "Group"):
        return _open_stored(data, options)
    if is_a(data, "pyarrow.dataset", "FileSystemDataset") and (files := _open_dataset(data, options)):
        return files
    return _open_frame(data) or MemorySource(_as_array(data))


def _decode(values: Any, coding: Coding) -> Any:
    if coding.is_plain:
        return values
    if not is_a(values, "dask.array", "Array"):
        return coding.decode(np.asarray(values))
    dtype = values.dtype if values.dtype.kind == "f" and not coding.attrs else np.dtype(float)
    return values.map_blocks(coding.decode, dtype=dtype, meta=np.empty((0,) * values.ndim, dtype))


def _open_stored(node: Any, options: Options) -> Source:
    """By its path, where that leads to it: the object itself would carry a secret key into every task."""
    store = getattr(node, "store", None)
    if store is None and node.file.driver not in ("fileobj", "core"):
        return open_source(node.file.filename, options._replace(variable=_inside(node, options)))
    if is_a(store, "zarr.storage", "LocalStore"):
        return open_source(node.store.root / node.path, options)
    if is_a(store, "zarr.storage", "FsspecStore") and is_usual_server(node.store.fs):
        return open_source(node.store.fs.unstrip_protocol(f"{node.store.path}/{node.path}"), options)
    if not hasattr(node, "shape"):
        node = node[choose(variables(node), options.variable, "The group")]
    if not hasattr(node, "shape"):
        raise InputError("The sparse matrix is not in a file. Load it with anndata, and pass that.")
    coding = Coding.of(node, False, "The array", options.na is not None)
    if store is None:
        return MemorySource(_decode(node[...], coding), "the HDF5 dataset")
    return DaskSource(_decode(da.from_zarr(node), coding))


def _inside(node: Any, options: Options) -> str | None:
    name = node.name.strip("/")
    return (f"{name}/{options.variable}" if options.variable and not hasattr(node, "shape") else name).strip(
        "/"
    ) or None


def _open_frame(data: Data) -> Source | None:
    if is_a(data, "pandas", "DataFrame", "Series"):
        from tallgrass.data.sources.frames import FrameSource

        return FrameSource(data, "the series" if data.ndim == 1 else "the data frame")
    if is_a(data, "dask.dataframe", "DataFrame", "Series"):
        from tallgrass.data.sources.frames import DaskFrameSource

        return DaskFrameSource(data)
    if any(
        hasattr(type(data), each) for each in ("__arrow_c_stream__", "scanner", "to_reader", "collect_schema")
    ):
        from tallgrass.data.sources.frames import open_stream

        return open_stream(data)
    return None


def _open_dataset(dataset: Any, options: Options) -> Source | None:
    """An Arrow dataset, out of core, unless it is other than its files would give."""
    from tallgrass.data.arrow import is_list, is_number

    if (
        dataset.filesystem.type_name != "local"
        or dataset.format.default_extname != "parquet"
        or not dataset.files
    ):
        return None
    try:
        source = open_source(dataset.files, options)
    except InputError:
        return None
    schema = source.schema
    text = {name for at, name in enumerate(schema.names or ()) if schema.column(at).fault}
    fields = [field for field in dataset.schema if not field.name.startswith("__")]
    is_same = (
        [field.name for field in fields] == list(getattr(source, "stored_names", ()))
        and text == {field.name for field in fields if not (is_number(field.type) or is_list(field.type))}
        and dataset.count_rows() == source.rows
    )
    return source if is_same else None


def _as_array(data: Data) -> Any:
    if np.ma.isMaskedArray(data) and np.ma.is_masked(data) and data.dtype.kind in "biuf":
        return np.ma.filled(data.astype(float), np.nan)
    item = data[0] if isinstance(data, list | tuple) and data else data
    # NumPy would take anything that has items apart, one by one and without end.
    if not _is_like_array(item) or (item is not data and hasattr(item, "columns")):
        kind = type(data).__name__ + f" of {type(item).__name__} objects" * (item is not data)
        raise InputError(
            f"A {kind} can't be read as data. Pass a path, an array, a data frame or a sparse matrix."
        )
    try:
        return np.asarray(data)
    except ValueError:
        raise InputError(
            "The rows of the data differ in length. Give each the same number of values."
        ) from None
    except (TypeError, RuntimeError) as error:
        raise InputError(f"A {type(data).__name__} can't be read as an array: {error}") from None


def _is_like_array(data: Data) -> bool:
    protocols = ("__array__", "__array_interface__", "__float__")
    return isinstance(data, Sequence | memoryview) or any(hasattr(type(data), each) for each in protocols)


def _is_path(data: Data) -> bool:
    return isinstance(data, str | os.PathLike)
