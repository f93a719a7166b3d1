"""All the columns of a table, through a function of each row."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import dask.local
import numpy as np
from dask.task_spec import GraphNode, Task
from scipy import sparse

from tallgrass.data.block import Block, scatter_rows
from tallgrass.data.lazy import compute_each
from tallgrass.data.names import Part, find_lists
from tallgrass.data.prepared.steps import AS_FITTED, DerivedSource, Inputs, Step
from tallgrass.data.source import Batch, Columns, Schema, canonical, is_single, take_columns
from tallgrass.data.values import ComputedReader, Mask
from tallgrass.errors import InputError
from tallgrass.identity.identify import digest_of_code
from tallgrass.store.records import Json

if TYPE_CHECKING:
    from tallgrass.data.table import Table

_TRIED_ROWS = 8
_MOST_NAMES = 100


def normalize_rows(table: Table, total: float, norm: str) -> Table:
    if not (isinstance(total, Real) and 0 < total < np.inf):
        raise InputError(f"total must be a number above 0, not {total!r:.60}.")
    if norm not in ("l1", "l2"):
        raise InputError(f'norm must be "l1" or "l2", not {norm!r:.60}.')
    return add_step(table, Step("normalize", "" if norm == "l1" else norm, float(total)))


def map_function(table: Table, function: Callable[[Any], Any], as_fitted: bool) -> Table:
    if not callable(function):
        raise InputError(f"map takes a function of a block of rows, not {function!r:.60}.")
    made_up, schema = _make_up_rows(table), None
    try:
        schema = _try_function(function, made_up)
    except _DependsOnOtherRows:
        raise
    except Exception:  # It may take only such values as the data has.
        pass
    if schema is None or not table.pending:
        schema = _try_function(function, _read_first_rows(table.parsed(), made_up))
    name = getattr(function, "__name__", type(function).__name__)
    step = Step("map", name, function, digest=AS_FITTED if as_fitted else digest_of_code(function))
    return add_step(table, step, schema)


def add_step(table: Table, step: Step, schema: Schema | None = None) -> Table:
    """`schema` is that of what a user's function gives."""
    takes = Inputs(table.given_names if table.is_whole else table.columns, table.width, table.grid)
    inputs = type(table)(table.parts, table.drop, table.guards)
    source = MappedSource(step := step._replace(takes=takes), inputs, schema)
    vector = source.schema.vector or (table.vector and source.schema.width == 1)
    return replace(table, parts=(Part(source),), guards=(), vector=vector, steps=(*table.steps, step))


class MappedSource(DerivedSource):
    """The step is "normalize", "log1p" or "map"."""

    def __init__(self, step: Step, inputs: Table, schema: Schema | None = None) -> None:
        self.step, self.inputs, self.label = step, inputs, inputs.label
        epsilons = inputs.find_epsilons()
        self.schema = replace(
            schema or Schema(inputs.width, inputs.dtype, inputs.sparse),
            epsilons=epsilons if step.verb == "log1p" else epsilons.max(initial=0),
        )
        if self.schema.width == inputs.width:
            self.schema = name_like(self.schema, inputs)

    def over(self, inputs: Table) -> DerivedSource:
        other = copy.copy(self)
        other.inputs, _ = inputs, inputs.dtype  # Parsing may have shown a column to be text.
        return other

    def describe(self) -> Json:
        verb, name, argument = self.step[:3]
        norm = {"norm": name} if verb == "normalize" and name else {}
        return {"verb": verb, "argument": self.schema.width if verb == "map" else argument, **norm}

    def read(self, start: int, stop: int, columns: Columns) -> GraphNode:
        # Only the columns in use need their logarithms.
        is_narrowed = self.step.verb == "log1p" and not self.inputs.drop
        block = (self.inputs.only(columns) if is_narrowed else self.inputs).tasks.inner_block(start, stop)
        schema = self.schema
        shown = (columns or range(schema.width))[:_MOST_NAMES]
        work = _Work(
            Step(*self.step[:3]),
            Schema(schema.width, schema.dtype, schema.sparse),
            None if is_narrowed else columns,
            schema.names and tuple(schema.names[at] for at in shown),
        )
        return Task(None, _MappedReader, work, block)


