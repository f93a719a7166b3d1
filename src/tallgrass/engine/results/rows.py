"""Per-row fields of results: read from the job folder if kept there, else computed from the input."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray

from tallgrass.data.block import RowMap
from tallgrass.data.dask_array import da
from tallgrass.data.description import reopen_table, unchanged
from tallgrass.data.prepared.steps import Step
from tallgrass.data.table import Table
from tallgrass.engine.results.arrays import ChunkedArray
from tallgrass.engine.results.fields import Result
from tallgrass.errors import StoreError
from tallgrass.identity.identify import digest_of_code
from tallgrass.store.folder import Folder
from tallgrass.store.manifest import Manifest
from tallgrass.store.records import Json
from tallgrass.store.saving import load_result
from tallgrass.store.stored_array import StoredArray
from tallgrass.store.values import ValueCodec

_SAMPLED_BLOCKS, _SAMPLED_ROWS = 8, 3000


@dataclass(frozen=True)
class RowOrigin:
    """Where a result's per-row fields come from. `table` is None for a loaded result.

    `values` rebuilds the user's own values in it.
    """

    kept: Mapping[str, ChunkedArray]
    description: Json
    table: Table | None
    values: ValueCodec = field(default_factory=ValueCodec)

    @property
    def steps(self) -> tuple[Step, ...]:
        """Those that prepared the input, with the user's functions, where the caller still has them."""
        steps = (*self.table.steps, *self.table.response_steps) if self.table else ()
        for step in steps:
            if step.verb == "map" and digest_of_code(step.argument) != step.digest:
                raise StoreError(f"what your function {step.name} refers to has changed since the fit")
        return steps

    def attach(self, result: Result) -> None:
        object.__setattr__(result, "_row_origin", self)

    def input(self) -> Table:
        if self.description is None:
            raise StoreError("the result has been taken apart from its input")
        _ = self.steps
        table = self.table.current() if self.table else reopen_table(self.description)
        if not unchanged(table, self.description):
            raise StoreError(f"{table.label} has changed since the job read it")
        return table


class RowField:
    def __init__(self, row_map: Callable[[Any], RowMap], dims: tuple[str, ...], always_kept: bool) -> None:
        self.row_map = row_map
        self.dims = dims
        self.always_kept = always_kept
        self.name = row_map.__name__
        self.__doc__ = row_map.__doc__

    @overload
    def __get__(self, result: None, owner: type) -> Self: ...
    @overload
    def __get__(self, result: Result, owner: type) -> da.Array: ...
    def __get__(self, result: Result | None, owner: type) -> Self | da.Array:
        if result is None:
            return self
        origin = origin_of(result)
        if self.name in origin.kept:
            return origin.kept[self.name].lazy()
        try:
            table = origin.input()
        except StoreError as error:
            cause = re.split(r", so |\. ", str(error))[0]
            raise StoreError(
                f"`{self.name}` was not kept, and can't be computed, because {cause}. "
                f'Run the job with keep=("{self.name}",) (--keep {self.name}) to store it.'
            ) from error
        return table.map_rows(*self.row_map(result))


def per_row(*dims: str, always_kept: bool = False) -> Callable[[Callable[[Any], RowMap]], RowField]:
    """Declare a per-row field by a method that gives its `RowMap` over the job's table.

    `dims` names the axes after the rows. The method may use stored fields only.
    """
    return lambda row_map: RowField(row_map, dims, always_kept)


def open_result(
    folder: Folder, manifest: Manifest, table: Table | None = None, values: ValueCodec | None = None
) -> Result:
    """Of a finished job. `table` is its input, and `values` knows the user's classes, if at hand."""
    result: Result = load_result(folder, manifest, ChunkedArray.stored)
    kept = {
        name: ChunkedArray.stored(StoredArray.of(folder, manifest, name))
        for name in row_fields(type(result)).keys() & manifest.arrays.keys()
    }
    RowOrigin(kept, manifest.request.input, table, values or ValueCodec()).attach(result)
    result._inherit(manifest.inherited_warnings, manifest.call)
    return result


def input_of(result: Result) -> Table:
    """Raises `StoreError` if it is gone or has changed."""
    return origin_of(result).input()


def origin_of(result: Result) -> RowOrigin:
    origin: RowOrigin = vars(result).get("_row_origin") or RowOrigin({}, None, None)
    return origin


def row_fields(kind: type[Result]) -> dict[str, RowField]:
    return {name: field for name in dir(kind) if isinstance(field := getattr(kind, name), RowField)}


def some_rows(result: Result, *names: str) -> NDArray[Any] | None:
    """The fields' first two columns, side by side, at rows from a few blocks. None if the input is gone."""
    try:
        fields = [getattr(result, name) for name in names]
    except StoreError:
        return None
    columns = [each[:, None] if each.ndim == 1 else each[:, :2] for each in fields]
    return sample_of(da.concatenate(columns, axis=1))


def sample_of(rows: da.Array) -> NDArray[Any]:
    blocks = rows.blocks[spread(rows.numblocks[0], _SAMPLED_BLOCKS).tolist()]
    return np.asarray(blocks[:: 1 + len(blocks) // _SAMPLED_ROWS].compute())


def spread(count: int, most: int) -> NDArray[np.intp]:
    """Up to so many positions, evenly from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.intp)
