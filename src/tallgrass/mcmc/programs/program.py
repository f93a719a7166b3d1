"""What the sampler needs of a model that was written in another library."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from tallgrass.errors import InputError
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.layout import Variable

# Each variable's values, with leading axes for chains and draws.
Draws = Mapping[str, Array]


# The keyword of the mask of real rows, for a model that has no mask of its own.
REAL_ROWS = "real rows"


class Observed(NamedTuple):
    values: Array
    dims: tuple[str | None, ...]


class Program(Protocol):
    """A point is `size` free coordinates. `variables` are the `latent` and the deterministic ones.

    The starts are spread about `centre`. A program that is not `in_jax` computes in NumPy, and may have a
    `grad`. One that is may have such a twin, which `at_home` gives.
    """

    size: int
    centre: Array
    in_jax: bool
    grad: Callable[[Array], Array] | None
    at_home: "Callable[[], Program] | None"
    latent: list[str]
    variables: dict[str, Variable]
    observed: dict[str, Observed]
    coords: dict[str, Array]

    def logp(self, point: Array, /, **data: Array) -> Array:
        """With the Jacobian. Only a program that was made for data of some shapes takes `data`."""

    def values(self, point: Array, /, **data: Array) -> list[Array]:
        """The variables at a point."""

    def unconstrain(self, init: Mapping[str, Any]) -> Array:
        """The point with these values of some latent variables."""

    def functions(self) -> tuple[Any, ...]:
        """The user's own, which a worker has to have."""

    def log_likelihood(self, draws: Draws) -> Draws:
        """Of each observation."""

    def predict(self, draws: Draws, seed: int) -> Draws:
        """A new value of each observed variable."""


def split(point: Array, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
    pieces, start = {}, 0
    for name, shape in shapes.items():
        pieces[name] = point[start : (start := start + math.prod(shape))].reshape(shape)
    return pieces


def along_rows(mask: Array, shape: tuple[int, ...]) -> Array:
    """The mask of the terms of a density that have this shape: along their first axis of its length."""
    if len(mask) not in shape:
        return True
    return mask.reshape(-1, *[1] * (len(shape) - 1 - shape.index(len(mask))))


def require_continuous(latent: Iterable[str], discrete: Iterable[str]) -> None:
    for name in discrete:
        raise InputError(
            f'"{name}" is a discrete unknown, and has no gradient. Sum it out of the model, '
            "or sample it with tg.gibbs or tg.run_chains."
        )
    if not list(latent):
        raise InputError("The model has no unknowns, so there is nothing to sample.")
