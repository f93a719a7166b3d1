"""Columns of numbers with a number, or their means, in place of missing values."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from dask.task_spec import GraphNode, Task

from tallgrass.data.block import Block
from tallgrass.data.names import Part, join_parts
from tallgrass.data.prepared.mapped import name_like, with_gaps
from tallgrass.data.prepared.steps import DerivedSource, Fold, Inputs, Step
from tallgrass.data.source import Batch, Columns, Schema, canonical, take_columns
from tallgrass.data.values import ComputedReader, Mask
from tallgrass.errors import InputError
from tallgrass.store.records import Json

if TYPE_CHECKING:
    from tallgrass.data.table import Table


def fill_gaps(table: Table, value: object, columns: list[int] | None = None, means: Any = None) -> Table:
    """In these columns, or else in all that may hold numbers. A fit gives the `means` that it has learnt."""
    is_mean = isinstance(value, str) and value == "mean"
    if not (is_mean or (isinstance(value, Real) and np.isfinite(float(value)))):
        raise InputError(f'fill takes a finite number or "mean", not {value!r:.60}.')
    if columns is None and any(part.source.schema.columns for part in table.parts):
        columns = [at for at, each in enumerate(table.describe()) if each.kind in ("number", "empty")]
        if not columns:
            raise InputError(f"{table.label} has no column of numbers to fill.")
    columns = (
        None if columns == list(range(len(columns or ()))) and len(columns or ()) == table.width else columns
    )
    numbers = table.only(columns)
    takes = Inputs(numbers.given_names if numbers.is_whole else numbers.columns, numbers.width, numbers.grid)
    step = Step("fill", "", value if is_mean else float(value), takes, means=means)  # type: ignore[arg-type]
    guards = (*table.parts, *table.guards) if table.drop else ()
    filters = table.filters if is_mean and means is None else ()
    source = FilledSource(step, type(table)(numbers.parts, table.drop, guards, filters=filters))
    parts: tuple[Part, ...] = (Part(source),)
    if columns is not None:
        single = [each for part in table.parts for each in part.split()]
        for place, at in enumerate(columns):
            single[at] = Part(source, (place,))
        parts = join_parts(single)
    return replace(table, parts=parts, guards=guards, steps=(*table.steps, step))


class FilledSource(DerivedSource):
    """The filters of its inputs choose the rows that the means are of."""

    def __init__(self, step: Step, inputs: Table) -> None:
        self.step, self.inputs, self.label = step, inputs, inputs.label
        self.pending = step.argument == "mean" and step.means is None
        schema = Schema(inputs.width, inputs.dtype, inputs.sparse, epsilons=inputs.find_epsilons())
        self.schema = name_like(schema, inputs)
        self._every_row = replace(inputs, filters=())

    def over(self, inputs: Table) -> DerivedSource:
        return FilledSource(self.step, inputs)

    def describe(self) -> Json:
        means = {} if self.step.means is None else {"means": list(map(repr, self.step.means.tolist()))}
        return {"verb": "fill", "argument": self.step.argument, **means}

    def learn(self, fold: Fold) -> DerivedSource:
        sums, counts = fold("means", self.inputs, _sum_known, operator.add)
        with np.errstate(invalid="ignore"):
            return FilledSource(self.step._replace(means=sums / counts), self.inputs)

    def outline(self) -> DerivedSource:
        return FilledSource(self.step._replace(argument=0.0), self.inputs)

    def read(self, start: int, stop: int, columns: Columns) -> GraphNode:
        values = self.step.argument if self.step.means is None else self.step.means
        values = values[list(columns)] if np.ndim(values) and columns else values
        return Task(None, _FilledReader, values, columns, self._every_row.tasks.inner_block(start, stop))


def _sum_known(block: Block) -> Any:
    """For each column, the sum of its finite values, and their count."""
    totals = np.zeros((2, block.width))
    batches = ((each, None) for each in block.batches()) if block.drops_gaps else block.gapped(judged=False)
    for batch, _ in batches:
        if isinstance(batch, np.ndarray):
            is_known = np.isfinite(batch)
            totals += np.where(is_known, batch, 0).sum(axis=0, dtype=float), is_known.sum(axis=0)
        else:
            batch = canonical(batch)
            is_known = np.isfinite(batch.data)
            totals[0] += np.bincount(batch.indices[is_known], batch.data[is_known], block.width)
            totals[1] += batch.shape[0] - np.bincount(batch.indices[~is_known], minlength=block.width)
    return totals


class _FilledReader(ComputedReader):
    def __init__(self, values: Any, columns: Columns, block: Block) -> None:
        self._values, self._columns, self._block = values, columns, block

    def compute(self, rows: int, chosen: Mask) -> Iterator[Batch]:
        """A row that is dropped stays missing."""
        block = self._block
        for whole, bad in block.within(chosen).gapped(rows, judged=block.drops):
            batch = take_columns(whole, self._columns)
            if bad is None:
                yield batch if block.drops else self._fill(batch)
            else:
                yield with_gaps(batch[~bad], bad, Schema(batch.shape[1], block.dtype, block.is_sparse))

    def locate(self, row: int, column: int) -> str:
        return self._block.locate(self._block.start + row, self._columns[column] if self._columns else column)

    def _fill(self, batch: Batch) -> Batch:
        values = np.asarray(self._values, batch.dtype)
        if isinstance(batch, np.ndarray):
            return np.where(np.isnan(batch), values, batch)
        batch = canonical(batch).copy()
        gaps = np.isnan(batch.data)
        batch.data[gaps] = values[batch.indices[gaps]] if values.ndim else values
        return batch
