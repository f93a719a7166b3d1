"""Places where tasks leave objects for later ones, such as the parts that text is parsed into."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from tallgrass.data.source import Source
from tallgrass.data.staging import Shelf, StagedSource
from tallgrass.data.table import Table
from tallgrass.engine.run import Run
from tallgrass.engine.steps.step import Items, items_of
from tallgrass.errors import warn_of_input
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.scratch import Scratch


@contextmanager
def shelf(run: Run, name: str) -> Iterator[Checkpoints]:
    """In a job folder it outlasts a failure, so that the same call finds its objects again."""
    checkpoints = run._steps.begin(name).checkpoints
    if checkpoints.folder is not None:
        yield checkpoints
        checkpoints.remove()
        return
    scratch = Scratch()
    try:
        run._steps.executor.expect_folder(
            scratch.folder, "Converted input is kept there: give `out` (--out)."
        )
        yield Checkpoints(scratch.folder, name)
    finally:
        scratch.remove()


def stock(run: Run, name: str, function: Callable[[Any], Any], items: Items) -> list[Any]:
    """`function` of each item, for tasks that keep their own work on a shelf. Later steps ignore it."""
    with run._steps.aside():
        return run._steps.begin(name).each(items, function)


@contextmanager
def parsed(run: Run, table: Table) -> Iterator[Table]:
    """The table over its parsed parts, which are removed afterwards."""
    if not table.pending:
        yield table
        return
    with shelf(run, "parts") as parts:
        sources: dict[Source, Source] = {}
        for number, source in enumerate(table.sources):
            if source.pending and isinstance(source, StagedSource):
                place = Shelf(parts.within(str(number)), source.options)
                sources[source] = source.parse(table.used(source), table.text, place, partial(_each, run))
                warn_of_input(*sources[source].doubts)
        yield table.over(sources)


def _each(run: Run, name: str, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    if name == "scan":
        return run.map(name, function, items)
    # A part is its own checkpoint: one that passes its checksum is not parsed again.
    return stock(run, name, function, items_of(items))
