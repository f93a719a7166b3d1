"""PyMC models, through PyTensor's JAX back end, which takes many chains at once."""

import copy
import importlib
from functools import cached_property
from typing import Any

import jax
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import in2out

from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.jax_setup import in_float64
from tallgrass.mcmc.programs.program import Program, split
from tallgrass.mcmc.programs.pymc import PymcProgram, lock

# Importing this turns float64 on for the whole process.
_callers_setting = jax.config.read("jax_enable_x64")
_back_end = importlib.import_module("pymc.sampling.jax")
jax.config.update("jax_enable_x64", _callers_setting)


def program_of(model: Any) -> Program:
    plain = PymcProgram(model)
    try:
        return PymcInJax(plain)
    except Exception:  # An operation without a JAX version, a gradient or a fixed shape, each in its own way.
        return plain.completed()


class PymcInJax:
    in_jax = True
    grad: Any = None

    def __init__(self, plain: PymcProgram) -> None:
        self._plain = plain
        self.size, self.centre, self.latent = plain.size, plain.centre, plain.latent
        self.observed, self.coords = plain.observed, plain.coords
        self.unconstrain, self.log_likelihood, self.predict = (
            plain.unconstrain,
            plain.log_likelihood,
            plain.predict,
        )
        self.at_home: Any = self._at_home
        with in_float64():
            jax.eval_shape(jax.grad(self.logp), self.centre)
            self.variables = plain.variables = plain.described(jax.eval_shape(self.values, self.centre))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_logp", "_values")}

    def functions(self) -> tuple[Any, ...]:
        return ()

    def logp(self, point: Array) -> Array:
        return self._logp(*split(point, self._plain.shapes).values())[0]

    def values(self, point: Array) -> list[Array]:
        return list(self._values(*split(point, self._plain.shapes).values()))

    def _at_home(self) -> Program:
        return copy.copy(self._plain).completed()

    @cached_property
    def _logp(self) -> Any:
        model = self._plain.model
        with lock:
            logp = model.logp()
            if model.check_bounds:  # The back end would drop the checks on parameters.
                checks = in2out(local_check_parameter_to_ninf_switch)
                graph = FunctionGraph(outputs=[logp], copy_inputs=False, copy_orphans=False)
                checks.rewrite(graph)
                (logp,) = graph.outputs
            return self._in_jax([logp])

    @cached_property
    def _values(self) -> Any:
        with lock:
            return self._in_jax(self._plain.reported())

    def _in_jax(self, outputs: list[Any]) -> Any:
        # It is first asked for while JAX traces, and its constants must outlive that trace.
        with jax.ensure_compile_time_eval():
            return jax.jit(_back_end.get_jaxified_graph(self._plain.inputs, outputs))
