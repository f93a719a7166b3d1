"""Sources that are converted once, into parts that every later pass reads."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import dask.threaded
from dask.task_spec import Task

from tallgrass.data.source import Source
from tallgrass.errors import warn_of_input
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.scratch import Scratch

# (name of the step, function, items) -> the function of each item
Mapper = Callable[[str, Callable[[Any], Any], Sequence[Any]], list[Any]]


class PartStore(NamedTuple):
    """Where parts are put. `options` are those of reading, and `keeper` must live for them to exist."""

    parts: Checkpoints
    options: object
    keeper: Scratch | None = None

    def _identity(self) -> object:
        return self.options


class Guess(NamedTuple):
    """Reading the `source` raises `InputError` where it was misjudged, and so does `confirm`, afterwards."""

    source: Source
    confirm: Callable[[], None]


class StagedSource(Source):
    """An operation swaps this for its `parse`. Asked for rows directly, it parses into a scratch folder."""

    pending = True
    # The columns that were parsed, and the source that has them.
    _own: tuple[tuple[frozenset[int], Source], ...] = ()

    def parse(self, columns: Sequence[int], keep_text: bool, shelf: PartStore, mapper: Mapper) -> Source:
        """Convert these columns. Those that are not plain numbers are kept as written, if `keep_text`."""
        raise NotImplementedError

    def guess(self, columns: Sequence[int], shelf: PartStore, mapper: Mapper) -> "Guess | None":
        """For one pass: a source that converts its parts as they are read, if it can tell what they hold."""
        return None

    def resolved(self, columns: Sequence[int]) -> Source:
        found = next((source for ready, source in self._own if ready.issuperset(columns)), None)
        if found is None:
            scratch = Scratch()
            shelf = PartStore(Checkpoints(scratch.folder, "parts"), self.options, scratch)
            found = self.parse(columns, True, shelf, _on_threads)
            warn_of_input(*(() if self._own else found.doubts))
            self._own += ((frozenset(columns), found),)
        return found

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_own": ()}  # The scratch folder is this process's.


def _on_threads(name: str, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    graph = {(name, at): Task((name, at), function, item) for at, item in enumerate(items)}
    return list(dask.threaded.get(graph, list(graph)))
