"""The passes over a mixed model's rows. Its columns are whitened first, so that their units don't matter."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag

from tallgrass.data.block import Block
from tallgrass.data.table import Table
from tallgrass.engine.plan import MemoryRequired
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.small import Floats, norm, upper_factor
from tallgrass.linalg.core.summarize import check_summary
from tallgrass.linalg.core.summary import Summary
from tallgrass.stats.effects import cells as sorting
from tallgrass.stats.effects.levels import LevelCounts, find_id_columns, find_levels
from tallgrass.stats.effects.loops import add_to_levels
from tallgrass.stats.mixed.formula import Predictors, RandomTerms
from tallgrass.stats.regression.linear_fit import LinearFit, choose_factor, solve
from tallgrass.stats.regression.problem import Problem, Rows, join_for_levels, sum_rows


class Whitening(NamedTuple):
    """Least-squares fits of the response, whose whitened columns stand in for those given.

    The `fixed` ones are orthonormal, and so is the response less its fit, over `unit`. Those of each
    grouping's `blocks` have a mean square of 1.
    """

    layout: RandomTerms
    fixed: LinearFit
    unit: float
    blocks: list[list[LinearFit]]
    rows: int
    log_weights: float

    def find_loadings(self, grouping: int) -> Floats:
        """From a level's effects on the whitened columns and response, to those on the ones given."""
        blocks = (each.find_loadings() for each in self.blocks[grouping])
        return np.asarray(self.unit * np.sqrt(self.rows) * block_diag(*blocks))

    def read(self, rows: Rows, order: list[int]) -> tuple[Floats, list[Floats]]:
        """[X | y], and Z for each grouping in that order: transposed, and times the roots of the weights."""
        roots = 1.0 if rows.weights is None else np.sqrt(rows.weights)

        def whiten(fit: LinearFit, own: Predictors) -> Floats:
            return fit.whiten(fit.centre(rows.values[:, own.columns])).T * roots

        fixed = self.layout.fixed
        residuals = self.fixed.centre(rows.values[:, [*fixed.columns, -1]]) @ self.fixed.to_residuals
        random = [np.vstack(list(map(whiten, self.blocks[at], self.layout.blocks[at]))) for at in order]
        data = np.vstack([whiten(self.fixed, fixed), residuals.T * roots / self.unit])
        return data, [np.sqrt(self.rows) * each for each in random]


class CrossProducts(NamedTuple):
    """For each grouping in the `order` of the `levels`, and each level: ZᵀZ, and Zᵀ[X | y].

    `cells` has the rows of Z, unless there is one grouping.
    """

    whitening: Whitening
    levels: LevelCounts
    grams: list[Floats]
    products: list[Floats]
    cells: sorting.Cells | None


@contextmanager
def sum_levels(run: Run, table: Table, layout: RandomTerms) -> Iterator[CrossProducts]:
    ids = find_id_columns(layout.observations, layout.groupings)
    levels = find_levels(run, table, layout.observations, ids, False, 0)
    whitening, coding = _find_whitening(run, table, layout), levels.make_coding(ids, None)
    problem, order = Problem(layout.observations, layout.offsets, coding=coding), levels.order
    shapes = [(len(levels.counts[at]), len(layout.name_terms(at))) for at in order]
    for at, (count, size) in zip(order, shapes, strict=True):
        if count < 2 or count * size >= whitening.rows:
            raise InputError(
                f"{layout.names[at]} has {count * size:,} random effects in {count:,} levels, for "
                f"{whitening.rows:,} rows. A variance needs two levels, and fewer effects than rows."
            )
    size = sum(8 * count * own * (own + whitening.fixed.rank + 2) for count, own in shapes)
    purpose = f"The sums of {coding.ends[-1]:,} levels"
    run.require_memory(MemoryRequired(4 * size, purpose, "use fewer columns", 12 * size))
    has_values = layout.observations.roles.weighted or any(
        each != [Predictors([], True)] for each in layout.blocks
    )
    numbers = len(order) + 2 * has_values * sum(own for _, own in shapes)
    holds = len(order) > 1 and table.rows * numbers <= sorting.MOST_HELD_CODES
    reading = _Reading(problem, whitening, order, shapes, has_values)
    joined = join_for_levels(table, coding.ends[-1], size)
    sums, pieces = run.fold("sum levels", joined, partial(reading.sum_block, holds), _merge)
    by_level = [each.transpose(1, 0, 2)[..., 1:] for each in sums]
    grams = [np.ascontiguousarray(each[..., : each.shape[1]]) for each in by_level]
    products = [np.ascontiguousarray(each[..., each.shape[1] :]) for each in by_level]
    del sums, by_level
    with sorting.sort_cells(run, table, coding, pieces if holds else reading.read_cells, numbers) as cells:
        yield CrossProducts(whitening, levels, grams, products, cells)


