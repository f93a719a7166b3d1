"""Columns, written a batch of rows at a time."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from tallgrass.data.arrow import is_list, is_number, to_text
from tallgrass.errors import InputError

# Each is a NumPy array with any number of axes, or an Arrow array.
Batches = Iterator[Mapping[str, Any]]
_CHUNK_VALUES = 1 << 20


def write_parquet(path: Path, rows: int, batches: Batches) -> None:
    _write(pq.ParquetWriter, path, map(flat_table, batches))


def write_csv(path: Path, rows: int, batches: Batches) -> None:
    tables = (
        pa.table(list(map(_inert, table.columns)), _inert(pa.array(table.column_names)).to_pylist())
        for table in map(flat_table, batches)
    )
    _write(pyarrow.csv.CSVWriter, path, tables)


def write_npy(path: Path, rows: int, batches: Batches) -> None:
    with path.open("wb") as file:
        for batch in batches:
            ((name, values),) = batch.items()
            if values.dtype.hasobject:
                raise InputError(f'"{name}" is text. Export it to Parquet or CSV.')
            if not file.tell():
                header = {
                    "descr": values.dtype.str,
                    "fortran_order": False,
                    "shape": (rows, *values.shape[1:]),
                }
                np.lib.format.write_array_header_1_0(file, header)
            values.tofile(file)


def write_zarr(path: Path, rows: int, batches: Batches) -> None:
    """A group with an array for each column, which xarray opens too. The Arrow arrays label the others."""
    import zarr

    group, start = zarr.open_group(path, mode="w-"), 0
    for batch in batches:
        for name, values in batch.items():
            values = values if isinstance(values, np.ndarray) else _as_numpy(name, values)
            if re.search(r"[/\\\0]|^\.*$|^(zarr\.json$|\.z|__)", name):
                raise InputError(
                    f'"{name}" can\'t name an array in Zarr. Rename it, or write Parquet or CSV.'
                )
            if name not in group:
                chunk = max(1, min(rows, _CHUNK_VALUES // max(1, math.prod(values.shape[1:]))))
                labels = [key for key, each in batch.items() if not isinstance(each, np.ndarray)]
                group.create_array(
                    name,
                    shape=(rows, *values.shape[1:]),
                    chunks=(chunk, *values.shape[1:]),
                    dtype=str if values.dtype.kind in "OUT" else values.dtype,
                    dimension_names=["row", *(f"{name}_{axis}" for axis in range(1, values.ndim))],
                    attributes={"coordinates": " ".join(labels)} if labels and name not in labels else None,
                )
            array: Any = group[name]
            array[start : start + len(values)] = values
        start += len(values)


WRITERS = {".parquet": write_parquet, ".csv": write_csv, ".npy": write_npy, ".zarr": write_zarr}


def _as_numpy(name: str, values: Any) -> Any:
    if is_list(values.type) and not values.null_count:
        return np.asarray(pc.list_flatten(values)).reshape(len(values), -1)
    if (
        values.null_count
        and not pa.types.is_floating(values.type)
        and (is_number(values.type) or is_list(values.type))
    ):
        raise InputError(
            f'"{name}" has missing values, which Zarr can\'t hold in its type. Write Parquet or CSV.'
        )
    return np.asarray(values if is_number(values.type) else to_text(values))


def _write(kind: Any, path: Path, tables: Iterator[Any]) -> None:
    first = next(tables)
    with kind(str(path), first.schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table.cast(first.schema))  # The parts of an input may differ in type.


def flat_table(batch: Mapping[str, Any]) -> Any:
    columns = {}
    for name, values in batch.items():
        if getattr(values, "ndim", 1) == 1:
            is_objects = isinstance(values, np.ndarray) and values.dtype.hasobject
            columns[name] = (
                pa.array([None if each is None else str(each) for each in values], pa.string())
                if is_objects
                else values
            )
        else:
            columns |= {
                "_".join([name, *map(str, at)]): values[:, *at] for at in np.ndindex(values.shape[1:])
            }
    return pa.table(columns)


def _inert(column: Any) -> Any:
    """An apostrophe keeps a spreadsheet from taking text for a formula."""
    if is_number(column.type) or pa.types.is_temporal(column.type):
        return column
    column = pc.if_else(column.is_valid(), to_text(column), None)
    is_signed = pc.match_substring_regex(column, r"^[+-][\d.]+$")
    return pc.if_else(is_signed, column, pc.replace_substring_regex(column, r"^(\s*[=+@-])", r"'\1"))
