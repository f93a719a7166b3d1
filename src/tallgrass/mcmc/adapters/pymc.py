"""PyMC models, on PyMC's own compiled functions."""

import functools
import logging
import math
import threading
import types
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pymc
import pytensor
import xarray
from pymc.initial_point import make_initial_point_fn
from pymc.model.transform.conditioning import remove_value_transforms
from pymc.model.transform.optimization import freeze_dims_and_data
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Constant
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.scalar import Cast

from tallgrass.blas import include_new_libraries, one_blas_thread
from tallgrass.errors import InputError
from tallgrass.mcmc.adapters.base import (
    Adapter,
    Draws,
    Observed,
    check_init,
    join_bounds,
    require_unknowns,
    split,
)
from tallgrass.mcmc.constraints import Array, real
from tallgrass.mcmc.layout import DRAW_DIMS, Variable

# PyTensor's settings and caches are not safe for threads.
lock = threading.RLock()
# These functions run a few thousand times, in less than a compiler would take.
_INTERPRETED = {"mode": "FAST_COMPILE"}
# Without these rewrites, a log density underflows in its tails.
_STABLE = {"mode": Mode("py", "stabilize")}

# Inputs and outputs.
Graphs = tuple[list[Any], list[Any]]


class PymcAdapter(Adapter):
    """It has no `variables` and no `grad` until it is completed. The pm.Data that are `variable` stay so."""

    libraries = 100_000_000

    def __init__(self, model: Any, variable: Collection[str] = ()) -> None:
        if not isinstance(model, pymc.Model):
            raise InputError(f"from_pymc takes a pymc.Model, not a {type(model).__name__}.")
        require_unknowns(model.free_RVs)
        if not variable:
            require_counts(model)
        self.logp, self.constrain = self._logp, self._constrain
        self.latent, self._key = [each.name for each in model.free_RVs], uuid.uuid4().hex
        # In the order in which they were declared, which a copy does not keep.
        self._names = [*self.latent, *(each.name for each in model.deterministics)]
        given = [each.name for each in model.free_RVs if model.rvs_to_initial_values.get(each) is not None]
        first = _initial_point(model, {}, transformed=False) if given else {}
        self._initial_values = {name: first[name] for name in given}
        self.model = model = _freeze(model, variable)
        start = _initial_point(model, self._initial_values)
        discrete = [name for name in self.latent if not model[name].dtype.startswith("float")]
        self._continuous = [model[name] for name in self.latent if name not in discrete]
        self.inputs = [
            model.rvs_to_values[each] for each in (*self._continuous, *map(model.__getitem__, discrete))
        ]
        self.shapes = {each.name: start[each.name].shape for each in self.inputs}
        self.integers = join_bounds({name: _find_bounds(model, name) for name in discrete}, self.shapes)
        self.params = {"x": real(sum(map(math.prod, self.shapes.values())))}
        self._initial_point = np.nan_to_num(self._join(start), posinf=0, neginf=0)
        self.observed = {
            each.name: Observed(
                np.asarray(model.rvs_to_values[each].eval(**_INTERPRETED)), self._dims(each.name)
            )
            for each in model.observed_RVs
        }
        self.terms = list(self.observed)
        # Zarr reserves names that begin with two underscores, such as Bambi's __obs__.
        self.coords = {
            dim: _labels(values)
            for dim, values in model.coords.items()
            if values is not None and dim[:2] != "__"
        }
        self.variables = {}

    @property
    def initial_point(self) -> Array:
        return self._initial_point

    def complete(self) -> "PymcAdapter":
        try:
            if self._continuous:
                with lock:
                    self.model.dlogp(self._continuous)
                self.grad = self._grad
        except (NotImplementedError, pytensor.gradient.NullTypeGradError):
            self.grad = None
        self.variables = self.variables or self.describe(self._constrain(self.initial_point))
        return self.check_names()

    def describe(self, examples: list[Any]) -> dict[str, Variable]:
        return {
            name: Variable(example.shape, example.dtype.name, self._dims(name))
            for name, example in zip(self._names, examples, strict=True)
        }

    def find_variable_graphs(self) -> list[Any]:
        """The graphs of the variables, from the free coordinates."""
        return list(self.model.replace_rvs_by_values([self.model[name] for name in self._names]))

    def _identity(self) -> object:
        with lock:
            return tuple(_tokens([self.model.logp(), *self.find_variable_graphs()]))

    def _logp(self, point: Array, /, **data: Array) -> Array:
        try:
            return self._compute("logp", lambda: [self.model.logp()], point)[0]
        except IndexError:
            # An index whose bound is another unknown is tried beyond that.
            discrete = [each for each in self.model.free_RVs if each.dtype.startswith("int")]
            if (
                not discrete
                or self._compute("prior", lambda: [self.model.logp(discrete)], point)[0] > -np.inf
            ):
                raise
            return np.array(-np.inf)

    def _constrain(self, point: Array, /, **data: Array) -> list[Array]:
        return self._compute("values", self.find_variable_graphs, point)

    def unconstrain(self, init: Any) -> Array:
        given = self._initial_values | check_init(init, self.variables)
        return super().unconstrain(self._join(_initial_point(self.model, given)))

    def find_terms(self, values: Draws, /, **data: Array) -> list[Array]:
        return self._call(
            "terms", lambda: self.find_term_graphs()[1], map(values.get, self.latent), **_STABLE
        )

    def find_term_graphs(self) -> tuple[Any, Graphs]:
        """From the latent variables as they are stored, in a copy of the model."""
        model = remove_value_transforms(self.model)
        inputs = [model.rvs_to_values[model[name]] for name in self.latent]
        return model, (inputs, model.logp([model[name] for name in self.terms], sum=False))

    def predict(self, draws: Draws, seed: int) -> Draws:
        # With the model's coordinates, or PyMC would take them for changed and draw from the prior.
        coords = {dim: list(values) for dim, values in self.model.coords.items() if values is not None}
        coords |= {dim: list(range(draws[self.latent[0]].shape[at])) for at, dim in enumerate(DRAW_DIMS)}
        posterior = xarray.Dataset(
            {
                name: ((*DRAW_DIMS, *self.variables[name].named_dims(name)), draws[name])
                for name in self.latent
            },
            {dim: xarray.Variable(dim, _vector(values)) for dim, values in coords.items()},
        )
        options = {"return_inferencedata": False, "progressbar": False, "compile_kwargs": dict(_INTERPRETED)}
        with lock:
            logger = logging.getLogger("pymc.sampling.forward")
            was_disabled, logger.disabled = logger.disabled, True
            try:
                return dict(
                    pymc.sample_posterior_predictive(posterior, self.model, random_seed=seed, **options)
                )
            finally:
                logger.disabled = was_disabled

    def _grad(self, point: Array) -> Array:
        (grad,) = self._compute("grad", lambda: [self.model.dlogp(self._continuous)], point)
        return np.append(grad, np.zeros(len(point) - len(grad)))

    def _compute(self, name: str, outputs: Callable[[], list[Any]], point: Array) -> list[Array]:
        return self._call(name, lambda: (self.inputs, outputs()), split(point, self.shapes).values())

    def _call(
        self, name: str, graphs: Callable[[], Graphs], values: Iterable[Array], **options: Any
    ) -> list[Array]:
        """A compiled function serves one thread at a time, so as many are made as are needed at once."""
        idle = _idle_functions(self._key, name)
        try:
            function, inputs = idle.pop()
        except IndexError:
            with lock:
                inputs, outputs = graphs()
                function = self.model.compile_fn(
                    outputs, inputs=inputs, point_fn=False, on_unused_input="ignore", **options
                )
                include_new_libraries()  # PyTensor's C code loads the system's BLAS, beside NumPy's own.
        pieces = [np.array(piece, each.dtype) for piece, each in zip(values, inputs, strict=True)]
        try:
            with one_blas_thread():
                return [np.array(each) for each in function(*pieces)]
        finally:
            idle.append((function, inputs))

    def _join(self, point: Mapping[str, Array]) -> Array:
        return np.concatenate([np.ravel(point[name]) for name in self.shapes], dtype=float)

    def _dims(self, name: str) -> tuple[str | None, ...]:
        return tuple(self.model.named_vars_to_dims.get(name, ()))


