"""A user's leaf and merge, as those of a fold over the blocks of a table."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Number
from typing import Any, Self

import numpy as np
from scipy import sparse

from tallgrass.arguments import is_a
from tallgrass.data.block import Block
from tallgrass.data.block_tasks import MOST_BLOCK_BYTES
from tallgrass.data.table import Table
from tallgrass.engine.steps.in_task import reduce_resumably
from tallgrass.errors import InputError
from tallgrass.store.records import fields_of
from tallgrass.store.values import ValueCodec, is_value_class

# What the user calls a block: small enough for the cache, and tall enough for a p x p value to be worth it.
_BLOCK_BYTES = 1 << 20
_LEAST_ROWS_A_COLUMN = 8
# Rounding leaves far less than this between a value and that of its parts, even in float32.
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-3, 5e-2
_FEW_ROWS = 8


@dataclass(frozen=True)
class BlockFold:
    """A value is wrapped in a tuple, which is empty for a block whose rows were all left out.

    In the blocks that start at the `checked` rows, the user's merge is held against their leaf.
    """

    function: Callable[[Any], Any]
    combine: Callable[[Any, Any], Any]
    values: ValueCodec
    checked: frozenset[int]
    rows: int

    @classmethod
    def of(
        cls, table: Table, leaf: Callable[[Any], Any], merge: Callable[[Any, Any], Any], values: ValueCodec
    ) -> Self:
        starts = table.bounds[:-1]
        checked = frozenset([starts[0], starts[len(starts) // 2], starts[-1]] if starts else ())
        return cls(leaf, merge, values, checked, table.rows)

    def leaf(self, block: Any) -> tuple[Any, ...]:
        def add(total: tuple[Any, ...], rows: Any) -> tuple[Any, ...]:
            # Rows that are all there is are never merged.
            is_checked = not total and block.start in self.checked and 2 < rows.shape[0] < self.rows
            copy = rows.copy() if is_checked else None
            # A copy, since a merge may change its arguments.
            value = self.values.as_stored(self.function(rows))
            if copy is not None:
                self._require_mergeable(copy, value)
            return (self.values.settled(self.combine(total[0], value)) if total else value,)

        total: tuple[Any, ...] = reduce_resumably((), add, _pieces(block), block.check)
        return total

    def merge(self, first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...]:
        if first and second:
            return (self.values.as_stored(self.combine(first[0], second[0])),)
        return first or second

    def _require_mergeable(self, rows: Any, whole: Any) -> None:
        """On unequal parts, or the mean of two means would pass. A few rows differ most from the rest."""
        count, sliced = rows.shape[0], getattr(rows, "iloc", rows)
        cuts = {min(_FEW_ROWS, count // 3), count // 3}
        tried = [self._try_parts(whole, sliced[:cut], sliced[cut:]) for cut in sorted(cuts)]
        if not any(tried):
            # A leaf may need more rows than a part has.
            self._try_parts(None, rows, rows, sliced[np.tile(np.arange(count), 2)])

    def _try_parts(self, whole: Any, *parts: Any) -> bool:
        """Of two parts, and of both if the `whole` is not known. Gives whether the user's code took them."""
        try:
            with np.errstate(all="ignore"):
                left, right, *both = (self.values.as_stored(self.function(each.copy())) for each in parts)
                merged = self.combine(self.values.as_stored(left), self.values.as_stored(right))
        except Exception:
            return False
        whole = both[0] if both else whole
        if isinstance(whole, tuple) and isinstance(merged, tuple) and len(merged) > len(whole):
            cause = "merging joins the leaf's tuples. Pass a merge that adds their members"
        elif _differ(whole, merged, left, right):
            cause = (
                "two parts of a block don't merge to its whole. Return sums and counts, and divide at the end"
            )
        else:
            return True
        raise InputError(
            f"The value of the fold would depend on how the rows are cut into blocks: {cause}. "
            "To get each block's own value, return it in a list."
        )


def _differ(*values: Any) -> bool:
    """Whether a whole differs from what its two parts merge to. The values are those four, in that order.

    Only numbers of one shape can be told to. Their signs and order are free, as in a factorisation.
    """
    whole, merged = values[:2]
    if is_value_class(type(whole)) and all(type(each) is type(whole) for each in values):
        return _differ(*map(fields_of, values))
    if all(isinstance(each, dict) for each in values):
        return any(_differ(*(each.get(key, 0) for each in values)) for key in whole.keys() & merged.keys())
    if all(isinstance(each, tuple | list) for each in values):
        return len(set(map(len, values))) == 1 and any(map(_differ, *values))
    one, other, left, right = map(_magnitudes, values)
    if one is None or other is None or one.shape != other.shape:
        return False
    # Where the leaf gives only zeros, the member is the merge's own, such as a count of its calls.
    scale = max(each[np.isfinite(each)].max(initial=0) for each in (one, left) if each is not None) or np.inf
    # Mostly by each number's own size, or a mean would pass beside a large count.
    size = np.maximum(one, scale / 100)
    with np.errstate(invalid="ignore"):
        allowed = size * (_HALF_PRECISION_TOLERANCE if one.dtype == np.float16 else _TOLERANCE)
        if one.dtype == np.float64 and np.shape(left) == np.shape(right) == one.shape and left is not None:
            # A wrong average errs by a share of what sets the parts apart, however alike they are.
            allowed = np.minimum(allowed, np.maximum(abs(left - right) / 100, size * 1e-7))
        return bool((np.isfinite(one) & np.isfinite(other) & (abs(one - other) > allowed)).any())


def _magnitudes(value: Any) -> Any:
    """In order. None for what is not numbers."""
    if sparse.issparse(value):
        value = np.array([abs(value).sum()])
    elif is_a(value, "pandas", "DataFrame"):
        value = value.select_dtypes("number").to_numpy(float, na_value=np.nan)
    elif is_a(value, "pandas", "Series") and value.dtype.kind in "iuf":
        value = value.to_numpy(float, na_value=np.nan)
    if not isinstance(value, Number | np.ndarray) or np.asarray(value).dtype.kind not in "iufc":
        return None
    return np.sort(abs(np.asarray(value) * 1.0), axis=None)


def _pieces(block: Any) -> Iterable[Any]:
    """Each is the user's to keep or to change. In float64, since sums of float32 lose their digits."""
    if not isinstance(block, Block):
        frame = block.read()
        wider = {"float16": "float64", "float32": "float64", "Float32": "Float64"}
        types = {name: wider[str(kind)] for name, kind in frame.dtypes.items() if str(kind) in wider}
        return [frame.astype(types) if types else frame] if len(frame) else []
    row_bytes = 8 * block.width
    rows = max(
        _BLOCK_BYTES // row_bytes, min(_LEAST_ROWS_A_COLUMN * block.width, MOST_BLOCK_BYTES // row_bytes), 1
    )
    return (batch.astype(np.float64) for batch in block.batches(None if block.is_sparse else rows))
