"""PyMC models, through PyTensor's JAX back end, which takes many chains at once."""

import copy
import importlib
from collections.abc import Collection
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor import tensor
from pytensor.tensor.sharedvar import TensorSharedVariable

from tallgrass.engine.plan import digest_of_data
from tallgrass.errors import InputError
from tallgrass.mcmc.adapters.base import (
    MASK,
    REAL_ROWS,
    Adapter,
    Dataset,
    Draws,
    ModelOfData,
    split,
    spread_mask,
)
from tallgrass.mcmc.adapters.functions import JAX_BYTES
from tallgrass.mcmc.adapters.pymc import (
    Graphs,
    PymcAdapter,
    evaluate_with,
    find_observed_data,
    find_rounded_observations,
    lock,
    read_data,
    require_whole,
    with_data,
)
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.targets.jax_setup import in_float64

# Importing this turns float64 on for the whole process.
_callers_setting = jax.config.read("jax_enable_x64")
_back_end = importlib.import_module("pymc.sampling.jax")
jax.config.update("jax_enable_x64", _callers_setting)

# Only if a graph is inlined as it is traced can `lift_constants` find its data.
_INLINE = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


class CurrentAdapter:
    """Gives a PyMC model's adapter, which is made again only once its data have been set to others."""

    def __init__(self, model: Any) -> None:
        self._model, self._adapter = model, adapt_pymc(model)
        self._digest = self._digest_of_data()

    def __call__(self) -> Adapter:
        if (digest := self._digest_of_data()) != self._digest:
            self._adapter, self._digest = adapt_pymc(self._model), digest
        return self._adapter

    def _digest_of_data(self) -> str:
        model = self._model
        outputs = [*model.named_vars.values(), *(model.rvs_to_values[each] for each in model.observed_RVs)]
        shared = [each for each in graph_inputs(outputs) if isinstance(each, TensorSharedVariable)]
        return digest_of_data(
            ([each.get_value() for each in shared], dict(model.coords), list(model.named_vars))
        )


class PymcOfData(ModelOfData):
    masks_itself, has_fallback, is_python = True, True, False

    def __init__(self, model: Any) -> None:
        self._model, data = with_data(model, {}), read_data(model)
        if not data:
            raise InputError("The PyMC model has no pm.Data for the data sets to set. Declare its data so.")
        self._types = {name: each.dtype for name, each in data.items()}
        self._rows = {name: len(each) for name, each in data.items() if each.ndim}
        self._observed = find_observed_data(model)
        self._counts = {
            name: (graph, [each.name for each in graph_inputs([graph]) if each.name in data])
            for name, graph in find_rounded_observations(self._model).items()
        }
        super().__init__([name for name in data if name != MASK], [], MASK in data)

    def trace(self, fixed: Dataset, examples: Dataset) -> Adapter:
        # The model's own values stand in, so that nothing depends on which data set came first.
        data = read_data(self._model)
        own = {name: np.resize(each, examples[name].shape) for name, each in data.items() if name in examples}
        return PymcInJax(PymcAdapter(with_data(self._model, {**fixed, **own}), own), examples).check_names()

    def bind(self, data: Dataset) -> Adapter:
        return PymcAdapter(with_data(self._model, data)).complete()

    def identity(self) -> object:
        return PymcAdapter(self._model, list(self._types))._identity()

    def find_unset(self, names: Collection[str]) -> list[str]:
        """Those with a value for each row, and what is observed unless something else that is, is set."""
        rows = {self._rows[name] for name in names if name in self._rows}
        by_row = [name for name, count in self._rows.items() if count in rows and name not in (*names, MASK)]
        return by_row if set(self._observed) & set(names) else [*self._observed, *by_row]

    def check_data(self, data: Dataset) -> Dataset:
        typed = {
            name: np.asarray(each).astype(self._types[name])
            for name, each in super().check_data(data).items()
        }
        for name, each in typed.items():
            if each.dtype.kind != "f" and not np.array_equal(each, data[name]):
                raise InputError(
                    f'"{name}" has values that its pm.Data of {each.dtype} can\'t hold. Give that floats.'
                )
        for name, (graph, sources) in self._counts.items():
            given = {self._model[each]: typed[each] for each in sources if each in typed}
            require_whole(name, given[graph] if graph in given else evaluate_with(graph, given))
        return typed