@functools.lru_cache(12)
def _idle_functions(key: str, name: str) -> list[Any]:
    """A process keeps them across the copies of a model that it receives."""
    return []


def read_data(model: Any) -> dict[str, Array]:
    """The values of its pm.Data."""
    return {each.name: each.get_value() for each in model.data_vars if hasattr(each, "get_value")}


def find_observed_data(model: Any) -> list[str]:
    """The names of the pm.Data that its observations come from."""
    sources = set(graph_inputs([model.rvs_to_values[each] for each in model.observed_RVs]))
    return [name for name in read_data(model) if model[name] in sources]


def find_rounded_observations(model: Any) -> dict[str, Any]:
    """For each discrete variable that observes floats, their graph. PyMC cuts them to whole numbers."""
    found = {}
    for each in model.observed_RVs:
        node = model.rvs_to_values[each].owner
        is_cast = node is not None and isinstance(getattr(node.op, "scalar_op", None), Cast)
        if is_cast and not each.dtype.startswith("float") and node.inputs[0].dtype.startswith("float"):
            found[each.name] = node.inputs[0]
    return found


def evaluate_with(graph: Any, data: Mapping[Any, Array]) -> Array:
    """With these values in place of some of its pm.Data."""
    constants = {each: pytensor.tensor.constant(values) for each, values in data.items()}
    with lock:
        return clone_replace(graph, constants, rebuild_strict=False).eval(**_INTERPRETED)


