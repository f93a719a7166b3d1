"""PyMC models, run through PyTensor's JAX back end."""

import logging
import math
import threading
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import arviz
import jax
import numpy as np
import pymc
from pymc.initial_point import make_initial_point_fn
from pymc.model.transform.optimization import freeze_dims_and_data
from pymc.sampling.jax import get_jaxified_graph

from tallgrass.errors import InputError
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.layout import Variable
from tallgrass.mcmc.programs.program import Draws, Observed, require_continuous, split

# PyTensor's settings and caches are not safe for threads.
_lock = threading.RLock()
# These functions run a few thousand times, in less than a C compiler would take.
_INTERPRETED = {"mode": "FAST_COMPILE"}


class PymcProgram:
    def __init__(self, model: Any) -> None:
        if not isinstance(model, pymc.Model):
            raise InputError(f"from_pymc takes a pymc.Model, not a {type(model).__name__}.")
        require_continuous(model.free_RVs, (each.name for each in model.discrete_value_vars))
        # In the order in which they were declared, which a copy does not keep.
        self._names = [each.name for each in (*model.free_RVs, *model.deterministics)]
        # A copy, so that a later pm.set_data does not reach a running job. Frozen, or PyMC would take
        # the data for changed, and predict from the prior.
        self._model = model = freeze_dims_and_data(model.copy())
        start = self._start({})
        self._shapes = {each.name: start[each.name].shape for each in model.value_vars}
        self.size = sum(map(math.prod, self._shapes.values()))
        with jax.enable_x64(True):
            examples = jax.eval_shape(self.values, np.zeros(self.size))
        self.variables = {
            each.name: Variable(example.shape, example.dtype.name, self._dims(each.name))
            for each, example in zip(self._reported, examples, strict=True)
        }
        self.observed = {
            each.name: Observed(
                np.asarray(model.rvs_to_values[each].eval(**_INTERPRETED)), self._dims(each.name)
            )
            for each in model.observed_RVs
        }
        self.coords = {dim: _labels(values) for dim, values in model.coords.items() if values is not None}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_logp", "_values")}

    def functions(self) -> tuple[Any, ...]:
        return ()

    def logp(self, point: Array) -> Array:
        return self._logp(*split(point, self._shapes).values())[0]

    def values(self, point: Array) -> list[Array]:
        return list(self._values(*split(point, self._shapes).values()))

    def unconstrain(self, init: Mapping[str, Any]) -> Array:
        start = self._start({name: np.asarray(value, float) for name, value in init.items()})
        return np.concatenate([np.ravel(start[name]) for name in self._shapes])

    def log_likelihood(self, draws: Draws) -> Draws:
        options = {"extend_inferencedata": False, "progressbar": False, "compile_kwargs": dict(_INTERPRETED)}
        with _lock:
            found = pymc.compute_log_likelihood(self._posterior(draws), model=self._model, **options)
        return {name: found[name].values for name in self.observed}

    def predict(self, draws: Draws, seed: int) -> Draws:
        options = {"return_inferencedata": False, "progressbar": False, "compile_kwargs": dict(_INTERPRETED)}
        with _lock:
            logger = logging.getLogger("pymc.sampling.forward")
            was_disabled, logger.disabled = logger.disabled, True
            try:
                return dict(
                    pymc.sample_posterior_predictive(
                        self._posterior(draws), self._model, random_seed=seed, **options
                    )
                )
            finally:
                logger.disabled = was_disabled

    def _posterior(self, draws: Draws) -> Any:
        """With the model's coordinates, or PyMC would take them for changed and draw from the prior."""
        dims = {name: list(each.named_dims(name)) for name, each in self.variables.items()}
        coords = {dim: list(values) for dim, values in self._model.coords.items() if values is not None}
        latent = {each.name: draws[each.name] for each in self._model.free_RVs}
        leading = dict(
            zip(("chain", "draw"), map(np.arange, next(iter(latent.values())).shape[:2]), strict=True)
        )
        dims = {name: [*leading, *dims[name]] for name in latent}
        posterior = arviz.dict_to_dataset(latent, coords=coords | leading, dims=dims, default_dims=[])
        return arviz.InferenceData(posterior=posterior)

    @property
    def _reported(self) -> list[Any]:
        return [self._model[name] for name in self._names]

    @cached_property
    def _logp(self) -> Any:
        return self._in_jax([self._model.logp()])

    @cached_property
    def _values(self) -> Any:
        return self._in_jax(self._model.replace_rvs_by_values(self._reported))

    def _in_jax(self, outputs: list[Any]) -> Any:
        # It is first asked for while JAX traces, and its constants must outlive that trace.
        with _lock, jax.ensure_compile_time_eval():
            return get_jaxified_graph(self._model.value_vars, outputs)

    def _start(self, init: Mapping[str, Any]) -> Any:
        with _lock:
            return make_initial_point_fn(model=self._model, overrides=init, return_transformed=True)(0)

    def _dims(self, name: str) -> tuple[str | None, ...]:
        return tuple(self._model.named_vars_to_dims.get(name, ()))


def _labels(values: Any) -> Array:
    """Numbers stay numbers, and all else becomes text."""
    numeric = all(isinstance(value, int | float | np.number) for value in values)
    return np.array(values if numeric else list(map(str, values)))
