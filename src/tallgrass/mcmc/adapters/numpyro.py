"""NumPyro models."""

import math
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers, validation_enabled
from numpyro.distributions import MaskedDistribution, Unit, biject_to, constraints
from numpyro.infer import init_to_feasible, util
from numpyro.ops.provenance import eval_provenance
from numpyro.primitives import Messenger

from tallgrass.errors import InputError
from tallgrass.mcmc.adapters.base import (
    REAL_ROWS,
    Adapter,
    Dataset,
    Draws,
    ModelOfData,
    Observed,
    check_init,
    find_keywords,
    join_bounds,
    require_package,
    require_unknowns,
    split,
    spread_mask,
)
from tallgrass.mcmc.adapters.functions import JAX_BYTES
from tallgrass.mcmc.constraints import Array, real
from tallgrass.mcmc.layout import Variable
from tallgrass.mcmc.targets.jax_setup import in_float64, over_points, wait_for_arguments

# NumPyro has one stack of handlers for all threads. Only tracing needs it, not compiled code.
_lock = threading.RLock()


class NumpyroAdapter(Adapter):
    in_jax, libraries = True, JAX_BYTES + 100_000_000

    def __init__(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], data: Draws | None = None
    ) -> None:
        """With `data`, it takes further keywords of such shapes, and knows nothing of their values."""
        self._call = fn, args, kwargs
        self.logp, self.constrain = self._logp, self._constrain
        with in_float64():
            if data is None:
                observed = self._learn({})
            else:
                observed, _ = {}, jax.eval_shape(lambda data: _require_some(self._learn(data)), data)
        self.observed = {
            name: Observed(np.asarray(site["value"]), _dims(site))
            for name, site in observed.items()
            if name in self.terms
        }

    def _learn(self, data: Draws) -> dict[str, Any]:
        """Gives the observed sites."""
        sites = self._trace({}, data)
        _refuse_subsampling(sites)
        samples = {name: site for name, site in sites.items() if site["type"] == "sample"}
        observed = {name: site for name, site in samples.items() if site["is_observed"]}
        unknown = {name: site for name, site in samples.items() if name not in observed}
        latent = {
            name: site for name, site in unknown.items() if site["infer"].get("enumerate") != "parallel"
        }
        require_unknowns(latent)
        self._discrete = [name for name, site in latent.items() if site["fn"].support.is_discrete]
        self.shapes = {
            name: biject_to(site["fn"].support).inverse_shape(np.shape(site["value"]))
            for name, site in latent.items()
            if name not in self._discrete
        } | {name: np.shape(latent[name]["value"]) for name in self._discrete}
        self.params, self.latent = {"x": real(sum(map(math.prod, self.shapes.values())))}, list(latent)
        values = {name: site["value"] for name, site in latent.items()}
        self.integers = join_bounds(self._find_bounds(values, data), self.shapes)
        derived = [name for name, site in sites.items() if site["type"] == "deterministic"]
        self.terms = [
            name
            for name, site in observed.items()
            if not isinstance(getattr(site["fn"], "base_dist", site["fn"]), Unit)
        ]
        self._summed_dim = 0
        if summed := {name: site["value"] for name, site in unknown.items() if name not in latent}:
            require_package("numpyro", "Summing out", ["funsor"])
            plates = [each.dim for site in samples.values() for each in site["cond_indep_stack"]]
            self._summed_dim, self.terms = min([0, *plates]) - 1, []
            derived = self._keep_independent(derived, summed, values, data)
        self.variables = {
            name: Variable(np.shape(site["value"]), jnp.asarray(site["value"]).dtype.name, _dims(site))
            for name, site in sites.items()
            if name in latent or name in derived
        }
        return observed

    def _keep_independent(self, derived: list[str], summed: Draws, values: Draws, data: Draws) -> list[str]:
        """What depends on a value that is summed out has no one value at a draw."""

        def derive(**summed: Array) -> Draws:
            sites = self._trace({**values, **summed}, data)
            return {name: sites[name]["value"] for name in derived}

        return [name for name, sources in eval_provenance(derive, **summed).items() if not sources]

    def _find_bounds(self, values: Draws, data: Draws) -> dict[str, list[Array]]:
        """Those that are the same whatever the other unknowns are."""
        bounds = {}

        def note_bounds(values: Draws) -> None:
            with jax.ensure_compile_time_eval():
                sites = self._trace(values, data)
                for name in self._discrete:
                    support = sites[name]["fn"].support
                    support = getattr(support, "base_constraint", support)
                    usual = (0, 1) if isinstance(support, type(constraints.boolean)) else (-np.inf, np.inf)
                    ends = map(partial(getattr, support), ("lower_bound", "upper_bound"), usual)
                    bounds[name] = [
                        np.asarray(own if isinstance(end, jax.core.Tracer) else end)
                        for end, own in zip(ends, usual, strict=True)
                    ]

        if self._discrete:
            jax.eval_shape(note_bounds, values)
        return bounds

    def _identity(self) -> object:
        return self._call

    def _logp(self, point: Array, /, **data: Array) -> Array:
        fn, args, kwargs, free = self._at(point, data)
        with _lock, validation_enabled(True) if self._discrete else nullcontext():
            logp = -util.potential_energy(self._sum_out(fn), args, kwargs, free, bool(self._summed_dim))
        if not self._discrete:
            return logp
        # No transform holds an integer in its support, and not every distribution checks it.
        sites = self._trace(dict(zip(self.variables, self._constrain(point, **data), strict=True)), data)
        checked = [
            each
            for each in map(sites.get, (*self._discrete, *self.terms))
            if not isinstance(each["fn"], MaskedDistribution)
        ]
        return jnp.where(
            jnp.array([jnp.all(each["fn"].support(jnp.asarray(each["value"]))) for each in checked]).all(),
            logp,
            -jnp.inf,
        )

    def _constrain(self, point: Array, /, **data: Array) -> list[Array]:
        with _lock:
            values = split(point, self.shapes) | util.constrain_fn(*self._at(point, data), True)
        return [jnp.asarray(values[name], each.dtype) for name, each in self.variables.items()]

    def _at(self, point: Array, data: Draws) -> tuple[Any, tuple[Any, ...], dict[str, Any], Draws]:
        """The call with its discrete unknowns set, and the free coordinates of the others."""
        (fn, args, kwargs), free = self._given(data), split(point, self.shapes)
        integers = {name: free.pop(name).astype(int) for name in self._discrete}
        return _ObservingInJax(handlers.substitute(fn, integers)) if integers else fn, args, kwargs, free

    def _sum_out(self, fn: Any) -> Any:
        if not self._summed_dim:
            return fn
        from numpyro.contrib.funsor import enum

        return enum(fn, self._summed_dim)

    def _given(self, data: Draws) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        fn, args, kwargs = self._call
        fn = _Masking(fn, data[REAL_ROWS]) if REAL_ROWS in data else fn
        return handlers.seed(fn, 0), args, kwargs | {name: data[name] for name in data if name != REAL_ROWS}

    def unconstrain(self, init: Any) -> Array:
        with in_float64():
            given = check_init(init, self.variables)
            whole = {name: given[name].astype(int) for name in self._discrete if name in given}
            sites = self._trace(given | whole)
            free = [
                given.get(name, sites[name]["value"])
                if name in self._discrete
                else biject_to(sites[name]["fn"].support).inv(sites[name]["value"])
                for name in self.shapes
            ]
        return super().unconstrain(np.concatenate(list(map(np.ravel, free))))

    def find_terms(self, values: Draws, /, **data: Array) -> list[Array]:
        sites = self._trace(values, data)
        return [sites[name]["fn"].log_prob(sites[name]["value"]) for name in self.terms]

    def predict(self, draws: Draws, seed: int) -> Draws:
        def draw_again(site: Any, key: Array) -> Array:
            distribution, shape = site["fn"], np.shape(site["value"])
            batch = np.broadcast_shapes(
                distribution.batch_shape, shape[: len(shape) - distribution.event_dim]
            )
            return distribution.expand(batch).sample(key)

        def of_one(draw: Draws, key: Array) -> Draws:
            sites = self._trace(draw)
            return {
                name: draw_again(sites[name], jax.random.fold_in(key, number))
                for number, name in enumerate(self.observed)
            }

        latent = {name: draws[name] for name in self.shapes}
        with in_float64():
            keys = jax.random.split(jax.random.key(seed), next(iter(latent.values())).shape[:2])
            found = jax.jit(partial(over_points, partial(over_points, of_one)))(
                *wait_for_arguments((latent, keys))
            )
        return {name: np.asarray(values) for name, values in found.items()}

    def _trace(self, values: Draws, data: Draws | None = None) -> Any:
        fn, args, kwargs = self._given(data or {})

        def value_of(site: Any) -> Any:
            if site["type"] != "sample" or site["is_observed"]:
                return None
            if site["name"] in values or site["fn"].support.is_discrete:
                return values.get(site["name"])
            return init_to_feasible(site)

        given = handlers.substitute(fn, substitute_fn=value_of)
        # A feasible value of one site, such as 0, need not suit the distribution of the next.
        with _lock, validation_enabled(False):
            return handlers.trace(given).get_trace(*args, **kwargs)