def name_like(schema: Schema, inputs: Table) -> Schema:
    """With the names, the grid and the whole columns of lists that as many inputs have."""
    lists = find_lists(inputs.parts)
    places = {name: at for at, name in enumerate(inputs.columns)} if lists else {}
    runs = {
        name: range(places[each[0]], places[each[0]] + len(each))
        for name, each in lists.items()
        if each[0] in places
    }
    return replace(
        schema,
        names=inputs.parts[0].source.schema.names if inputs.is_whole else tuple(inputs.columns),
        grid=inputs.grid if inputs.is_whole else None,
        lists={
            name: run for name, run in runs.items() if inputs.columns[run.start : run.stop] == lists[name]
        },
    )


class _DependsOnOtherRows(InputError):
    pass


@np.errstate(all="ignore")
def _try_function(function: Callable[[Batch], Any], rows: Batch) -> Schema:
    whole, half = _call(function, rows), rows.shape[0] // 2
    schema = _schema_of(whole, rows.shape[0])
    if half > 1:
        part = _call(function, rows[half:])
        _schema_of(part, rows.shape[0] - half)
        one, other = (
            np.asarray(each.data if schema.sparse else each, float) for each in (whole[half:], part)
        )
        slack = 1e-4 * np.abs(one[np.isfinite(one)]).max(initial=0)
        if one.shape != other.shape or not np.allclose(one, other, 1e-4, slack, equal_nan=True):
            raise _DependsOnOtherRows(
                "What the function of map gives for a row depends on the other rows of its block, or on "
                "chance, so the answer would depend on how the data is cut. Take means and the like from "
                "describe."
            )
    return schema


def _make_up_rows(table: Table) -> Batch:
    """They differ from each other, as the first rows of the data may not."""
    width = min(table.width, 64) if table.sparse else table.width
    values = np.random.default_rng(0).uniform(0.1, 0.9, (_TRIED_ROWS, width)).astype(table.dtype)
    if not table.sparse:
        return values
    rows = sparse.csr_array(values)
    return sparse.csr_array((rows.data, rows.indices, rows.indptr), (_TRIED_ROWS, table.width))


def _read_first_rows(table: Table, otherwise: Batch) -> Batch:
    def read(block: Block) -> Batch:
        for batch, bad in block.gapped(_TRIED_ROWS, judged=table.drop):
            if (rows := batch.copy() if bad is None else batch[~bad]).shape[0]:
                return rows
        return otherwise

    index = next((at for at in range(table.blocks) if not table.skips(at)), 0)
    return compute_each(table, read, [table.block(index)], dask.local.get_sync)[0]


def _schema_of(rows: Any, count: int) -> Schema:
    """Of what the user's function gave for so many rows."""
    if rows.ndim not in (1, 2) or rows.shape[0] != count or 0 in rows.shape or rows.dtype.kind not in "biuf":
        raise InputError(
            f"The function of map gave {rows.dtype} values of shape {rows.shape} for {count:,} rows. It must "
            "give a row of numbers for each. To leave rows out, use where."
        )
    dtype = np.dtype(np.float32 if is_single(rows.dtype) else np.float64)
    return Schema(1 if rows.ndim == 1 else rows.shape[1], dtype, sparse.issparse(rows), rows.ndim == 1)


def _call(function: Callable[[Batch], Any], batch: Batch) -> Any:
    """On a copy, which is the user's to change."""
    rows = function(batch.copy())
    return sparse.csr_array(rows) if sparse.issparse(rows) else np.asarray(rows)


