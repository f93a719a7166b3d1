"""Where the cells of a row lie, and which cell of one grid is which of another."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tallgrass.errors import InputError
from tallgrass.hashes import hash_json
from tallgrass.store.records import record


@record("data.Coordinate")
class Coordinate(NamedTuple):
    """Its values are numbers or text, along these axes of a grid."""

    name: str
    axes: tuple[int, ...]
    values: NDArray[Any]


@record("data.Grid")
class Grid(NamedTuple):
    """The shape of a row. A labelled array names its `dims`, and may have coordinates, with attributes."""

    shape: tuple[int, ...]
    dims: tuple[str, ...] | None = None
    coords: tuple[Coordinate, ...] = ()
    attributes: dict[str, dict[str, str]] | None = None

    def cell_name(self, cell: int) -> str:
        """By its coordinates, or else by its position along each axis."""
        position = np.unravel_index(cell, self.shape)
        labels = {name: values[tuple(position[axis] for axis in axes)] for name, axes, values in self.coords}
        for axis, at in enumerate(position):
            if not any(axis in each.axes for each in self.coords):
                labels[self.dims[axis] if self.dims else f"axis {axis + 1}"] = at
        return ", ".join(
            f"{name}={each:g}" if isinstance(each, np.floating) else f"{name}={each}"
            for name, each in labels.items()
        )

    def digest(self) -> str:
        return hash_json(
            [self.dims, [(name, axes, repr(values.tolist())) for name, axes, values in self.coords]]
        )

    def places_in(self, other: "Grid", whose: str) -> tuple[int, ...] | None:
        """Where each of these cells is in the other grid; None if in its own place. `whose` names both."""
        axes = list(range(len(other.shape)))
        if self.dims and other.dims:
            axes = _paired(self.dims, other.dims)
        if self.shape != tuple(other.shape[axis] for axis in axes):
            raise _unlike(whose, f"their rows have the shapes {self._sizes()} and {other._sizes()}")
        places = np.arange(np.prod(other.shape)).reshape(other.shape).transpose(axes)
        for axis, theirs in enumerate(axes):
            one, another = self._labels(axis), other._labels(theirs)
            if one is not None and another is not None and not _same(one.values, another.values):
                order = np.argsort(another.values)[np.argsort(np.argsort(one.values))]
                if not _same(one.values, another.values[order]) or len(np.unique(one.values)) < len(order):
                    raise _unlike(whose, f'their values of "{one.name}" differ')
                places = places.take(order, axis)
        flat, further = places.ravel(), {each.name: each for each in other.coords}
        for one in self.coords:
            if one.name in further and not _same(self._spread(one), other._spread(further[one.name])[flat]):
                raise _unlike(whose, f'their values of "{one.name}" differ')
        return None if (np.diff(flat) == 1).all() else tuple(flat.tolist())

    def _labels(self, axis: int) -> Coordinate | None:
        return next((each for each in self.coords if self.dims and each.name == self.dims[axis]), None)

    def _spread(self, coordinate: Coordinate) -> NDArray[Any]:
        """Its value at each cell."""
        shape = [size if axis in coordinate.axes else 1 for axis, size in enumerate(self.shape)]
        return np.broadcast_to(coordinate.values.reshape(shape), self.shape).ravel()

    def _sizes(self) -> object:
        return dict(zip(self.dims, self.shape, strict=True)) if self.dims else self.shape


def _paired(dims: tuple[str, ...], others: tuple[str, ...]) -> list[int]:
    """By name, and then in order, as lat and latitude."""
    if len(dims) != len(others):
        return list(range(len(others)))
    rest = (axis for axis, name in enumerate(others) if name not in dims)
    return [others.index(name) if name in others else next(rest) for name in dims]


def _same(one: NDArray[Any], other: NDArray[Any]) -> bool:
    """A coordinate may have been kept in float32."""
    if one.dtype.kind not in "iuf" or other.dtype.kind not in "iuf":
        return bool(np.array_equal(one.astype(str), other.astype(str)))
    if np.array_equal(one, other, equal_nan=True):
        return True
    spacing = np.nanmin(np.diff(np.unique(one).astype(float)), initial=np.inf)
    slack = min(float(np.nanmax(np.abs(one), initial=0)) * 2e-7, float(spacing) / 4)
    return bool(np.allclose(one, other, rtol=0, atol=slack, equal_nan=True))


def _unlike(whose: str, cause: str) -> InputError:
    return InputError(f"{whose} are on different grids: {cause}. Put them on one grid first.")
