"""Products with the random effects' columns: Z₁ of the main grouping, and Z₂ of the others.

Effects are arrays of levels by terms by columns. Those of the others are stacked as rows of one matrix.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from tallgrass.linalg.core.products import in_lanes
from tallgrass.linalg.core.small import Floats, stack_rows
from tallgrass.stats.effects.cells import Cells
from tallgrass.stats.mixed import loops


class Products:
    """`shapes` has the levels and the terms of each of the others. Without any, there are no `cells`.

    `gains` and `keeps` have a matrix for each main level: V₁⁻¹ = I - Z₁ gains Z₁ᵀ, and Z₁ᵀV₁⁻¹ = keeps Z₁ᵀ.
    """

    def __init__(self, cells: Cells | None, shapes: list[Any], gains: Floats, keeps: Floats) -> None:
        self._cells, self._gains, self._keeps = cells, gains, keeps
        places, self.size, levels = [], 0, 0
        for at, (count, terms) in enumerate(shapes):
            places += [(at, self.size - terms * levels + term, terms) for term in range(terms)]
            self.size, levels = self.size + count * terms, levels + count
        self._places = np.array(places)

    def multiply(self, x: Floats, shifts: Floats | None = None) -> Floats:
        """Z₂ᵀV₁⁻¹Z₂ x - Z₂ᵀZ₁ shifts."""
        by_level = self._gains if shifts is None else np.concatenate([self._gains, shifts], axis=2)
        return self._over_parts("multiply", _Part.multiply, x, by_level) if self.size else x

    def couple(self, x: Floats) -> Any:
        """Z₁ᵀZ₂ x."""
        return self._over_parts("couple", _Part.couple, x, self._gains, stack_rows) if self.size else 0.0

    def form_schur(self) -> Floats:
        """Z₂ᵀV₁⁻¹Z₂, dense."""
        return self._over_parts("eliminate", _Part.form_schur, self.size, self._gains)

    def sum_coupled(self, middle: Floats) -> Floats:
        """The sum over the main levels of B middle Bᵀ, where B is a level's rows of Z₁ᵀV₁⁻¹Z₂."""
        return self._over_parts("trace", _Part.sum_coupled, middle, self._keeps)

    def sum_probed(self, left: Floats, right: Floats) -> Floats:
        """The same for each pair of columns, with left rightᵀ in the middle."""
        return self._over_parts("trace", _Part.sum_probed, np.hstack([left, right]), self._keeps)

    def _over_parts(
        self, name: str, method: Callable[..., Floats], operand: Any, by_level: Floats, merge: Any = np.add
    ) -> Floats:
        assert self._cells is not None
        function = partial(_call_on_part, method, self._places, operand)
        return np.asarray(self._cells.over_parts(name, function, by_level, merge, by_level=True))


class _Part(NamedTuple):
    """Some main levels' rows, as `loops.eliminate` takes them, with a matrix for each level."""

    ends: Any
    cells: Any
    values: Floats
    places: Any
    by_level: Floats

    def multiply(self, x: Floats) -> Floats:
        size, width = self.by_level.shape[1], x.shape[1]
        gains, shifts, none = (
            self.by_level[..., :size].copy(),
            flatten(self.by_level[..., size:]),
            in_lanes(0, width),
        )
        shifts, products = (
            in_lanes(len(shifts), width, shifts) if shifts.size else none,
            in_lanes(len(x), width),
        )
        loops.eliminate(*self[:4], in_lanes(len(x), width, x), gains, shifts, none, products)
        return np.ascontiguousarray(products[:, :width])

    def couple(self, x: Floats) -> Floats:
        (count, size, _), width = self.by_level.shape, x.shape[1]
        sums, none = in_lanes(count * size, width), in_lanes(0, width)
        loops.eliminate(*self[:4], in_lanes(len(x), width, x), np.zeros((0, size, size)), none, sums, none)
        return np.ascontiguousarray(sums[:, :width]).reshape(count, size, width)

    def sum_probed(self, both: Floats) -> Floats:
        return pair_columns(*np.split(times(self.by_level, self.couple(both)), 2, axis=2))

    def form_schur(self, width: int) -> Floats:
        others, coupling, gained = self._form_matrices(width)
        return np.asarray((others.T.tocsr() @ others).toarray() - (coupling.T.tocsr() @ gained).toarray())

    def sum_coupled(self, middle: Floats) -> Floats:
        kept, size = self._form_matrices(len(middle))[2], self.by_level.shape[1]
        terms = [kept[at::size] for at in range(size)]
        return np.array(
            [[np.vdot(middle, (one.T.tocsr() @ other).toarray()) for other in terms] for one in terms]
        )

    def _form_matrices(self, width: int) -> tuple[Any, Any, Any]:
        """As sparse ones: Z₂, Z₁ᵀZ₂, and that with each level's rows times its matrix."""
        (count, size, _), rows = self.by_level.shape, slice(self.ends[0], self.ends[-1])
        cells, (effects, starts, strides) = self.cells[rows], self.places.T
        shape = len(self.cells), size + len(effects)
        values = self.values.reshape(shape)[rows] if len(self.values) else np.ones((len(cells), shape[1]))

        def form(entries: Floats, columns: Any, width: int) -> Any:
            firsts = np.arange(len(cells) + 1) * entries.shape[1]
            return sparse.csr_array((entries.ravel(), columns.ravel(), firsts), (len(cells), width))

        levels = np.repeat(np.arange(count), np.diff(self.ends))[:, None]
        others = form(values[:, size:], starts + strides * cells[:, effects], width)
        coupling = form(values[:, :size], levels * size + np.arange(size), count * size).T.tocsr() @ others
        blocks = sparse.bsr_array((self.by_level, np.arange(count), np.arange(count + 1)))
        return others, coupling, blocks.tocsr() @ coupling


def _call_on_part(
    method: Callable[..., Floats],
    places: Any,
    operand: Any,
    ends: Any,
    cells: Any,
    values: Floats,
    by_level: Floats,
) -> Floats:
    return method(_Part(ends, cells, values, places, by_level), operand)


def times(matrices: Floats, x: Floats) -> Floats:
    """For millions of levels with one term, NumPy's routines for matrices take many times as long."""
    return matrices * x if matrices.shape[-1] == 1 else matrices @ x


def flatten(effects: Floats) -> Floats:
    return effects.reshape(effects.shape[0] * effects.shape[1], effects.shape[2])


def pair_columns(left: Floats, right: Floats) -> Floats:
    """For each column, the symmetric part of the sum over the levels of left rightᵀ."""
    sums = np.einsum("iar,ibr->rab", left, right)
    return np.ascontiguousarray((sums + sums.mT) / 2)
