"""Where JAX computes, how exactly, and how for many points. The caller's own settings stay."""

import math
import operator
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jaxlib import xla_client

from tallgrass.blas import has_limit_per_thread, limit_this_thread, one_blas_thread
from tallgrass.errors import InputError, JobError

# A GPU would add in any order, and pick its kernels by timing them. Both change the bits.
COMPILER_OPTIONS: dict[str, Any] = {"cuda": {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0}}

_LARGE_CONSTANT = 1 << 16
_THREADS = "PJRT_NPROC"
_devices: dict[str, Any] = {}
_lock = threading.Lock()

_FACTORISATIONS = {
    "cholesky",
    "eig",
    "eigh",
    "geqrf",
    "lu",
    "qr",
    "schur",
    "svd",
    "triangular_solve",
    "tridiagonal_solve",
}


@contextmanager
def in_float64(platform: str = "cpu") -> Iterator[None]:
    """A CUDA build would use the GPU unless it is told otherwise."""
    with jax.enable_x64(True), jax.default_device(device_of(platform)):
        yield


@contextmanager
def explaining_failures() -> Iterator[None]:
    """The search for modes takes an error for zero density, which is right only of the user's callback."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "error calling callback" in str(error):
            raise
        kind = MemoryError if "out of memory" in str(error).lower() else JobError
        raise kind(
            f"JAX could not run the model: {error}\nIf memory is short, end other programs on the device, or "
            "use fewer workers on it."
        ) from None


def device_of(platform: str) -> Any:
    with _lock:
        if platform not in _devices:
            _devices[platform] = _single_threaded_cpu() if platform == "cpu" else _accelerator(platform)
        return _devices[platform]


def _single_threaded_cpu() -> Any:
    """A device of our own, which gives each operation to one thread.

    JAX's usual one splits sums and products by the number of cores, which changes their bits, and no option
    of the compiler stops that. A client reads the size of its thread pool from the environment, once.
    """
    jax.devices("cpu")  # So that the user's own device is not made meanwhile.
    before, os.environ[_THREADS] = os.environ.get(_THREADS), "1"
    try:
        client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    finally:
        if before is None:
            del os.environ[_THREADS]
        else:
            os.environ[_THREADS] = before
    device = client.devices()[0]
    if has_limit_per_thread():
        _limit_blas_of_pool(device)
    return device


def _limit_blas_of_pool(device: Any) -> None:
    """The device hands some of a program's independent parts, LAPACK's too, to the one thread of its pool.

    Sixteen independent callbacks are enough for some to run there.
    """

    def limit(part: Any) -> Any:
        limit_this_thread()
        return part

    parts = [np.zeros(1024, np.float32)] * 16
    with one_blas_thread(), jax.default_device(device):
        program = jax.jit(lambda parts: [jax.pure_callback(limit, each, each) for each in parts])
        jax.block_until_ready(program(parts))


def wait_for_arguments(arguments: Any) -> Any:
    """A program whose arguments are still being copied runs on another thread, which has no BLAS limit."""
    if not has_limit_per_thread():
        return arguments
    moved = jax.tree.map(
        lambda each: jax.device_put(each) if isinstance(each, np.ndarray) else each, arguments
    )
    return jax.block_until_ready(moved)


def _accelerator(platform: str) -> Any:
    try:
        return jax.devices(platform)[0]
    except RuntimeError as error:
        raise InputError(
            f'device="{platform}" needs an NVIDIA GPU with free memory, which nvidia-smi shows, and JAX\'s '
            f'CUDA build: pip install "jax[cuda13]". Or leave out device. JAX says: {error}'
        ) from None


def lift_constants(function: Callable[..., Any], *example: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function with its large constants as further keywords, and their values.

    Left inside, they would be copied into every compiled program, which takes seconds for each 100 MB.
    """
    traced = jax.make_jaxpr(function)(*example)
    named = {f"constant_{at}": each for at, each in enumerate(traced.consts)}

    def evaluate(*arguments: Any, **given: Any) -> Any:
        constants = list((named | given).values())
        return jax.core.eval_jaxpr(traced.jaxpr, constants, *jax.tree.leaves(arguments))[0]

    return evaluate, {name: each for name, each in named.items() if np.size(each) > _LARGE_CONSTANT}


def over_points(function: Callable[..., Any], *points: Any) -> Any:
    """The function of each point along the first axes, on a CPU.

    JAX shares a stack of matrices out over its own threads and waits for them. Once each of its threads is
    waiting so, none is left to do the work, and all hang. So such a function takes its points in turn.
    """
    if stacks_matrices(jax.make_jaxpr(jax.vmap(function))(*points)):
        return jax.lax.map(lambda point: function(*point), points)
    return jax.vmap(function)(*points)


def stacks_matrices(program: Any) -> bool:
    return any(
        each.primitive.name in _FACTORISATIONS and math.prod(each.invars[0].aval.shape[:-2]) > 1
        for each, _ in equations_in(program)
    )


def equations_in(program: Any, times: int = 1) -> Iterator[tuple[Any, int]]:
    """Each plain operation of a traced program, and how often it runs."""
    for equation in getattr(program, "jaxpr", program).eqns:
        given = [
            part
            for each in equation.params.values()
            for part in (each if isinstance(each, tuple) else [each])
        ]
        inner = [each for each in given if isinstance(each, core.ClosedJaxpr | core.Jaxpr)]
        for each in inner:
            yield from equations_in(each, times * (equation.params.get("length") or 1))
        if not inner:
            yield equation, times


def map_constants(function: Callable[[Any], Any], program: Any) -> Any:
    """A traced program with the function of each of its constants. It is the same object if they all are."""

    def map_each(old: Any) -> Any:
        new = [map_constants(function, each) for each in old]
        return old if all(map(operator.is_, old, new)) else type(old)(new)

    if isinstance(program, core.Literal):
        value = function(program.val)
        return program if value is program.val else core.Literal(value, program.aval)
    if isinstance(program, core.JaxprEqn):
        inputs, old = map_each(program.invars), list(program.params.values())
        params = map_each(old)
        if inputs is program.invars and params is old:
            return program
        return program.replace(invars=inputs, params=dict(zip(program.params, params, strict=True)))
    if isinstance(program, core.ClosedJaxpr | core.Jaxpr):
        inner: Any = getattr(program, "jaxpr", program)
        old = list(getattr(program, "consts", ()))
        equations, constants = map_each(inner.eqns), list(map(function, old))
        if equations is inner.eqns and all(map(operator.is_, old, constants)):
            return program
        inner = inner.replace(eqns=equations)
        return core.ClosedJaxpr(inner, constants) if isinstance(program, core.ClosedJaxpr) else inner
    return map_each(program) if type(program) in (tuple, list) else program
