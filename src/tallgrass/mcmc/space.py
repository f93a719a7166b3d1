"""A model's parameters laid end to end, as one vector of free coordinates for each chain."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise, product, zip_longest
from typing import Any

import numpy as np

from tallgrass.errors import InputError
from tallgrass.mcmc.constraints import Array, Constraint


class Space:
    """Maps positions, (size, chains), to and from what the user's functions take and return."""

    def __init__(self, params: Mapping[str, Constraint]) -> None:
        self.params = params
        ends = list(accumulate((kind.size for kind in params.values()), initial=0))
        self.size = ends[-1]
        self._parts = [
            (kind, slice(*span)) for kind, span in zip(params.values(), pairwise(ends), strict=True)
        ]

    def constrain(self, xp: Any, position: Array) -> list[Array]:
        """Each parameter's values, flattened to rows."""
        return [kind.constrain(xp, position[rows]) for kind, rows in self._parts]

    def arguments(self, values: Sequence[Array]) -> list[Array]:
        """Views of the values with the chain axis first, as the user sees them."""
        return [
            value.T.reshape(-1, *kind.shape) for (kind, _), value in zip(self._parts, values, strict=True)
        ]

    def values(self, position: Array, names: Sequence[str]) -> list[Array]:
        found = dict(zip(self.params, self.arguments(self.constrain(np, position)), strict=True))
        return [found[name] for name in names]

    def log_jacobian(self, xp: Any, position: Array) -> Array:
        return sum(kind.log_jacobian(xp, position[rows]) for kind, rows in self._parts)

    def pull_back(self, xp: Any, position: Array, values: Sequence[Array], grads: Sequence[Array]) -> Array:
        """The gradient in the free coordinates, Jacobian included, from the user's gradients."""
        pieces = [
            kind.pull_back(xp, position[rows], value, grad.reshape(len(grad), -1).T)
            for (kind, rows), value, grad in zip(self._parts, values, grads, strict=True)
        ]
        return pieces[0] if len(pieces) == 1 else xp.concatenate(pieces)

    def coordinate_names(self) -> list[str]:
        """A name for each free coordinate: that of the scalar that it moves most directly."""
        return [
            label
            for name, kind in self.params.items()
            for label in scalar_names(name, kind.shape)[: kind.size]
        ]

    def unconstrain(self, init: Any) -> Array:
        """Positions for the user's `init`: one point, or several along a leading axis."""
        if not isinstance(init, Mapping):
            if len(self.params) > 1:
                raise InputError(f"init must be a dict with a value for each of {', '.join(self.params)}.")
            init = dict.fromkeys(self.params, init)
        if set(init) != set(self.params):
            raise InputError(f"init names {list(init)}, but the parameters are {list(self.params)}.")
        pieces = [_unconstrain(name, kind, init[name]) for name, kind in self.params.items()]
        counts = {piece.shape[1] for piece in pieces}
        if len(counts - {1}) > 1:
            raise InputError(f"init gives its parameters different numbers of points: {sorted(counts)}.")
        return np.concatenate([np.broadcast_to(piece, (len(piece), max(counts))) for piece in pieces])


def scalar_names(name: str, shape: tuple[int, ...], labels: Sequence[Array | None] = ()) -> list[str]:
    """ "mu" for a scalar; "z[0]", "z[1]" and so on for an array, or "z[north]" along an axis with labels."""
    axes = [range(size) if each is None else each.tolist() for size, each in zip_longest(shape, labels)]
    return [f"{name}[{', '.join(map(str, index))}]" for index in product(*axes)] if shape else [name]


def _unconstrain(name: str, kind: Constraint, given: Any) -> Array:
    value = np.asarray(given)
    if value.dtype.kind not in "iuf":
        raise InputError(f'init for "{name}" must be real numbers, not {value.dtype}.')
    if value.ndim == 0:
        value = np.broadcast_to(value, kind.shape)
    if kind.shape not in (value.shape, value.shape[1:]) or value.size == 0:
        raise InputError(
            f'init for "{name}" has shape {value.shape}. Give one point of shape {kind.shape}, '
            "or several along a leading axis."
        )
    with np.errstate(all="ignore"):
        free = kind.unconstrain(value.astype(float).reshape(-1, math.prod(kind.shape)).T)
    if not np.isfinite(free).all():
        raise InputError(f'init for "{name}" must be finite and strictly inside its constraint, {kind}.')
    return free