def _find_whitening(run: Run, table: Table, layout: RandomTerms) -> Whitening:
    observations = layout.observations
    sums = sum_rows(run, table, Problem(observations, layout.offsets))
    summary, sort_keys = check_summary(table, sums.summary), observations.design.find_sort_keys()
    norms = summary.norms() * np.delete(observations.find_cutoff_factors(table), layout.offsets)

    def select(own: Predictors) -> Summary:
        columns = [*own.columns, -1]
        r = upper_factor(summary.r[:, columns])
        return Summary(summary.rows, summary.origin[columns], summary.offset[columns], r)

    def fit(own: Predictors) -> LinearFit:
        return solve(select(own), own.intercept, 0.0, norms[own.columns], sort_keys[own.columns])

    fixed = fit(layout.fixed)
    unit = norm(choose_factor(select(layout.fixed), layout.fixed.intercept) @ fixed.to_residuals)
    if not unit > 1e-13 * norms[-1]:
        raise InputError("The fixed effects fit the response exactly, so no variance is left to divide.")
    blocks = [list(map(fit, each)) for each in layout.blocks]
    for name, fits, owns in zip(layout.names, blocks, layout.blocks, strict=True):
        for found, own in zip(fits, owns, strict=True):
            for at in sorted({*range(len(own.columns))} - {*found.kept}):
                term = observations.design.names()[own.columns[at]]
                raise InputError(f"In the random term of {name}, {term} depends on the others. Leave it out.")
    return Whitening(layout, fixed, unit, blocks, sums.rows, sums.log_weights)


class _Reading(NamedTuple):
    """`shapes` has each grouping's levels and columns. Cells need no values where all are 1."""

    problem: Problem
    whitening: Whitening
    order: list[int]
    shapes: list[tuple[int, int]]
    has_values: bool

    def sum_block(self, holds_cells: bool, block: Block) -> tuple[list[Floats], list[sorting.Piece]]:
        assert self.problem.coding is not None
        width, pieces = self.whitening.fixed.rank + 2, []
        sums: list[Floats] = [np.zeros((size, count, size + width)) for count, size in self.shapes]
        for rows in self.problem.read_block(block):
            data, random = self.whitening.read(rows, self.order)
            spans = pairwise(self.problem.coding.ends)
            for codes, (first, _), z, by_column in zip(rows.codes, spans, random, sums, strict=True):
                own, columns = codes[None] - np.int32(first), np.ascontiguousarray(np.vstack([z, data]))
                for values, totals in zip(columns, by_column, strict=False):
                    add_to_levels(own, columns, values, totals)
            pieces += [self._make_piece(rows, random)] if holds_cells else []
        return sums, [sorting.join_pieces(pieces)] if pieces else []

    def read_cells(self, block: Block) -> Iterator[sorting.Piece]:
        for rows in self.problem.read_block(block):
            yield self._make_piece(rows, self.whitening.read(rows, self.order)[1] if self.has_values else [])

    def _make_piece(self, rows: Rows, random: list[Floats]) -> sorting.Piece:
        return rows.codes, np.ascontiguousarray(np.vstack(random)) if self.has_values else np.zeros(0)


def _merge(a: tuple[list[Floats], Any], b: tuple[list[Floats], Any]) -> tuple[list[Floats], Any]:
    return list(map(np.add, a[0], b[0])), a[1] + b[1]
