"""PyMC models, through PyTensor's JAX back end, which takes many chains at once."""

import copy
import importlib
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor import tensor
from pytensor.tensor.sharedvar import TensorSharedVariable

from tallgrass.engine.plan import digest_of_data
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.jax_setup import in_float64
from tallgrass.mcmc.programs.program import REAL_ROWS, Draws, Program, along_rows, split
from tallgrass.mcmc.programs.pymc import PymcProgram, lock

# Importing this turns float64 on for the whole process.
_callers_setting = jax.config.read("jax_enable_x64")
_back_end = importlib.import_module("pymc.sampling.jax")
jax.config.update("jax_enable_x64", _callers_setting)


class CurrentProgram:
    """Gives a PyMC model's program, which is made again only once its data have been set to others."""

    def __init__(self, model: Any) -> None:
        self._model, self._program = model, program_of(model)
        self._digest = self._digest_of_data()

    def __call__(self) -> Program:
        if (digest := self._digest_of_data()) != self._digest:
            self._program, self._digest = program_of(self._model), digest
        return self._program

    def _digest_of_data(self) -> str:
        model = self._model
        outputs = [*model.named_vars.values(), *(model.rvs_to_values[each] for each in model.observed_RVs)]
        shared = [each for each in graph_inputs(outputs) if isinstance(each, TensorSharedVariable)]
        return digest_of_data(
            ([each.get_value() for each in shared], dict(model.coords), list(model.named_vars))
        )


def program_of(model: Any) -> Program:
    plain = PymcProgram(model)
    try:
        return PymcInJax(plain, {})
    except Exception:  # An operation without a JAX version, a gradient or a fixed shape, each in its own way.
        return plain.completed()


class PymcInJax:
    in_jax = True
    grad: Any = None

    def __init__(self, plain: PymcProgram, data: Draws) -> None:
        """It takes keywords of the shapes of `data`, for the pm.Data that `plain` has left variable."""
        self._plain, self._is_masked = plain, REAL_ROWS in data
        self._data_shapes = {name: each.shape for name, each in data.items() if name != REAL_ROWS}
        self.size, self.centre, self.latent = plain.size, plain.centre, plain.latent
        self.observed, self.coords = plain.observed, plain.coords
        self.unconstrain, self.log_likelihood, self.predict = (
            plain.unconstrain,
            plain.log_likelihood,
            plain.predict,
        )
        self.at_home: Any = None if data else self._at_home
        with in_float64():
            jax.eval_shape(jax.grad(self.logp), self.centre, **data)
            self.variables = plain.variables = plain.described(
                jax.eval_shape(self.values, self.centre, **data)
            )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_logp", "_values")}

    def functions(self) -> tuple[Any, ...]:
        return ()

    def logp(self, point: Array, /, **data: Array) -> Array:
        total, *terms = self._logp(*self._arguments(point, data))
        return total + sum(
            jnp.where(along_rows(data[REAL_ROWS], each.shape), each, 0).sum() for each in terms
        )

    def values(self, point: Array, /, **data: Array) -> list[Array]:
        return list(self._values(*self._arguments(point, data)))

    def _arguments(self, point: Array, data: Draws) -> list[Array]:
        return [*split(point, self._plain.shapes).values(), *(data[name] for name in self._data_shapes)]

    def _at_home(self) -> Program:
        return copy.copy(self._plain).completed()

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
            return self._in_jax(terms)

    @cached_property
    def _values(self) -> Any:
        with lock:
            return self._in_jax(self._plain.reported())

    def _in_jax(self, outputs: list[Any]) -> Any:
        model = self._plain.model
        given = {
            model[name]: tensor(name, dtype=model[name].dtype, shape=shape)
            for name, shape in self._data_shapes.items()
        }
        outputs = clone_replace(outputs, given) if given else outputs
        # It is first asked for while JAX traces, and its constants must outlive that trace.
        with jax.ensure_compile_time_eval():
            return jax.jit(_back_end.get_jaxified_graph([*self._plain.inputs, *given.values()], outputs))
