"""Random projection, with its distortion measured on the data."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, Unpack

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from tallgrass.arguments import whole_number
from tallgrass.bounds import jl_dimension
from tallgrass.data.block import Block, RowMap, batch_rows
from tallgrass.data.dask_array import da
from tallgrass.data.read import Data, Missing, read
from tallgrass.data.source import Batch
from tallgrass.data.table import Table
from tallgrass.display.charts import Chart, Histogram
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Cost, Plan, TallOptions
from tallgrass.engine.results import Application, Labelled, hidden, per_row, result
from tallgrass.engine.run import Run
from tallgrass.errors import InputError, StoreError
from tallgrass.linalg.core.charts import draw_rows
from tallgrass.linalg.core.products import times
from tallgrass.linalg.core.small import Floats, column_norms, dense
from tallgrass.streams import split_mix, stream

_MOST_DIMENSIONS = 100_000
# Every pair's distortion has the same distribution, so a few places in the data are enough.
_SAMPLED_BLOCKS = 4
_SAMPLED_ROWS = 64
_PARTNERS = 4
# Each piece has a stream of its own, so this size is part of what a seed means: it can never change.
_PIECE_ENTRIES = 2048
MOST_HELD_ENTRIES = 1 << 23


@dataclass(frozen=True)
class RandomMatrix:
    """`width` x `k`, with rows of unit length on average. Calling it multiplies a batch by it."""

    seed: int
    width: int
    k: int
    dtype: np.dtype[Any]

    def __call__(self, batch: Batch) -> NDArray[Any]:
        if self.width * self.k <= MOST_HELD_ENTRIES:
            return times(batch, self._whole).astype(self.dtype, copy=False)
        if sparse.issparse(batch):
            used, positions = np.unique(batch.indices, return_inverse=True)
            shape = batch.shape[0], len(used)
            batch = sparse.csr_array((batch.data, positions, batch.indptr), shape=shape).tocsc()
        else:
            used = np.arange(self.width)
        product = np.zeros((batch.shape[0], self.k), self.dtype)
        step = max(1, MOST_HELD_ENTRIES // 4 // self.row_entries)
        for start in range(0, len(used), step):
            product += dense(batch[:, start : start + step] @ self.rows(used[start : start + step]))
        return product

    @property
    def row_entries(self) -> int:
        return self.k

    def rows(self, wanted: NDArray[np.integer]) -> Batch:
        """The rows with these rising numbers."""
        raise NotImplementedError

    @cached_property
    def _whole(self) -> Batch:
        return dense(self.rows(np.arange(self.width)))


class GaussianMatrix(RandomMatrix):
    """Independent N(0, 1/k) entries."""

    def rows(self, wanted: NDArray[np.integer]) -> Batch:
        height = max(1, _PIECE_ENTRIES // self.k)
        pieces, firsts = np.unique(wanted // height, return_index=True)
        rows = np.empty((len(wanted), self.k), self.dtype)
        for piece, low, high in zip(pieces, firsts, [*firsts[1:], len(wanted)], strict=True):
            entries = stream(self.seed, "project", piece).standard_normal((height, self.k))
            rows[low:high] = entries[wanted[low:high] % height] / np.sqrt(self.k)
        return rows


class SparseMatrix(RandomMatrix):
    """The columns are cut into s bands, and a row has ±1/√s at one place in each (Kane and Nelson 2014)."""

    @property
    def row_entries(self) -> int:
        return min(self.k, math.ceil(2 * math.sqrt(self.k)))

    def rows(self, wanted: NDArray[np.integer]) -> Batch:
        count = self.row_entries
        bands = np.arange(count + 1, dtype=np.uint64) * np.uint64(self.k) // np.uint64(count)
        counters = wanted.astype(np.uint64)[:, None] * np.uint64(count) + np.arange(count, dtype=np.uint64)
        bits = split_mix(counters, stream(self.seed, "project").bit_generator.random_raw())
        places = (bands[:-1] + (bits >> np.uint64(1)) % np.diff(bands)).astype(np.int32)
        values = np.where(bits & np.uint64(1), count**-0.5, -(count**-0.5)).astype(self.dtype)
        return sparse.csr_array(
            (values.ravel(), places.ravel(), count * np.arange(len(wanted) + 1)), (len(wanted), self.k)
        )


KINDS: dict[str, type[RandomMatrix]] = {"gaussian": GaussianMatrix, "sparse": SparseMatrix}


@result("linalg.Projection")
class Projection(Labelled):
    """The rows of A times a random matrix, which keeps squared lengths in expectation.

    `distortion` is the largest relative change of a squared distance among `pairs` sampled pairs of rows,
    or NaN without any. `guarantee` is the Johnson-Lindenstrauss bound on it for this k, proved for the
    Gaussian kind, or None if k is too small for one. `eps` is the bound that was asked for.
    """

    k: int
    eps: float | None
    distortion: float
    guarantee: float | None
    pairs: int
    kind: str
    seed: int
    width: int = hidden()
    dtype: str = hidden()
    columns: list[str] | None = hidden()
    first_entry: float = hidden()
    changes: Floats = hidden()

    @per_row("component", always_kept=True)
    def array(self) -> RowMap:
        """The projected rows."""
        return self._projecting(np.dtype(self.dtype))

    def transform(self, A: Data, missing: Missing = "error") -> da.Array:
        """The same projection of other rows, lazily."""
        return self._applied(A).lazily(missing)

    def _applied(self, data: Data) -> Application:
        table = self._matching(data, self.columns, self.width)
        return Application("array", table, self._projecting(table.dtype))

    def _charts(self) -> list[Chart]:
        marks = {"guarantee": [-self.guarantee, self.guarantee]} if self.guarantee else {}
        return [
            Histogram("Distortion", "relative change in squared distance", "pairs", self.changes, marks),
            *draw_rows(self, "array", "dimension"),
        ]

    def _projecting(self, dtype: np.dtype[Any]) -> RowMap:
        if _first_entry(self.kind, self.seed, self.k) != self.first_entry:
            raise StoreError(
                "This NumPy draws other numbers from the projection's seed than the one that ran the job. "
                "Install that version, or project all the rows again."
            )
        return RowMap(KINDS[self.kind](self.seed, self.width, self.k, dtype), (self.k,), dtype)


@operation
def project(
    A: Data,
    k: int | None = None,
    eps: float | None = None,
    kind: Literal["gaussian", "sparse"] = "gaussian",
    *,
    seed: int = 0,
    **job: Unpack[TallOptions],
) -> Plan[Projection]:
    """Project the rows of A at random to fewer dimensions, nearly keeping their distances.

    Args:
        A: The data, one point in each row.
        k: The number of dimensions.
        eps: In place of k: keep squared distances within 1 ± eps, by the Johnson-Lindenstrauss bound.
        kind: The kind of random matrix. "sparse" is much quicker on sparse data of very many columns.
        seed: The seed of the random matrix.
    """
    table = read(A)
    # With eps it depends on the rows, which text and filters tell only once they are read.
    dimension = partial(_dimension, k=k, eps=eps)
    if eps is None or k is not None or not (table.pending or table.filters):
        dimension(table, table.outline().rows)
    return Plan(
        lambda run, a: _projection(run, a, dimension(a, run.count_rows(a)), eps, kind, seed),
        [table],
        cost=lambda a: _cost(a, dimension(a, a.rows)),
    )


def _cost(a: Table, k: int) -> Cost:
    """Measuring reads next to nothing. The pass is that of writing the array."""
    rows = a.longest_block if a.sparse else batch_rows(a.width)
    return Cost((0, 0), 24 * min(a.width * k, MOST_HELD_ENTRIES) + 24 * rows * k, 0, a.dtype.itemsize * k)


def _projection(run: Run, a: Table, k: int, eps: float | None, kind: str, seed: int) -> Projection:
    random = run.rng("sampled blocks")
    # Most blocks may have no row that passes a filter.
    starts = {
        a.bounds[index] for index in random.permutation(a.blocks)[: None if a.filters else _SAMPLED_BLOCKS]
    }
    measure = partial(_changes, KINDS[kind](seed, a.width, k, a.dtype), starts)
    changes = run.fold("measure", a, measure, np.append)
    return Projection(
        k=k,
        eps=eps,
        distortion=float(np.abs(changes).max()) if len(changes) else np.nan,
        guarantee=_guarantee(run.count_rows(a), k),
        pairs=len(changes),
        kind=kind,
        seed=seed,
        width=a.width,
        dtype=a.dtype.name,
        columns=a.given_names,
        first_entry=_first_entry(kind, seed, k),
        changes=changes,
    )


def _dimension(a: Table, rows: int, k: int | None, eps: float | None) -> int:
    if (k is None) == (eps is None):
        raise InputError("Pass either k, the number of dimensions, or eps, the distortion to stay within.")
    k = whole_number("k", k) if eps is None else jl_dimension(max(rows, 2), eps)
    if eps is not None and k > a.width:
        raise InputError(
            f"To guarantee eps={eps} for {rows:,} rows takes {k:,} dimensions, but {a.label} has only "
            f"{a.width:,} columns. Pass a larger eps, or choose k and look at the measured distortion."
        )
    if k > _MOST_DIMENSIONS:
        raise InputError(f"{k:,} dimensions are past the limit of {_MOST_DIMENSIONS:,}. Ask for fewer.")
    return k


def _guarantee(rows: int, k: int) -> float | None:
    """The least eps for which k is enough: the root in (0, 1) of eps²/2 - eps³/3 = 4 ln n / k."""
    share = 24 * math.log(max(rows, 2)) / k
    return 0.5 - math.sin(math.asin(1 - 2 * share) / 3) if share < 1 else None


def _first_entry(kind: str, seed: int, k: int) -> float:
    return float(dense(KINDS[kind](seed, 1, k, np.dtype(np.float64)).rows(np.arange(1)))[0, 0])


def _changes(matrix: RandomMatrix, starts: set[int], block: Block) -> Floats:
    """‖f(x) - f(y)‖² / ‖x - y‖² - 1 for pairs of distinct rows in the block's first batch."""
    batch = next(block.batches(), None) if block.start in starts else None
    if batch is None:
        return np.zeros(0)
    rows = batch[stream(matrix.seed, "sampled rows", block.start).permutation(batch.shape[0])[:_SAMPLED_ROWS]]
    projected, rows = matrix(rows).astype(np.float64), rows.astype(np.float64)
    ratios = [np.zeros(0)]
    for gap in range(1, min(_PARTNERS + 1, len(projected))):
        before, after = _lengths(rows[gap:] - rows[:-gap]), _lengths(projected[gap:] - projected[:-gap])
        ratios.append(after[before > 0] / before[before > 0])
    return np.concatenate(ratios) ** 2 - 1


def _lengths(rows: Batch) -> Floats:
    return np.asarray(np.sqrt(rows.power(2).sum(axis=1))) if sparse.issparse(rows) else column_norms(rows.T)
