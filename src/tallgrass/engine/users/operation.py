"""The decorator for users' operations. The function is the work itself, and its plan opens its tables."""

import functools
import inspect
import json
import re
import types
import typing
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Concatenate, Protocol, TypeVar, overload

import numpy as np

from tallgrass.data.read import read
from tallgrass.data.table import Table
from tallgrass.engine import run as engine
from tallgrass.engine.jobs.call import OPTION_DEFAULTS, Parameters
from tallgrass.engine.operation import Operation
from tallgrass.engine.plan import Code, Cost, Plan
from tallgrass.engine.results.values import Value, value_result
from tallgrass.engine.users.items import label_of
from tallgrass.engine.users.run import Run
from tallgrass.errors import InputError
from tallgrass.identity.identify import digest_of_data, survey
from tallgrass.store.records import Json

T = TypeVar("T")
_MOST_SPELLED = 200


class _Decorator(Protocol):
    def __call__(self, function: Callable[Concatenate[Run, ...], T], /) -> Callable[..., T]: ...


@overload
def operation(function: Callable[Concatenate[Run, ...], T], /) -> Callable[..., T]: ...
@overload
def operation(*, grows: Sequence[str] = ()) -> _Decorator: ...
def operation(function: Callable[..., Any] | None = None, /, *, grows: Sequence[str] = ()) -> Any:
    """Make a job of a function whose first parameter is a `Run`.

    The caller leaves the run out, and may add the keywords of a job. A parameter that is annotated as a
    `Table` takes any data.

    Args:
        function: It takes its steps through the run, and returns a value.
        grows: The arguments that may be larger in a later call, which then carries the job on.
    """
    if function is None:
        return functools.partial(operation, grows=grows)
    if not inspect.isfunction(function):
        raise InputError(f"operation decorates a function, not {function!r:.60}. Write grows= by its name.")
    name, written = function.__name__, inspect.signature(function)
    grown = (grows,) if isinstance(grows, str) else tuple(grows)
    own = [
        each.replace(annotation=_evaluate(each.annotation, function)) for each in written.parameters.values()
    ]
    _check_parameters(name, own, grown)
    tables = [each.name for each in own[1:] if _is_table_hint(each.annotation)]
    unset = {each.name: None for each in own[1:] if each.default is None}
    signature = written.replace(parameters=own[1:])
    make_plan = functools.partial(_make_plan, function, grown)
    return Operation(
        function, Parameters(name, grown, tables, tables, unset), signature, make_plan
    ).as_function()


def _make_plan(
    function: Callable[..., Any], grows: tuple[str, ...], bound: inspect.BoundArguments, options: object
) -> Plan[Any]:
    parameters, given = bound.signature.parameters, dict(bound.arguments)
    tables = {
        name: replace(read(value), text=True, spellings=True)
        for name, value in given.items()
        if isinstance(value, Table) or (value is not None and _is_table_hint(parameters[name].annotation))
    }
    others = {name: value for name, value in given.items() if name not in tables}
    code = {function.__name__: function} | {name: each for name, each in others.items() if name not in grows}
    # Only names and kinds go to a cluster with the job, since an annotation need not pickle.
    bare = inspect.Signature([inspect.Parameter(each.name, each.kind) for each in parameters.values()])
    order, names = list(given), list(tables)

    def work(steps: engine.Run, *parsed: Table) -> Value:
        # Text columns were parsed too, for steps that ask for frames.
        opened = {name: replace(table, text=False) for name, table in zip(names, parsed, strict=True)}
        call = inspect.BoundArguments(bare, {name: (others | opened)[name] for name in order})
        run = Run(steps, survey(code), opened.values(), bool(grows))
        run._depend_on_files(list(others.values()))
        return value_result(function(run, *call.args, **call.kwargs))

    arguments = {name: _describe(name, value, name in grows) for name, value in others.items()}
    return Plan(
        work,
        list(tables.values()),
        arguments=arguments | dict.fromkeys(tables, "a table"),
        cost=lambda *tables: Cost((2, 2)),  # Unknown, so any text is parsed beforehand.
        code=Code(code),
        kind=Value,
    )


def _evaluate(annotation: Any, function: Callable[..., Any]) -> Any:
    """Text that names something unknown, such as a local class, stays text."""
    if isinstance(annotation, str):
        with suppress(NameError, AttributeError):
            return eval(annotation, inspect.unwrap(function).__globals__)
    return annotation


def _check_parameters(name: str, parameters: list[inspect.Parameter], grows: tuple[str, ...]) -> None:
    first = parameters[0] if parameters else None
    if (
        first is None
        or first.kind > first.POSITIONAL_OR_KEYWORD
        or not (first.annotation is first.empty or "Run" in str(first.annotation) or first.name == "run")
    ):
        raise InputError(
            f"The first parameter of {name} must be the run, as in def {name}(run: tg.Run, ...)."
        )
    names = {each.name for each in parameters[1:]}
    if taken := names & OPTION_DEFAULTS.keys():
        raise InputError(
            f'"{min(taken)}" is a keyword of every job. Give that parameter of {name} another name.'
        )
    if unknown := set(grows) - names:
        raise InputError(f'grows names "{min(unknown)}", which is no parameter of {name}.')


def _is_table_hint(hint: Any) -> bool:
    if isinstance(hint, str):
        return re.search(r"(^|[ .\[])Table\b", hint) is not None and "pa." not in hint
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return hint is Table or (is_union and Table in typing.get_args(hint))


def _describe(name: str, value: Any, grows: bool) -> Json:
    """As it is, if it is short and plain, and else by its digest. Functions in it are the job's code."""
    if callable(value):
        return "a function"
    if grows and isinstance(value, np.generic | np.ndarray) and value.shape == ():
        value = value.item()
    if grows and isinstance(value, range | list | tuple):
        return [digest_of_data(each)[:8] for each in value]
    with suppress(TypeError, ValueError):
        text = json.dumps(value, allow_nan=False)
        if len(text) <= _MOST_SPELLED and label_of(value, name) == value:
            return json.loads(text)
    return f"{type(value).__name__} {digest_of_data(value)}"