class NumpyroOfData(ModelOfData):
    masks_itself = True

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(*find_keywords(function, 0))
        self._function = function

    def trace(self, fixed: Dataset, examples: Dataset) -> Adapter:
        return NumpyroAdapter(self._function, (), dict(fixed), examples).check_names()

    def identity(self) -> object:
        return self._function


class _ObservingInJax(Messenger):  # type: ignore[misc]
    """NumPyro can't hold a NumPy array against a bound that is traced."""

    def process_message(self, site: dict[str, Any]) -> None:
        if site["type"] == "sample" and site["is_observed"]:
            site["value"] = jnp.asarray(site["value"])


class _Masking(Messenger):  # type: ignore[misc]
    def __init__(self, fn: Callable[..., Any], mask: Array) -> None:
        super().__init__(fn)
        self._mask = mask

    def process_message(self, site: dict[str, Any]) -> None:
        if site["type"] == "sample" and site["is_observed"]:
            distribution, shape = site["fn"], np.shape(site["value"])
            terms = np.broadcast_shapes(
                distribution.batch_shape, shape[: len(shape) - distribution.event_dim]
            )
            site["fn"] = distribution.mask(spread_mask(self._mask, terms))


def _require_some(observed: Mapping[str, Any]) -> None:
    if not observed:
        raise InputError(
            "The model observes nothing, so its fit would be the prior. Check that the data have the name "
            "that its obs= takes."
        )


def _refuse_subsampling(sites: Mapping[str, Any]) -> None:
    for name, site in sites.items():
        if site["type"] == "plate" and len(site["value"]) < site["args"][0]:
            raise InputError(
                f'The plate "{name}" takes a subsample of {len(site["value"]):,} of its {site["args"][0]:,} '
                "rows, which would give the posterior of those alone. Leave out subsample_size."
            )


def _dims(site: Any) -> tuple[str | None, ...]:
    shape = np.shape(site["value"])
    batch = len(shape) - (site["fn"].event_dim if site["type"] == "sample" else 0)
    plates = {(batch + plate.dim, plate.size): plate.name for plate in site.get("cond_indep_stack", ())}
    return tuple(plates.get(place) for place in enumerate(shape))