def adapt_pymc(model: Any) -> Adapter:
    plain = PymcAdapter(model)
    try:
        return PymcInJax(plain, {})
    except Exception:  # An operation without a JAX version, a gradient or a fixed shape, each in its own way.
        return plain.complete()


class PymcInJax(Adapter):
    in_jax, libraries = True, JAX_BYTES + PymcAdapter.libraries

    def __init__(self, plain: PymcAdapter, data: Dataset) -> None:
        """It takes keywords of the shapes of `data`, for the pm.Data that `plain` has left variable."""
        self._plain, self._is_masked = plain, REAL_ROWS in data
        self._data_shapes = {name: each.shape for name, each in data.items() if name != REAL_ROWS}
        self.params, self.latent, self.observed, self.coords = (
            plain.params,
            plain.latent,
            plain.observed,
            plain.coords,
        )
        self.logp, self.constrain = self._sum_terms, self._constrain
        self.shapes, self.integers, self.terms = plain.shapes, plain.integers, plain.terms
        self.fallback = None if data else self._complete_plain
        with in_float64():
            jax.eval_shape(jax.grad(self.logp), plain.initial_point, **data)
            examples = jax.eval_shape(self._constrain, plain.initial_point, **data)
        self.variables = plain.variables = plain.describe(examples)

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_logp", "_values", "_terms")
        }

    @property
    def initial_point(self) -> Array:
        return self._plain.initial_point

    def unconstrain(self, init: Any) -> Array:
        return self._plain.unconstrain(init)

    def find_terms(self, values: Draws, /, **data: Array) -> list[Array]:
        terms = self._terms(*map(values.get, self.latent), *map(data.get, self._data_shapes))
        return [_mask(each, data) for each in terms]

    def predict(self, draws: Draws, seed: int) -> Draws:
        return self._plain.predict(draws, seed)

    def _identity(self) -> object:
        return ()

    def _sum_terms(self, point: Array, /, **data: Array) -> Array:
        total, *terms = self._logp(*self._arguments(point, data))
        return total + sum(_mask(each, data).sum() for each in terms)

    def _constrain(self, point: Array, /, **data: Array) -> list[Array]:
        return list(self._values(*self._arguments(point, data)))

    def _arguments(self, point: Array, data: Draws) -> list[Array]:
        pieces = zip(split(point, self.shapes).values(), self._plain.inputs, strict=True)
        return [*(piece.astype(each.dtype) for piece, each in pieces), *map(data.get, self._data_shapes)]

    def _complete_plain(self) -> Adapter:
        return copy.copy(self._plain).complete()

    @cached_property
    def _logp(self) -> Any:
        model = self._plain.model
        with lock:
            seen = [*model.observed_RVs, *model.potentials]
            terms = (
                [model.logp(model.free_RVs), *model.logp(seen, sum=False)]
                if self._is_masked
                else [model.logp()]
            )
            if model.check_bounds:  # The back end would drop the checks on parameters.
                checks = in2out(local_check_parameter_to_ninf_switch)
                graph = FunctionGraph(outputs=terms, copy_inputs=False, copy_orphans=False)
                checks.rewrite(graph)
                terms = graph.outputs
            return self._in_jax(model, (self._plain.inputs, terms))

    @cached_property
    def _values(self) -> Any:
        with lock:
            return self._in_jax(self._plain.model, (self._plain.inputs, self._plain.find_variable_graphs()))

    @cached_property
    def _terms(self) -> Any:
        with lock:
            return self._in_jax(*self._plain.find_term_graphs())

    def _in_jax(self, model: Any, graphs: Graphs) -> Any:
        inputs, outputs = graphs
        given = {
            model[name]: tensor(name, dtype=model[name].dtype, shape=shape)
            for name, shape in self._data_shapes.items()
        }
        outputs = clone_replace(outputs, given) if given else outputs
        # It is first asked for while JAX traces, and its constants must outlive that trace.
        with jax.ensure_compile_time_eval():
            return jax.jit(_back_end.get_jaxified_graph([*inputs, *given.values()], outputs), inline=_INLINE)


def _mask(terms: Array, data: Draws) -> Array:
    return jnp.where(spread_mask(data[REAL_ROWS], terms.shape), terms, 0) if REAL_ROWS in data else terms
