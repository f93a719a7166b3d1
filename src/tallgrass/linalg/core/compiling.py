"""Numba's compiler, as all our loops use it. Importing this loads Numba, so only work that needs it does."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.extending import intrinsic

F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F) -> F:
    """It releases the GIL. The first use on a machine compiles, and is cached."""
    try:
        return cast(F, numba.njit(nogil=True, cache=True)(function))
    except RuntimeError:  # No folder for the cache can be written.
        return cast(F, numba.njit(nogil=True)(function))


def lane_adder(count: int) -> Any:
    """For compiled code, a function that does target.flat[to:][:count] += factor *
    source.flat[start:][:count].

    As one vector operation. From a plain loop, LLVM makes code that first tests whether the two overlap.
    """

    @intrinsic  # type: ignore[untyped-decorator]
    def add_lanes(context: Any, target: Any, to: Any, factor: Any, source: Any, start: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            lanes, index = ir.VectorType(ir.DoubleType(), count), ir.IntType(32)
            arrays = (context.make_array(signature.args[at])(context, builder, values[at]) for at in (0, 3))
            sums, terms = (
                builder.bitcast(builder.gep(array.data, [place]), lanes.as_pointer())
                for array, place in zip(arrays, (values[1], values[4]), strict=True)
            )
            first = builder.insert_element(lanes(None), values[2], index(0))
            factors = builder.shuffle_vector(first, lanes(None), ir.VectorType(index, count)(None))
            product = builder.fmul(factors, builder.load(terms, align=8))
            builder.store(builder.fadd(builder.load(sums, align=8), product), sums, align=8)

        return numba.void(target, numba.intp, numba.float64, source, numba.intp), generate

    return add_lanes
