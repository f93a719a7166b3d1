"""Columns, written a batch of rows at a time."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from tallgrass.errors import InputError

# Each is a NumPy array with any number of axes, or an Arrow array.
Batches = Iterator[Mapping[str, Any]]


def write_parquet(path: Path, rows: int, batches: Batches) -> None:
    _write(pq.ParquetWriter, path, map(_table, batches))


def write_csv(path: Path, rows: int, batches: Batches) -> None:
    tables = (
        pa.table(list(map(_inert, table.columns)), _inert(pa.array(table.column_names)).to_pylist())
        for table in map(_table, batches)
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


WRITERS = {".parquet": write_parquet, ".csv": write_csv, ".npy": write_npy}


def _write(kind: Any, path: Path, tables: Iterator[Any]) -> None:
    first = next(tables)
    with kind(str(path), first.schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def _table(batch: Mapping[str, Any]) -> Any:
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
    if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return column
    is_number = pc.match_substring_regex(column, r"^[+-][\d.]+$")
    return pc.if_else(is_number, column, pc.replace_substring_regex(column, r"^(\s*[=+@-])", r"'\1"))
