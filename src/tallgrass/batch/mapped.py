"""The result of a map: every item's value, end to end in one array of bytes."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import NDArray

from tallgrass.display.charts import Chart
from tallgrass.display.tables import MOST_CELLS, TextTable
from tallgrass.engine.results.arrays import ChunkedArray
from tallgrass.engine.results.fields import Result, hidden, result
from tallgrass.engine.results.rows import open_result, origin_of
from tallgrass.engine.results.values import as_json, column_of, histograms, members, outline
from tallgrass.errors import Changed
from tallgrass.store.manifest import read_manifest
from tallgrass.store.records import Json, unpack
from tallgrass.store.stored_array import StoredArray

if TYPE_CHECKING:
    import pandas as pd

_PICTURED = 2000
_SHOWN = 10


@result("batch.Mapped")
class Mapped(Result, Sequence[Any]):
    """The values in the items' order, each read when it is asked for. A failed item's value is None."""

    _group = "index"

    # Entry i lies from `_ends[i - 1]` to `_ends[i]`. It is the item as shown, and its value or its traceback.
    _entries: ChunkedArray = hidden()
    _ends: NDArray[np.int64] = hidden()
    _keys: NDArray[np.uint64] = hidden()
    _failed: NDArray[np.bool_] = hidden()
    # A digest of the files that each item names, if any does.
    _files: NDArray[np.uint64] | None = hidden(None)

    def __len__(self) -> int:
        return len(self._ends)

    @overload
    def __getitem__(self, position: int) -> Any: ...
    @overload
    def __getitem__(self, position: slice) -> list[Any]: ...
    def __getitem__(self, position: int | slice) -> Any:
        if isinstance(position, slice):
            return [self[at] for at in range(len(self))[position]]
        at = range(len(self))[position]
        return None if self._failed[at] else self._entry(at)[1]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    @cached_property
    def failures(self) -> dict[int, str]:
        """The traceback of each item that failed, by its position."""
        return {at: self._entry(at)[1] for at in np.flatnonzero(self._failed).tolist()}

    def to_frame(self) -> "pd.DataFrame":
        """A row for each item, with its value. Dicts and dataclasses are spread over columns."""
        return self._frame(range(len(self)))

    def to_dict(self) -> dict[str, Json]:
        return {"values": list(map(as_json, self)), "failures": as_json(self.failures)}

    def _frame(self, positions: range) -> "pd.DataFrame":
        import pandas as pd

        items, values, errors = [], [], dict[int, str]()
        for at in positions:
            item, value = self._entry(at)
            items.append(_spread(item, "item"))
            values.append({} if self._failed[at] else _spread(value, "value"))
            errors |= {at: value.strip().rpartition("\n")[2]} if self._failed[at] else {}
        left, right = (pd.DataFrame(rows, positions) for rows in (items, values))
        right = right if len(right.columns) else right.assign(value=None)
        frame = left.join(right, lsuffix="_item")
        return frame.join(pd.Series(errors, name="error"), lsuffix="_value") if errors else frame

    def _entry(self, at: int) -> tuple[Any, Any]:
        try:
            entry: tuple[Any, Any] = unpack(self._bytes(at), origin_of(self).values)
        except Changed:
            later = self._extended()
            if later is None or not (self._failed[at] or later._files_of(at) == self._files_of(at)):
                raise
            item, value = later._entry(at)
            was_mended = self._failed[at] and not later._failed[at]
            return item, "It has been run again since." if was_mended else value
        return entry

    def _files_of(self, at: int) -> int:
        return 0 if self._files is None else int(self._files[at])

    def _bytes(self, at: int) -> bytes:
        start, stop = int(self._ends[at - 1]) if at else 0, int(self._ends[at])
        size = self._entries.spec.chunks[0]
        numbers = range(start // size, -(-stop // size))
        return b"".join(self._chunk(at)[max(0, start - at * size) : stop - at * size] for at in numbers)

    def _chunk(self, number: int) -> bytes:
        """The latest is kept, since neighbours are mostly read together."""
        latest: tuple[int, bytes] = vars(self).get("_latest", (-1, b""))
        if latest[0] != number:
            size = self._entries.spec.chunks[0]
            region = self._entries.region((slice(number * size, (number + 1) * size),))
            latest = vars(self)["_latest"] = number, region.read().tobytes()
        return latest[1]

    def _extended(self) -> "Mapped | None":
        """The same job, after a later call has added to it."""
        stored = self._entries.chunks
        assert isinstance(stored, StoredArray)
        if "_later" not in vars(self):
            manifest = read_manifest(stored.folder)
            if manifest is None or manifest.id != stored.origin[0] or manifest.result is None:
                return None
            vars(self)["_later"] = open_result(stored.folder, manifest, None, origin_of(self).values)
        later: Mapped = vars(self)["_later"]
        return later

    def _whole_tables(self) -> list[TextTable]:
        counts, items, failed = (each._replace(whole=True) for each in self._tables(MOST_CELLS // 10))
        return [counts, items._replace(size=len(self)), failed._replace(size=int(self._failed.sum()))]

    def _tables(self, most: int = _SHOWN) -> list[TextTable]:
        counts = [["items", len(self)], ["failed", int(self._failed.sum())]]
        head = self._frame(range(min(len(self), most))).map(
            lambda cell: outline(cell) if hasattr(cell, "__len__") and not isinstance(cell, str) else cell
        )
        failed = np.flatnonzero(self._failed)[:most].tolist()
        return [
            TextTable(None, counts),
            TextTable(["", *head.columns], list(head.itertuples(name=None))),
            TextTable(
                ["failed", "error"], [[at, self._entry(at)[1].strip().rpartition("\n")[2]] for at in failed]
            ),
        ]

    def _charts(self) -> list[Chart]:
        """Of some of the values, from all over the items."""
        frame = self._frame(range(0, len(self), max(1, len(self) // _PICTURED))).drop(
            columns="item", errors="ignore"
        )
        return histograms({name: column_of(cells.dropna()) for name, cells in frame.items()})

    def _columns(self) -> dict[str, Any]:
        return {name: column_of(cells) for name, cells in self.to_frame().items()}


def _spread(value: Any, name: str) -> dict[str, Any]:
    if value is None or isinstance(value, int | float | str | list):
        return {name: value}
    found = dict(members(value, name if type(value) is tuple else ""))
    return {name: value} if found.get("value") is value else found
