"""Kinds of parameter, each a smooth one-to-one map from free real coordinates.

Here, as everywhere inside the sampler, an array has one row a coordinate and one column a chain, so that
the long axis is the contiguous one. `xp` is NumPy or `jax.numpy`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Protocol, runtime_checkable

import numpy as np

from tallgrass.errors import InputError

# A NumPy or JAX array.
Array = Any


@runtime_checkable
class Constraint(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def size(self) -> int:
        """The number of free coordinates."""

    def constrain(self, xp: Any, free: Array) -> Array:
        """The values, flattened to rows."""

    def log_jacobian(self, xp: Any, free: Array) -> Array: ...

    def pull_back(self, xp: Any, free: Array, value: Array, grad: Array) -> Array:
        """The gradient of (density + log Jacobian) in the free coordinates, from that in the values."""

    def unconstrain(self, value: Array) -> Array:
        """The inverse of `constrain`; not finite where the value breaks the constraint."""


@dataclass(frozen=True)
class Real:
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def constrain(self, xp: Any, free: Array) -> Array:
        return free

    def log_jacobian(self, xp: Any, free: Array) -> Array:
        return 0.0

    def pull_back(self, xp: Any, free: Array, value: Array, grad: Array) -> Array:
        return grad

    def unconstrain(self, value: Array) -> Array:
        return value


@dataclass(frozen=True)
class Integer(Real):
    """Whole numbers, which positions hold as floats."""

    low: int
    high: int


@dataclass(frozen=True)
class Positive:
    """x = exp(u)."""

    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def constrain(self, xp: Any, free: Array) -> Array:
        return xp.exp(free)

    def log_jacobian(self, xp: Any, free: Array) -> Array:
        return free.sum(axis=0)

    def pull_back(self, xp: Any, free: Array, value: Array, grad: Array) -> Array:
        return grad * value + 1

    def unconstrain(self, value: Array) -> Array:
        return np.log(value)


@dataclass(frozen=True)
class Interval:
    """x = low + (high - low) / (1 + exp(-u))."""

    low: float
    high: float
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def constrain(self, xp: Any, free: Array) -> Array:
        # Measured from the nearer end, so that no digits are lost beside either.
        gap = (self.high - self.low) / (1 + xp.exp(xp.abs(free)))
        return xp.where(free < 0, self.low + gap, self.high - gap)

    def log_jacobian(self, xp: Any, free: Array) -> Array:
        far = xp.abs(free)
        return (math.log(self.high - self.low) - far - 2 * xp.log1p(xp.exp(-far))).sum(axis=0)

    def pull_back(self, xp: Any, free: Array, value: Array, grad: Array) -> Array:
        gradient = (value - self.low) * (self.high - value) / (self.high - self.low)
        return grad * gradient - xp.tanh(free / 2)

    def unconstrain(self, value: Array) -> Array:
        return np.log(value - self.low) - np.log(self.high - value)


@dataclass(frozen=True)
class Simplex:
    """x = softmax(u, 0), whose Jacobian determinant is the product of all the x."""

    shape: tuple[int]

    @property
    def size(self) -> int:
        return self.shape[0] - 1

    def _log_values(self, xp: Any, free: Array) -> Array:
        logits = xp.concatenate([free, xp.zeros_like(free[:1])])
        logits = logits - logits.max(axis=0)
        return logits - xp.log(xp.exp(logits).sum(axis=0))

    def constrain(self, xp: Any, free: Array) -> Array:
        return xp.exp(self._log_values(xp, free))

    def log_jacobian(self, xp: Any, free: Array) -> Array:
        return self._log_values(xp, free).sum(axis=0)

    def pull_back(self, xp: Any, free: Array, value: Array, grad: Array) -> Array:
        by_log_value = grad * value + 1
        return (by_log_value - value * by_log_value.sum(axis=0))[:-1]

    def unconstrain(self, value: Array) -> Array:
        valid = (np.abs(value.sum(axis=0) - 1) < 1e-6) & (value > 0).all(axis=0)
        return np.where(valid, np.log(value[:-1] / value[-1]), np.nan)


@dataclass(frozen=True)
class Ordered:
    """x[0] = u[0], and x[i] = x[i - 1] + exp(u[i])."""

    shape: tuple[int]

    @property
    def size(self) -> int:
        return self.shape[0]

    def constrain(self, xp: Any, free: Array) -> Array:
        return xp.cumsum(xp.concatenate([free[:1], xp.exp(free[1:])]), axis=0)

    def log_jacobian(self, xp: Any, free: Array) -> Array:
        return free[1:].sum(axis=0)

    def pull_back(self, xp: Any, free: Array, value: Array, grad: Array) -> Array:
        onward = xp.cumsum(grad[::-1], axis=0)[::-1]
        return xp.concatenate([onward[:1], onward[1:] * xp.exp(free[1:]) + 1])

    def unconstrain(self, value: Array) -> Array:
        return np.concatenate([value[:1], np.log(np.diff(value, axis=0))])


def real(shape: int | Sequence[int] = ()) -> Constraint:
    """A parameter that may be any real number, or an array of them."""
    return Real(_shape(shape))


def positive(shape: int | Sequence[int] = ()) -> Constraint:
    """A parameter above zero, or an array of them."""
    return Positive(_shape(shape))


def interval(low: float, high: float, shape: int | Sequence[int] = ()) -> Constraint:
    """A parameter between two finite bounds, or an array of them."""
    if np.ndim(low) or np.ndim(high) or not -math.inf < low < high < math.inf:
        raise InputError(
            f"An interval needs two finite numbers with low < high, not {low} and {high}. "
            "For a single bound, use positive() and shift it in the density."
        )
    return Interval(float(low), float(high), _shape(shape))


def integer(low: int, high: int, shape: int | Sequence[int] = ()) -> Constraint:
    """A whole number from low to high, both included, or an array of them."""
    if not (isinstance(low, Integral) and isinstance(high, Integral) and -(2**52) < low <= high < 2**52):
        raise InputError(f"integer needs two whole numbers with low <= high, not {low!r} and {high!r}.")
    return Integer(_shape(shape), int(low), int(high))


def simplex(n: int) -> Constraint:
    """A vector of n positive numbers that sum to 1."""
    return Simplex((_length("simplex", n, least=2),))


def ordered(n: int) -> Constraint:
    """A vector of n increasing numbers."""
    return Ordered((_length("ordered", n, least=1),))


def _shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    lengths: Sequence[Any] = shape if isinstance(shape, tuple | list) else (shape,)
    if not all(isinstance(length, Integral) and int(length) >= 1 for length in lengths):
        raise InputError(
            f"A parameter's shape is a whole number of 1 or more, or a tuple of them: {shape!r}."
        )
    return tuple(int(length) for length in lengths)


def _length(kind: str, n: Any, least: int) -> int:
    if not isinstance(n, Integral) or int(n) < least:
        raise InputError(f"{kind}(n) needs a whole number n of {least} or more, not {n!r}.")
    return int(n)
