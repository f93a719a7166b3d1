"""Command-line options from a function: its signature gives names and defaults, its docstring the help."""

import argparse
import collections.abc
import csv
import inspect
import json
import types
import typing
from collections.abc import Callable, Collection
from typing import Annotated, Any

import docstring_parser

# An option that is given once for each value.
Repeated = Annotated[list[str], "repeated"]


def describe(function: Callable[..., Any]) -> str:
    text = docstring_parser.parse(function.__doc__ or "", docstring_parser.DocstringStyle.GOOGLE)
    return f"{text.short_description} {text.long_description or ''}"


def add_options(parser: Any, function: Callable[..., Any], skip: Collection[str] = ()) -> list[str]:
    """Add the function's parameters, and return their names. Only those given reach the namespace."""
    text = docstring_parser.parse(function.__doc__ or "", docstring_parser.DocstringStyle.GOOGLE)
    helps = {entry.arg_name: entry.description or "" for entry in text.params}
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in skip]
    for place, parameter in enumerate(parameters):
        name, required = parameter.name, parameter.default is parameter.empty
        settings = _settings(parameter.annotation)
        default = (
            "" if required or parameter.default in (None, False, ()) else f" Default: {parameter.default}."
        )
        settings["help"] = (helps.get(name, "") + default).replace("%", "%%")
        # Counts and the folder that a job writes are flags. A folder that a tool opens is the first word.
        is_flag = name == "out" or parameter.annotation is int
        if required and parameter.kind is not parameter.KEYWORD_ONLY and (place == 0 or not is_flag):
            if parameter.annotation is Any:
                settings |= {"type": str, "metavar": name} | (
                    {"nargs": "+"} if place == 0 or name in ("source", "datasets") else {}
                )
            parser.add_argument(name, **settings)
        elif name == "folder" and parameter.kind is not parameter.KEYWORD_ONLY:
            parser.add_argument(name, nargs="?", default=parameter.default, **settings)
        else:
            flags = [f"-{name}"] * (len(name) == 1) + [f"--{name.replace('_', '-')}"]
            parser.add_argument(*flags, default=argparse.SUPPRESS, required=required, **settings)
    return [parameter.name for parameter in parameters]


def _settings(annotation: Any) -> dict[str, Any]:
    union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    kinds = set(typing.get_args(annotation) if union else [annotation]) - {type(None)}
    origins = {typing.get_origin(kind): typing.get_args(kind) for kind in kinds}
    if "repeated" in origins.get(typing.Annotated, ()):
        return {"action": "append"}
    if kinds == {bool}:
        return {"action": argparse.BooleanOptionalAction}
    if typing.Literal in origins:
        return {"choices": origins[typing.Literal], "type": str.lower}
    if kinds in ({int}, {float}):
        return {"type": kinds.pop()}
    if kinds == {int, float}:
        return {"type": number}
    if origins.get(collections.abc.Sequence) == (str,):
        return {"action": _Names, "nargs": "+", "metavar": "NAME"}
    if origins.get(collections.abc.Sequence) == (float,):
        return {"nargs": "+"} | (
            {"type": number, "action": _CountOrList} if int in kinds else {"type": float}
        )
    if (Any in kinds and str not in kinds) or collections.abc.Mapping in origins:
        return {"type": json_value, "metavar": "JSON"}
    return {}


def number(text: str) -> float:
    return int(text) if text.isdecimal() else float(text)


def json_value(text: str) -> Any:
    return json.loads(text)


class _CountOrList(argparse.Action):
    """One whole number is a count, as in Python."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, values[0] if list(map(type, values)) == [int] else values)


class _Names(argparse.Action):
    """Names, apart by spaces or commas. One with a comma in it goes in double quotes."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        names = [name for row in csv.reader(values, skipinitialspace=True) for name in row if name]
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest, None) or ()), *names])
