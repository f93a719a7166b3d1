"""A call in the user's own terms, for pages and reports: short, and without credentials or data."""

import inspect
import shlex
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from tallgrass.data.prepared.steps import DerivedSource, Step
from tallgrass.data.table import Table
from tallgrass.engine.results import Result
from tallgrass.engine.users.items import label_of

_MOST_LETTERS, _MOST_ITEMS = 2000, 8
# An array under another name is data.
_LISTS = ("ridge", "penalties")


def describe_arguments(
    function: Any, given: Mapping[str, Any], words: Sequence[str] | None
) -> dict[str, str]:
    """Those that are not at their defaults, after the `words` of a command."""
    parameters, found = inspect.signature(function).parameters, dict[str, str]()
    if words:
        found["command"] = str(label_of(shlex.join(["tallgrass", *words])))
    for name, value in given.items():
        default = parameters[name].default if name in parameters else None
        if not (value is default or (isinstance(value, str | int | float) and value == default)):
            found[name] = _describe(value, name)[:_MOST_LETTERS]
    return found


def describe_tables(tables: Sequence[Table]) -> dict[str, str]:
    found: dict[str, Any] = {}
    for at, table in enumerate(tables):
        derived = (part.source for part in table.filters)
        filters = [each.step.argument if isinstance(each, DerivedSource) else "a mask" for each in derived]
        facts = {
            "input": table.label,
            "filter": " and ".join(f"({each})" if filters[1:] else each for each in filters),
            "preparation": "; ".join(str(label_of(_describe_step(each))) for each in table.steps),
            "rows with gaps": "dropped" * table.drop,
        }
        found |= {
            f"{name} {at + 1}" if at else name: str(label_of(text)) for name, text in facts.items() if text
        }
    return found


def _describe_step(step: Step) -> str:
    if step.verb == "assign":
        return f"{step.name} = {step.argument}"
    details = [step.name] if step.verb == "map" else [step.argument, step.name]
    return f"{step.verb}({', '.join(str(each) for each in details if each not in (None, ''))})"


def _describe(value: Any, name: str) -> str:
    if isinstance(value, Table):
        return value.label
    if isinstance(value, Result):
        call = "; ".join(f"{key}: {each}" for key, each in value._call.items())
        return f"{type(value).__name__} ({call})" if call else type(value).__name__
    if isinstance(value, np.ndarray) and value.ndim == 1 and len(value) <= _MOST_ITEMS and name in _LISTS:
        value = value.tolist()
    if isinstance(value, FunctionType):
        return f"{value.__qualname__} in {value.__code__.co_filename}"
    if hasattr(type(value), "_describe_source"):
        kind, source = value._describe_source()
        return f"{kind} of {_describe(source, name)}"
    if isinstance(value, list | tuple | range) and (len(value) > _MOST_ITEMS or isinstance(value, range)):
        return f"{len(value):,} items"
    if getattr(type(value), "shape", None) is not None and getattr(value, "ndim", None) != 0:
        return type(value).__name__
    text, package = str(label_of(value, name)), type(value).__module__.partition(".")[0]
    return f"{package}.{text}" if text == type(value).__name__ and package != "builtins" else text
