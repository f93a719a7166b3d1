"""A user's leaf and merge, as those of a fold over blocks.

A value is wrapped in a tuple, which is empty for a block whose rows were all left out.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tallgrass.data.block import Block
from tallgrass.data.cutting import MOST_BLOCK_BYTES
from tallgrass.engine.steps.stopovers import in_legs
from tallgrass.store.values import Values

# What the user calls a block: small enough for the cache, and tall enough for a p x p value to be worth it.
_BLOCK_BYTES = 1 << 20
_LEAST_ROWS_A_COLUMN = 8


@dataclass(frozen=True)
class Folding:
    function: Callable[[Any], Any]
    combine: Callable[[Any, Any], Any]
    values: Values

    def leaf(self, block: Any) -> tuple[Any, ...]:
        def add(total: tuple[Any, ...], rows: Any) -> tuple[Any, ...]:
            # A copy, since a merge may change its arguments.
            value = self.values.as_stored(self.function(rows))
            return (self.values.settled(self.combine(total[0], value)) if total else value,)

        total: tuple[Any, ...] = in_legs((), add, _pieces(block), block.check)
        return total

    def merge(self, first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...]:
        return (
            (self.values.as_stored(self.combine(first[0], second[0])),)
            if first and second
            else first or second
        )


def _pieces(block: Any) -> Iterable[Any]:
    """Each is the user's to keep or to change."""
    if not isinstance(block, Block):
        return [frame] if len(frame := block.read()) else []
    row_bytes = 8 * block.width
    rows = max(
        _BLOCK_BYTES // row_bytes, min(_LEAST_ROWS_A_COLUMN * block.width, MOST_BLOCK_BYTES // row_bytes), 1
    )
    return (panel.copy() for panel in block.panels(None if block.is_sparse else rows))
