"""A JAX model by the program that it traces to: its operations and its constants."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from tallgrass.mcmc.model import Model
from tallgrass.mcmc.space import Space

# Parameters that say how an operation is run or named, and not what it computes.
_UNSAID = ("name", "sharding", "layout", "mesh", "debug", "donated", "effect", "tree")


def traced(model: Model) -> dict[str, object]:
    space, program = Space(model.params), model._program
    point = [np.zeros(kind.shape) for kind in space.params.values()]
    with jax.enable_x64(True):
        parts: dict[str, object] = {"the density": tuple(_tokens(jax.make_jaxpr(model.logp)(*point)))}
        if program is not None:
            parts["the variables"] = tuple(_tokens(jax.make_jaxpr(program.values)(*point)))
            parts["the observations"] = tuple(program.observed.items()), tuple(program.coords.items())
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
