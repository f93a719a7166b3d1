"""What the sampler needs of a model, however it was written."""

import copy
import importlib.util
import inspect
import math
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from tallgrass.errors import InputError, missing_extra
from tallgrass.mcmc.constraints import Array, Constraint
from tallgrass.mcmc.layout import Variable, check_name
from tallgrass.mcmc.space import Space, scalar_names

# Each variable's values, with leading axes for chains and draws.
Draws = Mapping[str, Array]
Dataset = Mapping[str, Any]

# The keyword that is true for a padded data set's real rows: the user's, and ours for a model without it.
MASK, REAL_ROWS = "mask", "real rows"


class Observed(NamedTuple):
    values: Array
    dims: tuple[str | None, ...]


class Adapter:
    """A log density over `params`. A library's model has one, its vector of unconstrained coordinates.

    Attributes:
        logp, grad: They take the parameters, of one point unless `vectorized`, and any `data` as keywords.
        logp_and_grad: Gives both for the columns of a position, where they cost no more than one.
        integers: The least and the greatest value of each discrete unknown. Those are the last coordinates.
        held: Values of the discrete unknowns, on which the density is conditioned.
        terms: The observed variables, whose log-likelihood `find_terms` gives.
        in_jax: Whether JAX traces, differentiates and compiles `logp`.
        variables: What is stored of each draw: the `latent` ones, and any that follow from those.
        constrain: Gives their values at one point. None where they are the parameters themselves.
        shapes: Of a library's model, the shape of each unknown's unconstrained coordinates.
        fallback: Gives the same model without JAX, if there is one.
        libraries: The bytes that a worker holds once it has loaded it.
        key: Names its compiled code, which a process keeps across the copies that it receives.
        device: The JAX platform on which whole runs are compiled, if any.
        data: One of many data sets, whose like share the `compiled` code.
        rounded: The entries of that which came as float32.
    """

    params: Mapping[str, Constraint]
    logp: Callable[..., Any]
    grad: Callable[..., Any] | None = None
    logp_and_grad: Callable[[Array], tuple[Array, Array]] | None = None
    integers: tuple[Array, Array] | None = None
    held: Array | None = None
    terms: Sequence[str] = ()
    vectorized = in_jax = False
    variables: Mapping[str, Variable]
    latent: list[str]
    observed: Mapping[str, Observed] = {}
    coords: Mapping[str, Array] = {}
    shapes: Mapping[str, tuple[int, ...]] = {}
    constrain: Callable[..., list[Array]] | None = None
    fallback: "Callable[[], Adapter] | None" = None
    libraries = 0
    key = device = ""
    data: Dataset | None = None
    compiled: Any = None
    rounded: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return Space(self.params).size

    @property
    def continuous(self) -> int:
        """The number of continuous coordinates, which come before the discrete ones."""
        return self.size - (len(self.integers[0]) if self.integers else 0)

    @property
    def initial_point(self) -> Array:
        """The starts are spread about it."""
        return np.append(np.zeros(self.continuous), np.clip(1, *self.integers) if self.integers else [])

    @property
    def has_grad(self) -> bool:
        return bool(self.grad or self.logp_and_grad or self.in_jax) and self.continuous > 0

    @property
    def is_batched(self) -> bool:
        """Whether many points cost less than as many calls."""
        return self.vectorized or self.in_jax

    def name_coordinates(self) -> list[str]:
        if not self.shapes:
            return Space(self.params).coordinate_names()
        return [label for name, shape in self.shapes.items() for label in scalar_names(name, shape)]

    def unconstrain(self, init: Any) -> Array:
        """The user's values as positions, one in each column."""
        return Space(self.params).unconstrain(init)

    def evaluate(self, position: Array, names: Sequence[str], seeds: Array) -> list[Array]:
        """These variables at each column, without JAX. Any that is random takes that column's seed."""
        if self.constrain is None:
            return Space(self.params).values(position, names)
        points = [dict(zip(self.variables, self.constrain(point), strict=True)) for point in position.T]
        return [np.array([point[name] for point in points]) for name in names]

    def find_terms(self, values: Draws, /, **data: Array) -> list[Array]:
        """The log-likelihood of each observation, at one draw of the latent variables. Masked ones are 0."""
        raise NotImplementedError

    def require_density(self, point: Array) -> None:
        """Raises the library's own reason why there is none, if it gives one."""

    def predict(self, draws: Draws, seed: int) -> Draws:
        """A new value of each observed variable."""
        raise NotImplementedError

    def replace(self, **changes: Any) -> Self:
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def check_names(self) -> Self:
        for name in (*self.variables, *self.observed, *self.coords):
            check_name(name)
        return self

    def _identity(self) -> object:
        """The user's own code and values, which a worker has to have."""
        raise NotImplementedError

    def _description(self) -> dict[str, Any]:
        """What a job records beside the identity of the code."""
        kinds = {} if self.constrain else self.params
        return {
            "params": [[name, repr(kinds.get(name)), each.shape] for name, each in self.variables.items()],
            "device": self.device,
            "functions": "jax" if self.in_jax else "vectorized" if self.vectorized else "pointwise",
        }


