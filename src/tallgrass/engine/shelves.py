"""Places where tasks leave objects for later ones, such as the parts that text is parsed into."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

from tallgrass.data.source import Source
from tallgrass.data.staging import Guess, Shelf, StagedSource
from tallgrass.data.table import Table
from tallgrass.engine.run import Run
from tallgrass.engine.steps.step import Items, items_of
from tallgrass.errors import InputError, StoreError, warn_of_input
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.scratch import Scratch

T = TypeVar("T")
# Counting a part's lines, or reading its facts, takes about as long as scheduling a task.
_LIGHT_ITEMS = 16


@contextmanager
def shelf(run: Run, name: str, until_published: bool = False) -> Iterator[Checkpoints]:
    """In a job folder it outlasts a failure, so that the same call finds its objects again."""
    checkpoints = run._steps.begin(name).checkpoints
    if checkpoints.folder is not None:
        yield checkpoints
        run._steps.spent.append(checkpoints) if until_published else checkpoints.remove()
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
def worked_on(
    run: Run, tables: Sequence[Table], work: Callable[[list[Table]], T], one_pass: bool
) -> Iterator[tuple[list[Table], T]]:
    """The tables over their parsed parts, which are removed afterwards, and the value of the work on them.

    For one pass, text is first taken to be what its head suggests, and is parsed within that pass.
    """
    with ExitStack() as stack:
        places = [
            _places(stack.enter_context(shelf(run, "parts")), each) if each.pending else {} for each in tables
        ]
        found = _by_guess(run, tables[0], places[0], work) if one_pass and len(tables) == 1 else None
        if found is None:
            ready = [_parsed(run, table, place) for table, place in zip(tables, places, strict=True)]
            found = ready, work(ready)
        yield found


def _places(parts: Checkpoints, table: Table) -> dict[StagedSource, Shelf]:
    return {
        source: Shelf(parts.within(str(number)), source.options)
        for number, source in enumerate(table.sources)
        if source.pending and isinstance(source, StagedSource)
    }


def _parsed(run: Run, table: Table, places: dict[StagedSource, Shelf]) -> Table:
    sources: dict[Source, Source] = {}
    for source, place in places.items():
        sources[source] = source.parse(table.used(source), table.takes_text, place, partial(_each, run))
        warn_of_input(*sources[source].doubts)
    return table.over(sources) if sources else table


def _by_guess(
    run: Run, table: Table, places: dict[StagedSource, Shelf], work: Callable[[list[Table]], T]
) -> tuple[list[Table], T] | None:
    """None after any fault in the input, which may be the guess's own. Later steps ignore these."""
    with run._steps.aside():
        run._steps.remember("guess")
        try:
            guesses: dict[Source, Guess] = {}
            for source, place in places.items():
                if (guess := source.guess(table.used(source), place, partial(_each, run))) is None:
                    return None
                guesses[source] = guess
            if not guesses:
                return None
            ready = [table.over({source: guess.source for source, guess in guesses.items()})]
            value = work(ready)
            for guess in guesses.values():
                guess.confirm()
        except InputError as error:
            if isinstance(error, StoreError):
                raise
            return None
    warn_of_input(*(doubt for guess in guesses.values() for doubt in guess.source.doubts))
    return ready, value


def _each(run: Run, name: str, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    if name == "scan":
        return run.map(name, function, items)
    # A part is its own checkpoint: one that passes its checksum is not parsed again.
    size = 1 if name == "parse" else _LIGHT_ITEMS
    batches = items_of([items[at : at + size] for at in range(0, len(items), size)])
    return [value for batch in stock(run, name, partial(_of_each, function), batches) for value in batch]


def _of_each(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return list(map(function, items))
