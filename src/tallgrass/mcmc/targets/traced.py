"""A JAX model by the program that it traces to: its operations and its constants."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.extend import core

from tallgrass.engine.plan import digest_of_data
from tallgrass.mcmc.adapters.base import Adapter
from tallgrass.mcmc.targets.jax import Compiled
from tallgrass.mcmc.targets.jax_setup import in_float64

# Parameters that say how an operation is run or named, and not what it computes.
_UNSAID = ("name", "sharding", "layout", "mesh", "debug", "donated", "effect", "tree")


def add_current_key(model: Adapter, key: str) -> Adapter:
    """Compiled code holds the values that the density read when it was traced, so its key must cover them."""
    compiled = Compiled(model)
    with suppress(Exception):  # The checks of the model will say what is wrong with it.
        key = f"{key} {digest_of_data(identify(model.replace(compiled=compiled)))}"
        compiled.register(key)
    return model.replace(key=key)


def identify(model: Adapter) -> dict[str, object]:
    """Of a model in JAX or of another library."""
    parts = dict[str, object]()
    if model.constrain is not None:
        parts["the observations"] = tuple(model.observed.items()), tuple(model.coords.items())
    if not model.in_jax:
        return parts | {"the density": model._identity()}
    compiled = Compiled.of(model)
    with in_float64():
        parts["the density"] = tuple(_tokens(compiled.jaxpr))
        if model.constrain is not None:
            parts["the variables"] = tuple(
                _tokens(jax.make_jaxpr(model.constrain)(*compiled.density.zeros()))
            )
    return parts


def differ_in_length_alone(own: Any, padded: Any, rows: int, length: int) -> bool:
    """Whether two programs have the same operations and constants, but for so many rows and that length."""

    def is_alike(one: Any, other: Any) -> bool:
        if isinstance(one, tuple) and isinstance(other, tuple):
            return len(one) == len(other) and all(map(is_alike, one, other))
        if isinstance(one, str) and isinstance(other, str):  # Shapes and types, or a parameter.
            first, second = (re.split(r"(\d+)", each) for each in (one, other))
            pairs = zip(first, second, strict=False)
            return len(first) == len(second) and all(
                a == b or (a, b) == (str(rows), str(length)) for a, b in pairs
            )
        return np.shape(one) != np.shape(other) or bool(
            np.all((one == other) | ((one == rows) & (other == length)) | (one != one))
        )

    return is_alike(tuple(_tokens(own)), tuple(_tokens(padded)))


def _tokens(value: Any) -> Iterator[object]:
    if isinstance(value, core.ClosedJaxpr | core.Jaxpr):  # One class, in later versions.
        yield from getattr(value, "consts", ())
        value = getattr(value, "jaxpr", value)
        numbers = {each: at for at, each in enumerate([*value.constvars, *value.invars])}

        def operands(atoms: Any) -> tuple[object, ...]:
            return tuple(
                np.asarray(each.val) if isinstance(each, core.Literal) else numbers[each] for each in atoms
            )

        for equation in value.eqns:
            if equation.outvars:  # Else it only prints.
                yield (
                    equation.primitive.name,
                    operands(equation.invars),
                    str([each.aval for each in equation.outvars]),
                )
                for name, each in sorted(equation.params.items()):
                    yield from () if any(word in name for word in _UNSAID) else _tokens(each)
                numbers |= {each: at for at, each in enumerate(equation.outvars, len(numbers))}
        yield operands(value.outvars)
    elif isinstance(value, tuple | list):
        yield from (token for each in value for token in _tokens(each))
    elif hasattr(value, "callback_func"):
        yield value.callback_func
    elif isinstance(value, np.ndarray | jax.Array):
        yield value
    # What is left of functions are rules for derivatives, which don't change the density.
    elif not callable(value) and " at 0x" not in (text := repr(value)) and "Wrapped function" not in text:
        yield text