class ModelOfData:
    """A model that `takes` these entries of a data set, or if that is None any, and `needs` some of them.

    Attributes:
        has_mask: Whether the user's model takes a `MASK`. One that `masks_itself` needs none.
        in_jax: Whether it can be traced for data of any values.
        is_python: Whether it is a Python function, which may do something else for one number of rows.
        has_fallback: Whether `bind` gives other code than `trace`.
        scalars: How many it stores, where that is known without data.
        key: As an adapter's.
    """

    masks_itself, in_jax, is_python, has_fallback, has_grad, scalars = False, True, True, False, True, 0

    def __init__(self, takes: list[str] | None, needs: list[str], has_mask: bool) -> None:
        self.takes, self.needs, self.has_mask, self.key = takes, needs, has_mask, uuid.uuid4().hex

    def trace(self, fixed: Dataset, examples: Dataset) -> Adapter:
        """With the `fixed` entries built in. Its density takes others, like the examples, as keywords."""
        raise NotImplementedError

    def bind(self, data: Dataset) -> Adapter:
        """With all the entries built in."""
        return self.trace(data, {})

    def identity(self) -> object:
        raise NotImplementedError

    def takes_entry(self, name: str) -> bool:
        return self.takes is None or name in self.takes or (self.has_mask and name == MASK)

    def find_unset(self, names: Collection[str]) -> list[str]:
        """The entries beside these that would keep the values that the model was built with, and must not."""
        return []

    def check_data(self, data: Dataset) -> Dataset:
        if unknown := [name for name in data if not self.takes_entry(name)]:
            raise InputError(
                f'The model takes no "{unknown[0]}". It takes: {", ".join(self.takes or ()) or "nothing"}.'
            )
        if lacking := [name for name in self.needs if name not in data]:
            raise InputError(f'The data set has no "{lacking[0]}", which the model needs.')
        self.require_set(data, "The data set")
        return data

    def require_set(self, names: Collection[str], label: str) -> None:
        if unset := self.find_unset(names):
            raise InputError(
                f'{label} has no "{unset[0]}", so that pm.Data would keep the values that the model was '
                "built with. Add it or, if all fits share those values, give the model a plain array."
            )


def find_keywords(function: Callable[..., Any], skipped: int) -> tuple[list[str] | None, list[str], bool]:
    """What a function takes and needs after its first few positional parameters, and whether a mask."""
    parameters = list(inspect.signature(function).parameters.values())
    named = [
        each
        for at, each in enumerate(parameters)
        if each.kind is each.KEYWORD_ONLY or (each.kind is each.POSITIONAL_OR_KEYWORD and at >= skipped)
    ]
    data = [each for each in named if each.name != MASK]
    is_open = any(each.kind is each.VAR_KEYWORD for each in parameters)
    needs = [each.name for each in data if each.default is each.empty]
    return None if is_open else [each.name for each in data], needs, len(data) < len(named)


def split(point: Array, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
    pieces, start = {}, 0
    for name, shape in shapes.items():
        pieces[name] = point[start : (start := start + math.prod(shape))].reshape(shape)
    return pieces


def spread_mask(mask: Array, shape: tuple[int, ...]) -> Array:
    """The mask of the terms of a density that have this shape: along their first axis of its length."""
    if len(mask) not in shape:
        return True
    return mask.reshape(-1, *[1] * (len(shape) - 1 - shape.index(len(mask))))


def check_init(init: Any, variables: Collection[str]) -> dict[str, Array]:
    """Of a library's model, which takes one point."""
    if not isinstance(init, Mapping) or init.keys() - set(variables):
        raise InputError(f"init must be a dict with values for some of {', '.join(variables)}.")
    return {name: np.asarray(value, float) for name, value in init.items()}


def join_bounds(
    bounds: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]
) -> tuple[Array, Array] | None:
    """An adapter's `integers`, from a low and a high for each discrete variable."""
    ends = [[np.broadcast_to(end, shapes[name]).ravel() for end in each] for name, each in bounds.items()]
    return tuple(np.hstack(ends, dtype=float)) if ends else None


def require_unknowns(latent: Iterable[object]) -> None:
    if not list(latent):
        raise InputError("The model has no unknowns, so there is nothing to sample.")


def require_package(extra: str, purpose: str, packages: Sequence[str] = ()) -> None:
    if not all(map(importlib.util.find_spec, packages or (extra, "jax"))):
        raise missing_extra(purpose, extra)
