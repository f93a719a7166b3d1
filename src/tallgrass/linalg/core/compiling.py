"""Numba's compiler, as all our loops use it. Importing this loads Numba, so only work that needs it does."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.extending import intrinsic, models, register_model

F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F) -> F:
    """It releases the GIL. The first use on a machine compiles, and is cached."""
    try:
        return cast(F, numba.njit(nogil=True, cache=True)(function))
    except RuntimeError:  # No folder for the cache can be written.
        return cast(F, numba.njit(nogil=True)(function))


class _LanesType(numba.types.Type):  # type: ignore[misc]
    """Of a few floats that compiled code keeps in a vector register.

    From a plain loop over them, LLVM makes code that goes through memory, and tests for overlaps.
    """

    def __init__(self, count: int) -> None:
        super().__init__(f"Lanes{count}")
        self.count = count


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _LanesType) -> None:
        super().__init__(manager, kind, ir.VectorType(ir.DoubleType(), kind.count))


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def zero_lanes(_: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.get_value_type(signature.return_type)(None)

    return _LanesType(count.literal_value)(count), generate


@intrinsic  # type: ignore[untyped-decorator]
def add_from(_: Any, lanes: Any, factor: Any, array: Any, at: Any) -> Any:
    """Gives lanes + factor * array.flat[at:][: len(lanes)]."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        place = _point_at(context, builder, array, values)
        return _multiply_add(builder, values[0], values[1], builder.load(place, align=8))

    return lanes(lanes, numba.float64, array, numba.intp), generate


@intrinsic  # type: ignore[untyped-decorator]
def add_to(_: Any, lanes: Any, factor: Any, array: Any, at: Any) -> Any:
    """array.flat[at:][: len(lanes)] += factor * lanes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        place = _point_at(context, builder, array, values)
        builder.store(
            _multiply_add(builder, builder.load(place, align=8), values[1], values[0]), place, align=8
        )

    return numba.void(lanes, numba.float64, array, numba.intp), generate


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_: Any, array: Any, at: Any) -> Any:
    """Ask for the cache line of array.flat[at], which will soon be needed. It may lie outside the array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data, number = context.make_array(array)(context, builder, values[0]).data, ir.IntType(32)
        place = builder.bitcast(builder.gep(data, [values[1]]), ir.IntType(8).as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [place.type, number, number, number])
        call = builder.module.declare_intrinsic("llvm.prefetch", [place.type], kind)
        builder.call(call, [place, number(0), number(3), number(1)])

    return numba.void(array, numba.intp), generate


def _point_at(context: Any, builder: Any, kind: Any, values: Any) -> Any:
    lanes, _, array, at = values
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [at]), lanes.type.as_pointer())


def _multiply_add(builder: Any, total: Any, factor: Any, lanes: Any) -> Any:
    index, empty = ir.IntType(32), lanes.type(None)
    first = builder.insert_element(empty, factor, index(0))
    factors = builder.shuffle_vector(first, empty, ir.VectorType(index, lanes.type.count)(None))
    return builder.fadd(total, builder.fmul(factors, lanes))
