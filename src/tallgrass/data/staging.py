"""Sources that are converted once, into parts that every later pass reads."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import dask.threaded
from dask.task_spec import Task

from tallgrass.data.source import Source
from tallgrass.store.folder import Folder
from tallgrass.store.local import LocalFolder
from tallgrass.store.records import Json

# (name of the step, function, items) -> the function of each item
Mapper = Callable[[str, Callable[[Any], Any], Sequence[Any]], list[Any]]


class Scratch:
    """A temporary folder, removed on request, or else with the last reference to this object."""

    def __init__(self) -> None:
        root = Path(tempfile.mkdtemp(prefix="tallgrass-"))
        self.folder = LocalFolder(root).fenced()
        self.remove = weakref.finalize(self, _remove, root, os.getpid())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy on a worker owns nothing.


class Shelf(NamedTuple):
    """Where parts are put."""

    folder: Folder
    prefix: str
    keeper: Scratch | None = None


class StagedSource(Source):
    """An operation swaps this for its `parse`. Asked for rows directly, it parses into a scratch folder."""

    pending = True
    _own: tuple[Json, Source] | None = None

    def parse(self, columns: Sequence[int], keep_text: bool, shelf: Shelf, mapper: Mapper) -> Source:
        """Convert these columns. Those that are not plain numbers are kept as written, if `keep_text`."""
        raise NotImplementedError

    def outline(self) -> Source:
        """A stand-in with about as many rows, for a forecast."""
        raise NotImplementedError

    def resolved(self) -> Source:
        if self._own is None or self._own[0] != self.fingerprint():
            scratch, before = Scratch(), self.fingerprint()
            shelf = Shelf(scratch.folder, "parts", scratch)
            self._own = before, self.parse(range(self.width), True, shelf, _on_threads)
        return self._own[1]


def _on_threads(name: str, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    graph = {(name, at): Task((name, at), function, item) for at, item in enumerate(items)}
    return list(dask.threaded.get(graph, list(graph)))


def _remove(root: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(root, ignore_errors=True)
