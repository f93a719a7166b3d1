"""Sorting a table's rows into parts on a shelf, which later tasks read one at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tallgrass.engine.run import Run
from tallgrass.engine.shelves import stock
from tallgrass.engine.steps.step import Items, items_of
from tallgrass.errors import StorageFault
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.checksum import DamagedError

# Arrays with an entry for each row along their first axis, or None.
Columns = Sequence[Any]


def shuffle(
    run: Run,
    shelf: Checkpoints,
    blocks: Items,
    parts: int,
    rows_of: Callable[[Any], tuple[Any, Columns]],
    build: Callable[[int, list[Columns]], Any],
) -> None:
    """`rows_of(block)` gives the part of each row, and the rows. `build(part, pieces)` gives what is stored
    of a part, from its pieces in the order of the table. Parts that are there already are kept."""
    assert blocks.table is not None
    numbers = items_of(range(parts))
    if not all(stock(run, "check", partial(_is_whole, shelf), numbers)):
        stock(run, "sort", partial(_scatter, shelf, parts, rows_of), blocks)
        stock(run, "gather", partial(_gather, shelf, blocks.table.bounds[:-1], build), numbers)
        shelf.remove("sorted")


def load_part(shelf: Checkpoints, part: int) -> Any:
    """Its arrays are read-only."""
    return _load(shelf, name := f"rows/{part}", name)


def _is_whole(shelf: Checkpoints, part: int) -> bool:
    try:
        shelf.read(f"rows/{part}")
    except DamagedError:
        return False
    return True


def _scatter(
    shelf: Checkpoints, parts: int, rows_of: Callable[[Any], tuple[Any, Columns]], block: Any
) -> None:
    """A piece for each part. They are written in order, so the last vouches for all."""
    names = [f"sorted/{part}/{block.start}" for part in range(parts)]
    if shelf.get(names[-1]) is not None:
        return
    homes, columns = rows_of(block)
    block.check()
    homes = homes.astype(np.min_scalar_type(parts), copy=False)
    ends = np.bincount(homes, minlength=parts).cumsum()
    for name, rows in zip(names, np.split(np.argsort(homes, kind="stable"), ends[:-1]), strict=True):
        shelf.save(name, tuple(None if each is None else each[rows] for each in columns))


def _gather(
    shelf: Checkpoints, starts: list[int], build: Callable[[int, list[Columns]], Any], part: int
) -> None:
    if not _is_whole(shelf, part):
        pieces = [_load(shelf, f"sorted/{part}/{start}", "sorted") for start in starts]
        shelf.save(f"rows/{part}", build(part, [each for each in pieces if len(each[0])] or pieces[:1]))


def _load(shelf: Checkpoints, name: str, spoilt: str) -> Any:
    try:
        return shelf.load(name, copy=False)
    except DamagedError as error:
        shelf.remove(spoilt)
        raise StorageFault(f"{error.location} {error.fault}. Run the same command again.") from None