def require_counts(model: Any) -> None:
    for name, graph in find_rounded_observations(model).items():
        require_whole(name, evaluate_with(graph, {}))


def require_whole(name: str, values: Array) -> None:
    if len(bad := np.argwhere(~np.isfinite(values := np.atleast_1d(values)) | (np.floor(values) != values))):
        raise InputError(
            f'"{name}" is discrete, but observes {values[tuple(bad[0])]:g} in row {bad[0, 0]:,}, '
            "which PyMC would take for a whole number. Correct that row, or leave it out."
        )


def with_data(model: Any, data: Mapping[str, Array]) -> Any:
    """A copy. A dimension whose length changes loses its labels."""
    with lock:
        copied = _copy(model)
        for name, each in model.rvs_to_initial_values.items():
            copied.rvs_to_initial_values[copied[name.name]] = each
        declared = list(model.named_vars)
        for own in (copied.free_RVs, copied.deterministics):
            own.sort(key=lambda each: declared.index(each.name))
        for name, values in data.items():
            sizes = zip(copied.named_vars_to_dims.get(name, ()), np.shape(values), strict=False)
            labelled = [(dim, size) for dim, size in sizes if copied.coords.get(dim) is not None]
            coords = {dim: range(size) for dim, size in labelled if len(copied.coords[dim]) != size}
            copied.set_data(name, values, coords)
        return copied


def _find_bounds(model: Any, name: str) -> list[Array]:
    """Those that are the same whatever the other unknowns are. Beyond any others the density is zero."""
    node = model[name].owner
    kind = getattr(node.op, "name", None)
    if kind == "bernoulli":
        return [0, 1]
    if kind not in ("categorical", "discrete_uniform", "binomial", "beta_binomial"):
        return [-np.inf, np.inf]
    first, *others = node.op.dist_params(node)
    if kind == "categorical":
        return [0, evaluate_with(first.shape[-1], {}) - 1]
    ends = (first, others[0]) if kind == "discrete_uniform" else (pytensor.tensor.constant(0), first)
    return [
        evaluate_with(end, {}) if all(isinstance(each, Constant) for each in graph_inputs([end])) else beyond
        for end, beyond in zip(ends, (-np.inf, np.inf), strict=True)
    ]


def _copy(model: Any) -> Any:
    # PyMC refuses to copy initial values.
    bare = object.__new__(type(model))
    vars(bare).update(vars(model), rvs_to_initial_values=dict.fromkeys(model.free_RVs))
    copied = bare.copy()
    copied.check_bounds = model.check_bounds
    return copied


def _freeze(model: Any, variable: Collection[str]) -> Any:
    """A copy, so that a later pm.set_data does not reach a running job. Frozen, or PyMC would take the data
    for changed, and predict from the prior."""
    copied = freeze_dims_and_data(
        _copy(model), data=[name for name in read_data(model) if name not in variable]
    )
    copied.check_bounds = model.check_bounds
    return copied


def _initial_point(model: Any, given: Mapping[str, Any], transformed: bool = True) -> Any:
    with lock, pytensor.config.change_flags(**_INTERPRETED):
        return make_initial_point_fn(model=model, overrides=given, return_transformed=transformed)(0)


def _tokens(outputs: list[Any]) -> Iterator[object]:
    """A graph's constants and operations, with the user's own code as it is."""
    numbers: dict[Any, int] = {}
    for each in graph_inputs(outputs):
        numbers[each] = len(numbers)
        value = each.get_value() if hasattr(each, "get_value") else getattr(each, "data", None)
        yield value if isinstance(value, np.ndarray | np.generic) else str(each.type)
    for node in toposort(outputs):
        yield tuple(numbers[each] for each in node.inputs)
        numbers |= {each: at for at, each in enumerate(node.outputs, len(numbers))}
        operation = getattr(node.op, "scalar_op", node.op)
        if _is_users(type(operation)):
            yield operation
            continue
        yield str(node.op)
        yield from (
            each
            for each in vars(operation).values()
            if isinstance(each, types.FunctionType) and _is_users(each)
        )
        yield from _tokens(list(getattr(node.op, "inner_outputs", ())))


def _is_users(code: Any) -> bool:
    return code.__module__.partition(".")[0] not in ("pymc", "pytensor")


def _vector(values: Any) -> Array:
    """One label each, even where a label is a tuple."""
    return np.fromiter(values, object) if isinstance(values[0], tuple) else values


def _labels(values: Any) -> Array:
    """Numbers stay numbers, and all else becomes text."""
    numeric = all(isinstance(value, int | float | np.number) for value in values)
    return np.array(values if numeric else list(map(str, values)))
