"""The plan of a user's operation: open its tables, and note what identifies the rest of its arguments."""

import inspect
import json
import re
import types
import typing
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tallgrass.data.read import read
from tallgrass.data.table import Table
from tallgrass.engine.plan import Cost, JobOptions, Plan
from tallgrass.engine.run import Run
from tallgrass.engine.users.items import label_of
from tallgrass.engine.users.run import UsersRun
from tallgrass.engine.users.value import Value, value_result
from tallgrass.identity.identify import digest_of_data, survey
from tallgrass.store.records import Json
from tallgrass.store.values import Values

_MOST_SPELLED = 200


def plan_of(
    function: Callable[..., Any], bound: inspect.BoundArguments, grows: tuple[str, ...], job: JobOptions
) -> Plan[Any]:
    parameters, given = bound.signature.parameters, dict(bound.arguments)
    tables = {
        name: replace(read(value), text=True)
        for name, value in given.items()
        if isinstance(value, Table) or (value is not None and is_table_hint(parameters[name].annotation))
    }
    others = {name: value for name, value in given.items() if name not in tables}
    code = {function.__name__: function} | {name: each for name, each in others.items() if name not in grows}
    # Only names and kinds go to a cluster with the job, since an annotation need not pickle.
    bare = inspect.Signature([inspect.Parameter(each.name, each.kind) for each in parameters.values()])
    versioned, order, names = job.get("version") is not None, list(given), list(tables)

    def work(run: Run, *parsed: Table) -> Value:
        # Text columns were parsed too, for steps that ask for frames.
        opened = {name: replace(table, text=False) for name, table in zip(names, parsed, strict=True)}
        call = inspect.BoundArguments(bare, {name: (others | opened)[name] for name in order})
        own = UsersRun(run, survey(code), opened.values(), versioned, bool(grows))
        return value_result(function(own, *call.args, **call.kwargs))

    arguments = {name: _described(name, value, name in grows) for name, value in others.items()}
    return Plan(
        work,
        list(tables.values()),
        arguments=arguments | dict.fromkeys(tables, "a table"),
        cost=lambda *tables: Cost((2, 2)),  # Unknown, so any text is parsed beforehand.
        code=code,
        kind=Value,
        values=Values(survey(code).classes, loaded=True),
    )


def is_table_hint(hint: Any) -> bool:
    if isinstance(hint, str):
        return re.search(r"(^|[ .\[])Table\b", hint) is not None and "pa." not in hint
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return hint is Table or (is_union and Table in typing.get_args(hint))


def is_digest(described: Json) -> bool:
    """Whether an argument is described by its digest, or by those of its items."""
    if isinstance(described, list):
        return bool(described) and all(re.fullmatch("[0-9a-f]{8}", str(each)) for each in described)
    return re.fullmatch(r"\w+ [0-9a-f]{32}", str(described)) is not None


def _described(name: str, value: Any, grows: bool) -> Json:
    """As it is, if it is short and plain, and else by its digest. Functions in it are the job's code."""
    if callable(value):
        return "a function"
    value = value.item() if grows and getattr(value, "shape", None) == () else value
    if grows and isinstance(value, range | list | tuple):
        return [digest_of_data(each)[:8] for each in value]
    with suppress(TypeError, ValueError):
        text = json.dumps(value, allow_nan=False)
        if len(text) <= _MOST_SPELLED and label_of(value, name) == value:
            return json.loads(text)
    return f"{type(value).__name__} {digest_of_data(value)}"