class _Work(NamedTuple):
    """`names` has those of the first columns that it gives."""

    step: Step
    schema: Schema
    columns: Columns
    names: tuple[str, ...] | None

    @np.errstate(all="ignore")
    def __call__(self, batch: Batch) -> Batch:
        (verb, name, argument, *_), schema = self.step, self.schema
        if verb == "normalize":
            return _scale(take_columns(batch, self.columns), _find_factors(batch, argument, name == "l2"))
        if verb == "log1p":
            return _log1p(take_columns(batch, self.columns))
        rows = _call(argument, batch)
        if (width := _schema_of(rows, batch.shape[0]).width) != schema.width:
            raise InputError(
                f"The function of map gave {schema.width:,} columns at first, and then {width:,}."
            )
        rows = rows.reshape((-1, width)).astype(schema.dtype, copy=False)
        if sparse.issparse(rows) != schema.sparse:
            rows = sparse.csr_array(rows) if schema.sparse else rows.toarray()
        return take_columns(rows.tocsr() if schema.sparse else rows, self.columns)


class _MappedReader(ComputedReader):
    def __init__(self, work: _Work, block: Block) -> None:
        self._work, self._block = work, block

    def compute(self, rows: int, chosen: Mask) -> Iterator[Batch]:
        """A row that is dropped never reaches the function, and stays missing."""
        for batch, bad in self._block.within(chosen).gapped(rows, judged=self._block.drops):
            if bad is None:
                yield self._work(batch)
            else:
                schema, found = self._work.schema, None if bad.all() else self._work(batch[~bad])
                yield with_gaps(
                    found, bad, replace(schema, width=len(self._work.columns or range(schema.width)))
                )

    def locate(self, row: int, column: int) -> str:
        """A missing input is refused by its own name."""
        block, work = self._block, self._work
        deque(block.within(np.arange(block.stop - block.start) == row).batches(), maxlen=0)
        name = f'"{work.names[column]}"' if work.names and column < len(work.names) else column
        return f"{block.locate_row(block.start + row)}, column {name}, after {work.step.verb}"


def with_gaps(rows: Batch, bad: Any, schema: Schema) -> Batch:
    """The rows, if there are any, with a missing one wherever `bad` is true."""
    if not schema.sparse:
        return scatter_rows(np.empty((0, schema.width), schema.dtype) if rows is None else rows, ~bad, np.nan)
    gap = sparse.csr_array(([np.nan], ([0], [0])), (1, schema.width), schema.dtype)
    both = gap if rows is None else sparse.vstack([gap, rows], format="csr")
    return both[np.where(bad, 0, np.cumsum(~bad))]


def _find_factors(batch: Batch, total: float, by_length: bool) -> Any:
    """A row of zeros stays so. Any other that sums to 0 can't be scaled."""
    # hypot, since squares may overflow or vanish.
    add = np.hypot if by_length else np.add
    if sparse.issparse(batch):
        batch = canonical(batch) if by_length else batch
        sums, filled = np.zeros(batch.shape[0]), np.flatnonzero(np.diff(batch.indptr))
        sums[filled] = add.reduceat(batch.data, batch.indptr[filled], dtype=np.float64)
    else:
        sums = add.reduce(batch, axis=1, dtype=np.float64)
    sums = abs(sums) if by_length else sums
    factors, zero = np.where(np.isfinite(sums), total / sums, np.nan), np.flatnonzero(sums == 0)
    factors[zero] = np.where(abs(batch[zero]).sum(axis=1) > 0, np.nan, 0)
    return factors


def _scale(batch: Batch, factors: Any) -> Batch:
    if not sparse.issparse(batch):
        return (batch * factors[:, None]).astype(batch.dtype, copy=False)
    scaled = _with_data(batch, batch.data * np.repeat(factors.astype(batch.dtype), np.diff(batch.indptr)))
    if len(gaps := np.flatnonzero(np.isnan(factors))):  # Such a row may have no entry among these columns.
        scaled += sparse.csr_array((factors[gaps], (gaps, 0 * gaps)), batch.shape, batch.dtype)
    return scaled


def _log1p(batch: Batch) -> Batch:
    if not sparse.issparse(batch):
        return np.log1p(batch)
    batch = canonical(batch)
    return _with_data(batch, np.log1p(batch.data))


def _with_data(matrix: Any, data: Any) -> Any:
    return sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)
