"""Sorting a table's rows into parts in a scratch store, which later tasks read one at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tallgrass.engine.steps.step import Items, ItemsLike
from tallgrass.errors import StorageFault
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.checksum import DamagedError

# Arrays with an entry for each row along their first axis, or None.
Columns = Sequence[Any]


def shuffle(
    each: Callable[[str, Callable[[Any], Any], ItemsLike], list[Any]],
    scratch: Checkpoints,
    blocks: Items,
    parts: int,
    rows_of: Callable[[Any], tuple[Any, Columns]],
    build: Callable[[int, list[Columns]], Any],
) -> None:
    """As `Run.shuffle`, whose `each` takes the steps."""
    assert blocks.table is not None
    numbers = range(parts)
    if not all(each("check", partial(_is_whole, scratch), numbers)):
        each("sort", partial(_scatter, scratch, parts, rows_of), blocks)
        each("gather", partial(_gather, scratch, blocks.table.bounds[:-1], build), numbers)
        scratch.remove("sorted")


def load_part(scratch: Checkpoints, part: int) -> Any:
    """Its arrays are read-only."""
    return _load(scratch, name := f"rows/{part}", name)


def _is_whole(scratch: Checkpoints, part: int) -> bool:
    try:
        scratch.read(f"rows/{part}")
    except DamagedError:
        return False
    return True


def _scatter(
    scratch: Checkpoints, parts: int, rows_of: Callable[[Any], tuple[Any, Columns]], block: Any
) -> None:
    """A piece for each part. They are written in order, so the last shows that all are there."""
    names = [f"sorted/{part}/{block.start}" for part in range(parts)]
    if scratch.get(names[-1]) is not None:
        return
    homes, columns = rows_of(block)
    block.check()
    homes = homes.astype(np.min_scalar_type(parts), copy=False)
    ends = np.bincount(homes, minlength=parts).cumsum()
    for name, rows in zip(names, np.split(np.argsort(homes, kind="stable"), ends[:-1]), strict=True):
        scratch.save(name, tuple(None if one is None else one[rows] for one in columns))


def _gather(
    scratch: Checkpoints, starts: list[int], build: Callable[[int, list[Columns]], Any], part: int
) -> None:
    if not _is_whole(scratch, part):
        pieces = [_load(scratch, f"sorted/{part}/{start}", "sorted") for start in starts]
        scratch.save(f"rows/{part}", build(part, [one for one in pieces if len(one[0])] or pieces[:1]))


def _load(scratch: Checkpoints, name: str, to_remove: str) -> Any:
    try:
        return scratch.load(name, copy=False)
    except DamagedError as error:
        scratch.remove(to_remove)
        raise StorageFault(f"{error.location} {error.fault}. Run the same command again.") from None
