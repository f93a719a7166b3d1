"""Bambi models: their PyMC model, with the parameters that Bambi's own `fit` reports."""

from collections.abc import Callable
from typing import Any

import numpy as np
from bambi.utils import get_aliased_name
from pytensor.graph.traversal import ancestors

from tallgrass.mcmc.adapters.base import Adapter, Draws, check_init
from tallgrass.mcmc.adapters.pymc_in_jax import adapt_pymc
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.targets.jax_setup import in_float64

_OFFSET = "_offset"


class Reporting:
    """Bambi samples a centred intercept, and each group's effect as an offset times a scale.

    It reports the intercept of the predictors as they are, and the effects with their groups last.
    """

    def __init__(self, model: Any) -> None:
        pymc = model.backend.model
        # For each intercept, the means of the columns of each term.
        self.centres = {
            get_aliased_name(each.intercept_term): {
                get_aliased_name(term): np.mean(term.data, axis=0).ravel()
                for term in each.common_terms.values()
            }
            for each in model.distributional_components.values()
            if each.intercept_term and model.center_predictors
        }
        named = [*pymc.free_RVs, *pymc.deterministics]
        self.scales = {
            each.name: source.name
            for each in pymc.deterministics
            if each.name + _OFFSET in pymc.named_vars
            for source in ancestors(each.owner.inputs, named)
            if source in named and source.name != each.name + _OFFSET
        }
        order = sorted(pymc.coords, key=lambda dim: dim.endswith("__factor_dim"))
        self.axes = {
            name: tuple(np.argsort([order.index(dim) for dim in dims]).tolist())
            for name, dims in pymc.named_vars_to_dims.items()
            if len(dims) > 1 and None not in dims
        }
        self.left_out = {name + _OFFSET for name in self.scales} | {
            each.name for each in pymc.deterministics if each.name in model.family.likelihood.params
        }

    def report(self, values: Draws) -> dict[str, Array]:
        return self._turn(self._shift(values, -1), tuple)

    def recover(self, reported: Draws) -> dict[str, Array]:
        values = self._shift(self._turn(reported, np.argsort), 1)
        return values | {name + _OFFSET: values[name] / values[scale] for name, scale in self.scales.items()}

    def _shift(self, values: Draws, sign: int) -> dict[str, Array]:
        shifted = dict(values)
        for intercept, terms in self.centres.items():
            for name, means in terms.items():
                shift = means @ values[name].reshape(len(means), -1)
                shifted[intercept] = shifted[intercept] + sign * shift.reshape(np.shape(values[intercept]))
        return shifted

    def _turn(self, values: Draws, order: Callable[[Any], Any]) -> dict[str, Array]:
        return {
            name: each.transpose(*order(self.axes[name])) if name in self.axes else each
            for name, each in values.items()
        }


class BambiAdapter(Adapter):
    def __init__(self, inner: Adapter, reporting: Reporting) -> None:
        shared = [
            "params",
            "logp",
            "grad",
            "in_jax",
            "shapes",
            "integers",
            "observed",
            "terms",
            "coords",
            "libraries",
        ]
        vars(self).update({name: getattr(inner, name) for name in shared})
        self._inner, self._reporting, self.constrain = inner, reporting, self._constrain
        self.fallback = inner.fallback and self._fall_back
        self.variables = {}
        for name, each in inner.variables.items():
            if axes := reporting.axes.get(name):
                each = each._replace(
                    shape=tuple(each.shape[at] for at in axes), dims=tuple(each.dims[at] for at in axes)
                )
            if name not in reporting.left_out:
                self.variables[name] = each
        self.latent = [name for name in self.variables if name in inner.latent or name in reporting.scales]

    @property
    def initial_point(self) -> Array:
        return self._inner.initial_point

    def unconstrain(self, init: Any) -> Array:
        with in_float64():
            first = dict(
                zip(self.variables, map(np.asarray, self._constrain(self.initial_point)), strict=True)
            )
        values = self._reporting.recover(first | check_init(init, self.variables))
        return self._inner.unconstrain({name: values[name] for name in self._inner.latent})

    def find_terms(self, values: Draws, /, **data: Array) -> list[Array]:
        return self._inner.find_terms(self._reporting.recover(values))

    def predict(self, draws: Draws, seed: int) -> Draws:
        leading = draws[self.latent[0]].shape[:2]
        found = [
            self._reporting.recover({name: draws[name][at] for name in self.latent})
            for at in np.ndindex(leading)
        ]
        own = {name: np.array([each[name] for each in found]) for name in self._inner.latent}
        return self._inner.predict(
            {name: each.reshape(*leading, *each.shape[1:]) for name, each in own.items()}, seed
        )

    def _identity(self) -> object:
        return self._inner._identity(), vars(self._reporting)

    def _constrain(self, point: Array) -> list[Array]:
        assert self._inner.constrain is not None
        values = self._reporting.report(
            dict(zip(self._inner.variables, self._inner.constrain(point), strict=True))
        )
        return [values[name] for name in self.variables]

    def _fall_back(self) -> Adapter:
        assert self._inner.fallback is not None
        return BambiAdapter(self._inner.fallback(), self._reporting)


def adapt_bambi(model: Any) -> Adapter:
    if not model.built:
        model.build()
    return BambiAdapter(adapt_pymc(model.backend.model), Reporting(model))
