"""One column that an expression computes, for `assign`, or as a filter for `where`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import dask.local
import numpy as np
from dask.task_spec import GraphNode, Task

from tallgrass.arguments import is_a
from tallgrass.data.block import Block
from tallgrass.data.dates import DateFormat, parse_date, survey_dates
from tallgrass.data.expressions.binding import Binder, Reading
from tallgrass.data.expressions.parsing import parse_expression
from tallgrass.data.expressions.tree import EQUALITIES, ORDERS, Node, both
from tallgrass.data.lazy import compute_each
from tallgrass.data.names import Names, Part, Place, join_parts
from tallgrass.data.opening import open_source
from tallgrass.data.options import Options
from tallgrass.data.prepared.steps import DerivedSource, Step
from tallgrass.data.source import EXACT_BELOW, Batch, Column, Columns, Runs, Schema, Source, quoted
from tallgrass.data.values import ComputedReader, Mask
from tallgrass.errors import InputError
from tallgrass.store.records import Json

if TYPE_CHECKING:
    from tallgrass.data.table import Table

# The first rows of a column mostly show how its dates are written.
_SURVEYED_ROWS = 1024


def compute_column(table: Table, text: str, name: str | None) -> Part:
    """A filter has no `name`."""
    assigned = {step.name for step in table.steps if step.verb == "assign"}
    places = [_find_column(table, each, each in assigned) for each in names_in(text)]
    inputs = type(table)(tuple(Part(source, (at,)) for source, at in places))
    return Part(ExpressionSource(text, name, inputs))


def assign_column(table: Table, name: str, text: str) -> Table:
    """In place of any column of that name, or else after the others."""
    new, parts = compute_column(table, text, name), table.parts
    if name in table.columns:
        single = zip(table.columns, (each for part in parts for each in part.split()), strict=True)
        parts = join_parts([new if column == name else each for column, each in single])
    else:
        parts = (*parts, new)
    replaces = name in table.named or any(name in (each.schema.names or ()) for each in table.owners)
    step = Step("assign", name, text, replaces=replaces)
    return replace(table, parts=parts, vector=False, steps=(*table.steps, step))


def open_mask(mask: Any) -> Source:
    is_labelled = is_a(mask, "pandas", "Series") or is_a(mask, "dask.dataframe", "Series")
    values = mask if is_labelled or is_a(mask, "dask.array", "Array") else np.asarray(mask)
    if values.ndim != 1 or values.dtype.kind != "b":
        raise InputError(
            f'where takes a condition, such as "x > 0", or True or False for each row, not {mask!r:.60}.'
        )
    source = open_source(values, Options())
    source.label = "the mask of where"
    return source


def names_in(text: str) -> list[str]:
    if not isinstance(text, str):
        raise InputError(
            f'An expression is text, such as "a / b", not {text!r:.60}. For a function, use map.'
        )
    if not (names := list(dict.fromkeys(parse_expression(text).columns()))):
        raise InputError(f"{text!r:.80} uses no column. Write it as in a / b, or a > 0.")
    return names


class ExpressionSource(DerivedSource):
    """The `inputs` are the columns that the expression names, in its order. A filter has no `name`."""

    def __init__(self, text: str, name: str | None, inputs: Table) -> None:
        self._text, self._name, self.inputs, self.label = text, name, inputs, inputs.label
        self.step = Step("where" if name is None else "assign", name or "", text)
        self.schema = Schema(1, names=(name or "",), epsilons=inputs.find_epsilons().max(initial=0))
        node = parse_expression(text)
        places = [(part.source, at) for part in inputs.parts for at in part.positions]
        self._places = dict(zip(names_in(text), places, strict=True))
        binder = Binder(text, self._places, [])
        self._node, self._compared_times = binder.bind_number(node), binder.compared_times
        if name is None and not node.is_test:
            if node.kind != "column":
                raise InputError(f"where needs a condition, such as x > 0, not {text!r:.80}.")
            self._node = Node("call", both, (self._node, self._node))
        self._readings = sorted(dict.fromkeys(self._node.columns()), key=lambda each: each.kind != "number")

    def over(self, inputs: Table) -> DerivedSource:
        return ExpressionSource(self._text, self._name, inputs)

    def describe(self) -> Json:
        return {"expression": self._text, "name": self._name}

    def read(self, start: int, stop: int, columns: Columns) -> GraphNode:
        block = self._values.tasks.inner_block(start, stop)
        return Task(None, _ExpressionReader, self._program, len(columns or [0]), block)

    def find_live_runs(self) -> Runs | None:
        for source in dict.fromkeys(source for source, _ in self._places.values()):
            if source.schema.columns is not None and not isinstance(source, DerivedSource):
                from tallgrass.data.expressions.skipping import translate_filter

                names = source.schema.names or ()
                fields = {name: names[at] for name, (own, at) in self._places.items() if own is source}
                if runs := source.find_runs(partial(translate_filter, self._node, fields)):
                    return runs
        return None

    @cached_property
    def _program(self) -> _Program:
        def is_delicate(node: Node) -> bool:
            is_long = any(each.kind == "number" and isinstance(each.value, int) for each in node.arguments)
            return node.calls(np.mod, *EQUALITIES) or (node.calls(*ORDERS) and is_long)

        numbers = {each: self._column(each.name) for each in self._readings if each.kind == "number"}
        types = [
            np.float32 if numbers.get(each, Column()).is_single else np.float64 for each in self._readings
        ]
        delicate = {each for node in filter(is_delicate, self._node.walk()) for each in node.columns()}
        return _Program(
            self._node,
            dict(zip(self._readings, enumerate(types), strict=True)),
            f'"{self._name}" ({self._text})' if self._name else self._text,
            [
                each
                for each, column in numbers.items()
                if (column.is_whole or column.spelling) and each in delicate
            ],
        )

    @cached_property
    def _values(self) -> Table:
        """A column of floats for each reading."""
        parts, has_zones = [], {}
        for reading in self._readings:
            source, at = self._places[reading.name]
            use: Any = "text" if reading.kind == "text" else None
            if reading.kind == "date":
                use, has_zones[reading.name] = self._find_format(reading)
            parts.append(Part(source, (at,), use))
        for names, names_zone in self._compared_times:
            if len({*map(has_zones.get, names), names_zone or None} - {None}) > 1:
                raise InputError(
                    f"{self._text!r:.80} sets a time in a zone against one without, in {quoted(names)}. Give "
                    "both a zone or neither, or compare their days, with date(x)."
                )
        return replace(self.inputs, parts=join_parts(parts), text=True)

    def _column(self, name: str) -> Column:
        source, at = self._places[name]
        return source.schema.column(at)

    def _find_format(self, reading: Reading) -> tuple[DateFormat, bool | None]:
        """The one for the whole column, and whether it has zones. It reads until a date settles that."""
        form, (source, at) = DateFormat(reading.pattern, None, reading.utc), self._places[reading.name]
        if self._column(reading.name).kind == "date":
            return form, self._column(reading.name).zone is not None
        table = replace(self.inputs, parts=(Part(source, (at,)),), text=True)
        bounds, has_zone, matters = sorted({min(_SURVEYED_ROWS, table.rows), *table.bounds}), None, False
        for span in itertools.pairwise(bounds):
            (texts,) = compute_each(table, _list_texts, [table.tasks.block(*span)], dask.local.get_sync)
            day_first, matters_here = (None, False) if form.pattern else survey_dates(texts)
            form, matters = form._replace(day_first=day_first), matters or matters_here
            has_zone = _has_zone(texts, form) if has_zone is None else has_zone
            if day_first is not None or (texts and not matters):
                break
        return form, has_zone


def _list_texts(block: Block) -> list[str]:
    from tallgrass.data.arrow import to_text

    return [each for each in to_text(block.columns()[0]).unique().to_pylist() if each.strip()]


def _has_zone(texts: list[str], form: DateFormat) -> bool | None:
    try:
        return parse_date(texts[0], form).tzinfo is not None
    except (ValueError, IndexError):
        return None


def _find_column(table: Table, name: str, is_assigned: bool) -> Place:
    """An annotation, a column of the table, or else one that it has left behind."""
    if not is_assigned and any(name in source.labels.annotations for source in table.owners):
        return table.named.label_place(name)
    scopes = [table.named]
    if not is_assigned and name not in table.named:
        sources = dict.fromkeys(part.source for part in type(table)(table.parts).every_part())
        scopes += [
            Names([Part(source)], source.label, ())
            for source in sources
            if source.schema.names or source.schema.width < 1 << 20
        ]
    names = next((each for each in scopes if each.spelled(name) in each), table.named)
    if names.elements(name):
        raise InputError(
            f'{table.label}, column "{name}": it holds lists. Name one element, as in {name}[0].'
        )
    return names.places(name)[0]


class _Program:
    """`columns` has the place and the type of each reading. Of the `exact` ones, every digit matters."""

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
                "lose. They can only be compared with given numbers, by == or in. Pass where an array of "
                "True and False."
            )
        return np.array(self._node.evaluate(column, {}), np.float64)[:, None]


class _ExpressionReader(ComputedReader):
    def __init__(self, program: _Program, copies: int, block: Block) -> None:
        self._program, self._copies, self._block = program, copies, block

    def compute(self, rows: int, chosen: Mask) -> Iterator[Batch]:
        for batch, _ in self._block.within(chosen).gapped(rows, judged=False):
            yield self._program(batch).repeat(self._copies, axis=1)

    def locate(self, row: int, column: int) -> str:
        return f"{self._block.locate_row(self._block.start + row)}, column {self._program.title}"
