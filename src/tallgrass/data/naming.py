"""The labels of a table: its columns by their names, and its rows by theirs."""

import difflib
import itertools
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from tallgrass.data.coded import folded
from tallgrass.data.source import UNNAMED, Columns, NamedSource, Source
from tallgrass.errors import InputError, warn_of_input

# To compare their order, row labels are read whole.
_MOST_COMPARED_BYTES = 1 << 26

Place = tuple[Source, int]


class Part(NamedTuple):
    """Some columns of a source."""

    source: Source
    columns: Columns = None

    @property
    def positions(self) -> Sequence[int]:
        return range(self.source.width) if self.columns is None else self.columns

    def names(self) -> list[str]:
        names = self.source.names
        return [f"x{position}" if names is None else names[position] for position in self.positions]


class Names:
    """A name is that of a column, of a column of lists, or of a label or annotation of the rows."""

    def __init__(self, parts: Sequence[Part], label: str, owners: Sequence[Source]) -> None:
        """`owners` are the sources whose rows may have labels."""
        self._parts, self._label = parts, label
        self._places: dict[str, list[Place]] = {}
        for part in parts:
            for name, position in zip(part.names(), part.positions, strict=True):
                self._places.setdefault(name, []).append((part.source, position))
        self._lists = {
            name: [source.names[at] for at in run]
            for source, _ in parts
            if source.names
            for name, run in source.lists.items()
        }
        self._of_rows = {
            name or UNNAMED: source
            for source in owners
            for name in (*source.index_names, *source.annotations)
        }
        self._known = dict.fromkeys([*self._places, *self._lists, *self._of_rows])
        self._label_sources: dict[str, Source] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._known

    def spelled(self, name: str) -> str:
        """The only name that is this one in some letter case, or else the name as it is."""
        if name in self._known:
            return name
        alike = self._alike.get(folded(str(name)), [])
        return alike[0] if len(alike) == 1 else name

    @cached_property
    def _alike(self) -> dict[str, list[str]]:
        alike: dict[str, list[str]] = {}
        for name in self._known:
            alike.setdefault(folded(name), []).append(name)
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
            if number and not isinstance(part.source, NamedSource) and int(number[1]) in part.positions:
                return part.source, int(number[1])
        raise self._no_such_column(name)

    def label_place(self, name: str) -> Place:
        source = self._of_rows[name]
        if name in (source.names or ()) and name not in source.annotations:
            return source, (source.names or ()).index(name)
        if name not in self._label_sources:
            from tallgrass.data.sources.labels import LabelSource

            self._label_sources[name] = LabelSource(source, name)
        return self._label_sources[name], 0

    def _no_such_column(self, name: object) -> InputError:
        by_fold = {column.casefold(): column for column in self._known}
        near = [by_fold[match] for match in difflib.get_close_matches(str(name).casefold(), by_fold)]
        listed = ", ".join(f'"{column}"' for column in near or itertools.islice(self._places, 30))
        more = ", ..." * (len(self._places) > 30)
        hint = f"Did you mean {listed}?" if near else f"Its columns are {listed}{more}."
        return InputError(f'{self._label} has no column "{name}". {hint}')


def row_labels(sources: Sequence[Source]) -> Any:
    """Those of the first source that has any."""
    import pandas as pd

    labelled = next((source for source in sources if source.index_names), None)
    return pd.RangeIndex(sources[0].rows) if labelled is None else labelled.index()


def warn_of_other_order(sources: Sequence[Source], others: Sequence[Source]) -> None:
    """Rows pair by position, which is doubtful where their labels would pair them otherwise."""
    one, other = (next(filter(_has_labels_at_hand, each), None) for each in (sources, others))
    if one is None or other is None or other in sources:
        return
    mine, theirs = one.index(), other.index()
    if len(mine) != len(theirs) or mine.nlevels != theirs.nlevels or mine.equals(theirs):
        return
    if mine.isin(theirs).all() and theirs.isin(mine).all():
        row = next((at for at, pair in enumerate(zip(mine, theirs, strict=True)) if pair[0] != pair[1]), 0)
        warn_of_input(
            f"{one.label} and {other.label} have the same row labels in different orders: row {row} is "
            f'"{mine[row]}" in one and "{theirs[row]}" in the other. Rows are paired by position. '
            "To pair them "
            "by label, align them first, as in y.loc[X.index]; to keep this order, pass y.to_numpy()."
        )


def _has_labels_at_hand(source: Source) -> bool:
    is_small = sum(listing.size for listing in source.listings) <= _MOST_COMPARED_BYTES
    return bool(source.index_names) and source.lazy is None and is_small
