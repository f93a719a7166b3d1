"""The log-likelihood of each observation at many draws, for any model that has one."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from tallgrass.errors import InputError
from tallgrass.mcmc.adapters.base import Adapter, Draws
from tallgrass.mcmc.constraints import Array

# A model computes so many terms at once, in at most so many draws.
_TERMS_AT_ONCE, _MOST_DRAWS = 1 << 22, 256


def require_terms(model: Adapter, purpose: str) -> None:
    if not model.terms:
        raise InputError(
            f"{purpose} needs the likelihood of each observation: a NumPyro, PyMC or Bambi model with "
            "observed variables and none summed out, or a Stan program that generates log_lik."
        )


def find_shapes(model: Adapter, draws: Draws) -> dict[str, tuple[int, ...]]:
    """Of each observed variable's terms. The draws have one leading axis."""
    first = {name: draws[name][0] for name in model.latent}
    if not model.in_jax:
        return dict(zip(model.terms, map(np.shape, model.find_terms(first)), strict=True))
    import jax

    from tallgrass.mcmc.targets.jax_setup import in_float64

    with in_float64():
        found = jax.eval_shape(model.find_terms, first, **(model.data or {}))
    return {name: each.shape for name, each in zip(model.terms, found, strict=True)}


def count_terms(shapes: Mapping[str, tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes.values()))


def evaluate_terms(model: Adapter, draws: Draws, total: int, first: int = 0, width: int = 0) -> Array:
    """A row for each draw, of `width` terms from the `first` on, or of the `total`."""
    count, width = len(draws[model.latent[0]]), width or total
    found = np.empty((count, width))
    if not model.in_jax:
        for at, row in enumerate(found):
            terms = model.find_terms({name: draws[name][at] for name in model.latent})
            row[:] = np.concatenate(list(map(np.ravel, terms)))[first : first + width]
        return found
    from tallgrass.mcmc.targets.jax import Compiled

    compiled, step = Compiled.of(model), int(np.clip(_TERMS_AT_ONCE // total, 1, _MOST_DRAWS))
    for at in range(0, count, step):
        # Always so many, since each other number would compile anew.
        some = {name: draws[name][np.arange(at, at + step) % count] for name in model.latent}
        rows = compiled.call(("terms", width), partial(_in_jax, model, width), some, first, model.data or {})
        found[at : at + step] = np.asarray(rows)[: count - at]
    return found


def _in_jax(model: Adapter, width: int, _: object, draws: Draws, first: int, data: Any) -> Array:
    """The compiler leaves out most of the work of the terms that are not asked for."""
    import jax

    from tallgrass.mcmc.targets.jax_setup import over_points

    def of_draw(values: Draws) -> Array:
        terms = jax.numpy.concatenate([each.ravel() for each in model.find_terms(values, **data)])
        return jax.lax.dynamic_slice_in_dim(terms, first, width)

    return over_points(of_draw, draws)
