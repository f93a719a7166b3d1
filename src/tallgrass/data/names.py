"""Some columns of a source, and how a table's columns are found by their names."""

import difflib
import itertools
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from tallgrass.data.dates import DateFormat
from tallgrass.data.levels import fold_case
from tallgrass.data.source import UNNAMED, Column, Columns, Source
from tallgrass.errors import InputError, NoSuchColumn

Place = tuple[Source, int]
# Beside the usual: "ids" are text if their spelling matters, and "text" always. A format gives days.
Use = Literal["ids", "text"] | DateFormat | None


class Part(NamedTuple):
    """Some columns of a source."""

    source: Source
    columns: Columns = None
    use: Use = None

    @property
    def positions(self) -> Sequence[int]:
        return range(self.source.schema.width) if self.columns is None else self.columns

    def names(self) -> list[str]:
        names = self.source.schema.names
        return [f"x{position}" if names is None else names[position] for position in self.positions]

    def describe(self) -> list[Column]:
        """Its columns as they are used."""
        columns = list(map(self.source.schema.column, self.positions))
        if isinstance(self.use, DateFormat):
            return [Column()] * len(columns)
        names = self.names() if self.use in ("ids", "text") else []
        for at, (name, column) in enumerate(zip(names, columns, strict=False)):
            if not column.fault and (self.use == "text" or column.spelling):
                fault = f'{self.source.label}, column "{name}": it holds codes, which are taken as text.'
                columns[at] = Column("text", fault, spelling=column.spelling)
        return columns

    def split(self) -> list["Part"]:
        """A part for each column."""
        return [self._replace(columns=(at,)) for at in self.positions]


def join_parts(parts: Sequence[Part]) -> tuple[Part, ...]:
    """Neighbours of one source as one part, so that it is read once."""
    runs = [list(run) for _, run in itertools.groupby(parts, key=lambda part: (part.source, part.use))]
    return tuple(
        run[0]._replace(columns=tuple(at for part in run for at in part.positions)) if run[1:] else run[0]
        for run in runs
    )


def find_lists(parts: Sequence[Part]) -> dict[str, list[str]]:
    """The names of the elements of each column of lists in their sources."""
    schemas = [part.source.schema for part in parts]
    return {
        name: [schema.names[at] for at in run]
        for schema in schemas
        if schema.names
        for name, run in schema.lists.items()
    }


class Names:
    """A name is that of a column, of a column of lists, or of a label or annotation of the rows."""

    def __init__(self, parts: Sequence[Part], label: str, owners: Sequence[Source]) -> None:
        """`owners` are the sources whose rows may have labels."""
        self._parts, self._label, self._lists = parts, label, find_lists(parts)
        self._places: dict[str, list[Place]] = {}
        for part in parts:
            for name, position in zip(part.names(), part.positions, strict=True):
                self._places.setdefault(name, []).append((part.source, position))
        self._of_rows = {
            name or UNNAMED: source
            for source in owners
            for name in (*source.labels.names, *source.labels.annotations)
        }
        self._known = dict.fromkeys([*self._places, *self._lists, *self._of_rows])
        self._label_sources: dict[str, Source] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._known

    def spelled(self, name: str) -> str:
        """The only name that is this one in some letter case, or else the name as it is."""
        if name in self._known:
            return name
        alike = self._alike.get(fold_case(str(name)), [])
        return alike[0] if len(alike) == 1 else name

    @cached_property
    def _alike(self) -> dict[str, list[str]]:
        alike: dict[str, list[str]] = {}
        for name in self._known:
            alike.setdefault(fold_case(name), []).append(name)
        return alike

    def elements(self, name: str) -> list[str]:
        """The columns that a column of lists stands for. Any other has none."""
        return self._lists.get(self.spelled(name), [])

    def places(self, name: str) -> list[Place]:
        return [self._place(each) for each in self.elements(name) or [self.spelled(name)]]

    def _place(self, name: str) -> Place:
        if name in self._places:
            if len(set(self._places[name])) > 1:
                raise InputError(f'{self._label} has several columns named "{name}". Rename them.')
            return self._places[name][0]
        if name in self._of_rows:
            return self.label_place(name)
        # The columns of an array have numbers too.
        number = re.fullmatch(r"x(0|[1-9]\d{0,12})", str(name))
        for part in self._parts if number else ():
            if number and part.source.schema.columns is None and int(number[1]) in part.positions:
                return part.source, int(number[1])
        raise self._no_such_column(name)

    def label_place(self, name: str) -> Place:
        source = self._of_rows[name]
        names = source.schema.names or ()
        if name in names and name not in source.labels.annotations:
            return source, names.index(name)
        if name not in self._label_sources:
            from tallgrass.data.sources.frames import open_label

            self._label_sources[name] = open_label(source, name)
        return self._label_sources[name], 0

    def _no_such_column(self, name: object) -> InputError:
        by_fold = {column.casefold(): column for column in self._known}
        near = [by_fold[match] for match in difflib.get_close_matches(str(name).casefold(), by_fold)]
        listed = ", ".join(f'"{column}"' for column in near or itertools.islice(self._places, 30))
        more = ", ..." * (len(self._places) > 30)
        hint = f"Did you mean {listed}?" if near else f"Its columns are {listed}{more}."
        return NoSuchColumn(f'{self._label} has no column "{name}". {hint}')
