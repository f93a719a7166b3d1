"""A call as it was given. It can't be planned until the jobs that it needs have ended."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from tallgrass.engine.jobs.call import Call
from tallgrass.engine.jobs.following import wait_for
from tallgrass.engine.jobs.loading import stored_result
from tallgrass.engine.plan import JobOptions
from tallgrass.engine.rows import origin_of, row_fields
from tallgrass.errors import InputError
from tallgrass.store.claims import LIVE, Command
from tallgrass.store.finding import job_around
from tallgrass.store.job import open_folder, require_manifest
from tallgrass.store.manifest import manifest_or_spare
from tallgrass.store.remote import as_path, relative_to
from tallgrass.store.status import read_status
from tallgrass.store.values import Values


class Awaited:
    """As an argument: the result of the job in a folder or, with a name, one of its fields."""

    def __init__(self, out: str, name: str | None = None) -> None:
        self._out, self._name = out, name

    def __repr__(self) -> str:
        return f"Job({self._out!r})" + (f"[{self._name!r}]" if self._name is not None else "")

    def _value(self, as_table: bool) -> Any:
        result = stored_result(self._out, Values(loaded=True))
        if as_table and self._name in origin_of(result).kept:
            return f"{self._out}/{self._name}"  # By its path it is read directly, as a command would.
        value = result._delivered()
        if self._name is None:
            return value
        with suppress(LookupError, TypeError):
            return value[self._name]
        if hasattr(value, self._name):
            return getattr(value, self._name)
        names = (
            [*value]
            if isinstance(value, Mapping)
            else [*vars(value), *row_fields(type(result))]
            if hasattr(value, "__dict__")
            else []
        )
        known = ", ".join(str(each) for each in names if not str(each).startswith("_")) or "none"
        raise InputError(f'The result in {self._out} has no field "{self._name}". It has: {known}.')


class Planner(Protocol):
    """An operation. `tables` are its parameters that take tall data, and `paths` all that may name files."""

    name: str
    tables: list[str]
    paths: list[str]

    def plan(self, given: dict[str, Any]) -> Call: ...


@dataclass(frozen=True)
class Order:
    """`function` is the public operation. `opening` has, by parameter, what a command does to its value."""

    function: Any
    arguments: dict[str, Any]
    after: Sequence[str] = ()
    priority: int = 0
    command: Command | None = None
    opening: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    directory: str = field(default_factory=lambda: str(Path.cwd()))

    @property
    def operation(self) -> Planner:
        planner: Planner = self.function._operation
        return planner

    def needs(self) -> list[str]:
        """The folders of the jobs that it names."""
        return list(dict.fromkeys([*self.after, *awaited_in(self.arguments)]))

    def implied(self) -> list[str]:
        """The folders of the jobs that its paths lie in."""
        paths = (
            each for name in self.operation.paths for each in _items(self.arguments[name]) if _is_path(each)
        )
        own = self.arguments["out"] and open_folder(self.arguments["out"]).location
        around = (job_around(as_path(path)) for path in dict.fromkeys(paths))
        return list(dict.fromkeys(found[0] for found in around if found and found[0] != own))

    def shown(self) -> dict[str, Any]:
        """Its own arguments, with jobs by their folders."""
        return {
            name: repr(value) if awaited_in({name: value}) else value
            for name, value in self.arguments.items()
            if name not in JobOptions.__annotations__
        }

    def wait(self) -> None:
        """In the foreground. A path into a job that nobody is working on is read as it is, or refused."""
        live = [out for out in self.implied() if read_status(open_folder(out)).state in LIVE]
        for out in dict.fromkeys([*self.needs(), *live]):
            wait_for(open_folder(out), progress=self.arguments["progress"])

    def call(self) -> Call:
        with relative_to(self.directory):
            arguments = resolved(self.arguments, self.operation.tables)
            for name in self.operation.tables:
                arguments[name] = _or_computed_field(arguments[name])
            arguments |= {name: open_it(arguments[name]) for name, open_it in self.opening.items()}
            return replace(self.operation.plan(arguments), priority=self.priority, command=self.command)


def awaited_in(arguments: Mapping[str, Any]) -> list[str]:
    return [each._out for value in arguments.values() for each in _items(value) if isinstance(each, Awaited)]


def resolved(arguments: Mapping[str, Any], tables: Sequence[str]) -> dict[str, Any]:
    """With the values of jobs that have ended. They may stand in a list, a tuple or a dict."""

    def resolve(value: Any, as_table: bool) -> Any:
        if not any(isinstance(each, Awaited) for each in _items(value)):
            return value
        if isinstance(value, Awaited):
            return value._value(as_table)
        if isinstance(value, dict):
            return {key: resolve(each, False) for key, each in value.items()}
        return type(value)(resolve(each, as_table) for each in value)

    return {name: resolve(value, name in tables) for name, value in arguments.items()}


def folders_of(after: Any) -> list[str]:
    """Of one or several jobs, each a `Job` or its folder."""
    jobs = [after] if isinstance(after, Awaited) or _is_path(after) else after or ()
    if not hasattr(jobs, "__iter__"):
        raise InputError(f"after takes jobs or their folders, not {after!r:.60}.")
    folders = [open_folder(each._out if isinstance(each, Awaited) else each) for each in jobs]
    for folder in folders:
        require_manifest(folder, manifest_or_spare)
    return [folder.location for folder in folders]


def _or_computed_field(data: Any) -> Any:
    """A path such as runs/pca/scores names a field, also where that was not kept."""
    if _is_path(data) and (found := job_around(as_path(data))):
        out, manifest, name = found
        if name.isidentifier() and name not in manifest.arrays and not as_path(data).exists():
            return Awaited(out, name)._value(True)
    return data


def _items(value: Any) -> Iterator[Any]:
    return iter(value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value])


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and bool(os.fspath(value))
