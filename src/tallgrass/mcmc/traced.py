"""A JAX model by the program that it traces to: its operations and its constants."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.extend import core

from tallgrass.engine.plan import digest_of_data
from tallgrass.mcmc.jax_setup import in_float64
from tallgrass.mcmc.jax_target import Compiled
from tallgrass.mcmc.model import Model

# Parameters that say how an operation is run or named, and not what it computes.
_UNSAID = ("name", "sharding", "layout", "mesh", "debug", "donated", "effect", "tree")


def with_current_key(model: Model) -> Model:
    """Compiled code holds the values that the density read when it was traced, so its key must cover them."""
    model = copy.copy(model)
    model._compiled = Compiled(model)
    with suppress(Exception):  # The checks of the model will say what is wrong with it.
        model._jax_key = f"{model._jax_key} {digest_of_data(traced(model))}"
        model._compiled.register(model._jax_key)
    model._compiled = None
    return model


def traced(model: Model) -> dict[str, object]:
    program, parts = model._program, dict[str, object]()
    if program is not None:
        parts["the observations"] = tuple(program.observed.items()), tuple(program.coords.items())
    if model._jax_key is None:
        return parts | {"the density": model._identity()}
    compiled = Compiled.of(model)
    with in_float64():
        parts["the density"] = tuple(_tokens(compiled.jaxpr))
        if program is not None:
            parts["the variables"] = tuple(_tokens(jax.make_jaxpr(program.values)(*compiled.density.zeros())))
    return parts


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
