"""Turns a function that makes a `Plan` into the public function that carries it out."""

import functools
import inspect
import numbers
import typing
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from tallgrass.engine.jobs.execution import deliver
from tallgrass.engine.plan import JobOptions, Plan
from tallgrass.errors import InputError

P = ParamSpec("P")
T = TypeVar("T")

_JOB_DEFAULTS = {"out": None, "client": None, "progress": None, "keep": (), "overwrite": False}


def operation(make_plan: Callable[P, Plan[T]]) -> Callable[P, T]:
    """`make_plan` takes `**job: Unpack[JobOptions]`, and its docstring ends with its `Args`.

    The public function lists those keywords one by one, and checks `Literal` choices and the seed.
    """
    hints = typing.get_type_hints(make_plan)
    signature = inspect.signature(make_plan)
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=_JOB_DEFAULTS[name], annotation=hint)
        for name, hint in typing.get_type_hints(JobOptions).items()
        if name not in signature.parameters
    ]
    signature = inspect.Signature([*own, *shared], return_annotation=typing.get_args(hints["return"])[0])

    def checked_plan(*args: P.args, **kwargs: P.kwargs) -> Plan[T]:
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{make_plan.__name__}() {error}") from None
        for name, value in given.items():
            _check(name, value, hints.get(name))
        return make_plan(*args, **kwargs)

    @functools.wraps(make_plan)
    def public(*args: P.args, **kwargs: P.kwargs) -> T:
        return typing.cast(T, deliver(checked_plan(*args, **kwargs)))

    added = tuple(f"    {each.name}:" for each in shared)
    shared_help = [
        line for line in inspect.cleandoc(JobOptions.__doc__ or "").splitlines() if line.startswith(added)
    ]
    public.__doc__ = "\n".join([inspect.cleandoc(make_plan.__doc__ or ""), *shared_help])
    vars(public).update(__signature__=signature, _plan=checked_plan)
    return public


def _check(name: str, value: Any, hint: Any) -> None:
    if typing.get_origin(hint) is typing.Literal and value not in typing.get_args(hint):
        choices = ", ".join(f'"{choice}"' for choice in typing.get_args(hint))
        raise InputError(f"{name} must be one of {choices}, not {value!r}.")
    if name == "seed" and not (isinstance(value, numbers.Integral) and int(value) >= 0):
        raise InputError(f"seed must be a whole number, 0 or more, not {value!r}.")
