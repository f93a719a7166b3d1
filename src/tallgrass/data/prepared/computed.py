"""One column, computed by an expression."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from dask.task_spec import GraphNode, Task

from tallgrass.data.block import Block, ComputedRows, Mask
from tallgrass.data.coded import CodedRows, codes_of
from tallgrass.data.expressions.binding import Binder, Reading
from tallgrass.data.expressions.dates import days_of_stored
from tallgrass.data.expressions.parsing import parse_expression
from tallgrass.data.expressions.ranges import may_hold
from tallgrass.data.expressions.tree import EQUALITIES, ORDERS, Node, both
from tallgrass.data.naming import Part
from tallgrass.data.prepared.dated import DatedRows
from tallgrass.data.selection import Derived, Selection, joined
from tallgrass.data.source import EXACT_BELOW, Batch, Columns, Extremes, Source
from tallgrass.errors import InputError
from tallgrass.store.records import Json


class ExpressionSource(Derived):
    """The `inputs` are the columns that the expression names, in its order. A filter has no `name`."""

    width, stored_dtype = 1, np.dtype(np.float64)

    def __init__(self, expression: str, name: str | None, inputs: Selection) -> None:
        self._expression, self._name, self.inputs = expression, name, inputs
        self.label, self.names = inputs.label, (name or "",)
        node = parse_expression(expression)
        places = [(source, at) for source, columns in inputs.parts for at in columns or ()]
        self._places = dict(zip(names_in(expression), places, strict=True))
        self._node = Binder(expression, self._places.__getitem__).number(node)
        if name is None and not node.is_test:
            if node.kind != "column":
                raise InputError(f"where needs a condition, such as x > 0, not {expression!r:.80}.")
            self._node = Node("call", both, (self._node, self._node))
        self._readings = sorted(dict.fromkeys(self._node.columns()), key=lambda each: each.kind != "number")

    def over(self, inputs: Selection) -> Derived:
        return ExpressionSource(self._expression, self._name, inputs)

    def described(self) -> Json:
        return {"expression": self._expression, "name": self._name}

    def piece(self, start: int, stop: int, columns: Columns) -> GraphNode:
        types = [self._type(each) for each in self._readings]
        block = self._values.inner_task(start, stop)
        return Task(None, _Evaluated, self._program(types), len(columns or [0]), block)

    def live_runs(self) -> tuple[Sequence[int], Any] | None:
        known = {
            each: source.extremes(at) for each in self._readings for source, at in [self._places[each.name]]
        }
        edges = next((each.edges for each in known.values() if each), None)
        if edges is None:
            return None
        unknown = np.full((2, len(edges) - 1), np.nan)
        ranges = {
            reading: self._range(reading, each) if each and each.edges == edges else unknown
            for reading, each in known.items()
        }
        return edges, np.broadcast_to(may_hold(self._node, ranges.__getitem__), len(edges) - 1)

    def _program(self, types: list[Any]) -> "_Program":
        return _Program(
            self._node,
            dict(zip(self._readings, enumerate(types), strict=True)),
            f'"{self._name}" ({self._expression})' if self._name else self._expression,
            self._counted_on(),
        )

    def _counted_on(self) -> list[Reading]:
        """The columns of whole numbers whose every digit matters."""

        def is_delicate(node: Node) -> bool:
            is_long = any(each.kind == "number" and isinstance(each.value, int) for each in node.arguments)
            return node.calls(np.mod, *EQUALITIES) or (node.calls(*ORDERS) and is_long)

        used = {each for node in filter(is_delicate, self._node.walk()) for each in node.columns()}
        return [
            each
            for each in used
            if each.kind == "number" and self._places[each.name][0].exact(self._places[each.name][1])
        ]

    @cached_property
    def _values(self) -> Selection:
        """A column of floats for each reading."""
        parts = [
            Part(source, (at,)) if each.kind == "number" else Part(_TextAs(each, source, at))
            for each in self._readings
            for source, at in [self._places[each.name]]
        ]
        return Selection(joined(parts))

    def _type(self, reading: Reading) -> Any:
        source, at = self._places[reading.name]
        return np.float32 if reading.kind == "number" and source.dtype((at,)) == np.float32 else np.float64

    def _range(self, reading: Reading, known: Extremes) -> Any:
        source, at = self._places[reading.name]
        if reading.kind == "number":
            ends = [each.to_numpy(zero_copy_only=False).astype(float) for each in known[1:]]
            return np.array(ends, self._type(reading))
        if source.is_date(at) and reading.kind == "date":
            return np.array([days_of_stored(each, reading.utc) for each in known[1:]])
        from tallgrass.data.sources.columns import as_text

        lows, highs = (as_text(each).to_pylist() for each in known[1:])
        is_text = isinstance(next(filter(None, known.low.to_pylist()), None), str)
        values = [
            self._standing_for(reading, low, high, is_text) for low, high in zip(lows, highs, strict=True)
        ]
        return np.array([values, values])

    def _standing_for(self, reading: Reading, low: str, high: str, is_text: bool) -> float:
        """One value that the condition takes as it takes all the text in a range, if there is one."""
        if not low or low in self._places[reading.name][0].absent:
            return np.nan
        if reading.kind == "date":
            return DatedRows.day_or_nan(low, reading) if low == high else np.nan
        nodes = list(self._node.walk())
        literals = [
            each.value
            for node in nodes
            for each in (node.value if node.kind == "in" else [node])
            if each.kind == "text"
        ]
        pairs_columns = any(node.calls(*EQUALITIES) and len(node.columns()) > 1 for node in nodes)
        is_apart = is_text and not pairs_columns and not any(low <= each <= high for each in literals)
        return float(codes_of([low])[0]) if low == high or is_apart else np.nan


def names_in(expression: str) -> list[str]:
    if not isinstance(expression, str):
        raise InputError(
            f'An expression is text, such as "a / b", not {expression!r:.60}. For a function, use map.'
        )
    if not (names := list(dict.fromkeys(parse_expression(expression).columns()))):
        raise InputError(f"{expression!r:.80} uses no column. Write it as in a / b, or a > 0.")
    return names


class _TextAs(Source):
    """A column that is not numbers, as codes or as days."""

    width, stored_dtype = 1, np.dtype(np.float64)

    def __init__(self, reading: Reading, source: Source, column: int) -> None:
        self._reading, self._source, self._column = reading, source, column

    def piece(self, start: int, stop: int, columns: Columns) -> GraphNode:
        source = self._source
        stored = source.piece(start, stop, (self._column,))
        if self._reading.kind == "text":
            return Task(None, CodedRows, (True,), source.typed, source.absent, None, stored)
        return Task(None, DatedRows, self._reading, source.is_date(self._column), source.absent, stored)


class _Program:
    """`columns` has the place and the type of each reading."""

    def __init__(
        self, node: Node, columns: Mapping[Reading, tuple[int, Any]], title: str, exact: list[Reading]
    ) -> None:
        self._node, self._columns, self.title, self._exact = node, columns, title, exact

    @np.errstate(all="ignore")
    def __call__(self, batch: Batch) -> Any:
        def column(reading: Reading) -> Any:
            place, kind = self._columns[reading]
            return rows[:, place].astype(kind, copy=False)

        rows = batch if isinstance(batch, np.ndarray) else batch.toarray()
        for reading in (each for each in self._exact if (np.abs(column(each)) >= EXACT_BELOW).any()):
            raise InputError(
                f'"{reading.name}" has whole numbers of 2^53 or more, whose last digits {self.title} would '
                "lose. "
                "They can only be compared with given numbers, by == or in. Pass where an array of True "
                "and False."
            )
        return np.array(self._node.evaluate(column, {}), np.float64)[:, None]


class _Evaluated(ComputedRows):
    def __init__(self, program: _Program, copies: int, block: Block) -> None:
        self._program, self._copies, self._block = program, copies, block

    def batches_of(self, rows: int, chosen: Mask) -> Iterator[Batch]:
        for batch, _ in self._block.within(chosen).gapped(rows, judged=False):
            yield self._program(batch).repeat(self._copies, axis=1)

    def where(self, row: int, column: int) -> str:
        return f"{self._block.row_name(row)}, column {self._program.title}"
