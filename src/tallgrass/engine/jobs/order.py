"""A call as it was given. It can't be planned until the jobs that it needs have ended."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Protocol

from tallgrass.data.formats import by_suffix
from tallgrass.data.table import Table
from tallgrass.engine.jobs.call import Call
from tallgrass.engine.jobs.following import wait_for
from tallgrass.engine.jobs.loading import stored_result
from tallgrass.engine.plan import JobOptions
from tallgrass.engine.rows import origin_of, row_fields
from tallgrass.errors import InputError
from tallgrass.store.claims import LIVE, Command
from tallgrass.store.finding import job_around
from tallgrass.store.job import open_folder, require_manifest
from tallgrass.store.manifest import Manifest, manifest_or_spare
from tallgrass.store.remote import as_path, relative_to
from tallgrass.store.status import read_status


class Promise:
    """As an argument: the result of the job in a folder or, with a name, one of its fields."""

    def __init__(self, out: str, name: Any = None) -> None:
        self._out, self._name = out, name

    def __repr__(self) -> str:
        return f"Job({self._out!r})" + (f"[{self._name!r}]" if self._name is not None else "")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "it stands for a result to come. Pass it to an operation as it is, or wait with result()."
        )

    def _value(self, as_table: bool) -> Any:
        result = stored_result(self._out)
        if as_table and str(self._name) in origin_of(result).kept:
            return f"{self._out}/{self._name}"  # By its path it is read directly, as a command would.
        value = result._delivered()
        if self._name is None:
            return value
        with suppress(LookupError, TypeError):
            return value[self._name]
        if hasattr(value, str(self._name)):
            return getattr(value, self._name)
        names = [
            *(value if isinstance(value, Mapping) else getattr(value, "__dict__", ())),
            *row_fields(type(result)),
        ]
        known = ", ".join(str(each) for each in names if not str(each).startswith("_")) or "none"
        raise InputError(f'The result in {self._out} has no field "{self._name}". It has: {known}.')


class Planner(Protocol):
    """An operation. `tables` are its parameters that take tall data, and `paths` all that may name files."""

    name: str
    grows: tuple[str, ...]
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
        return list(dict.fromkeys([*self.after, *promised_in(self.arguments)]))

    def implied(self) -> list[str]:
        """The folders of the jobs that its paths lie in."""
        given = [each for name in self.operation.paths for each in _items(self.arguments[name])]
        paths = [
            *filter(_is_path, given),
            *(path for each in given if isinstance(each, Table) for path in each.locations),
        ]
        own = self.arguments["out"] and open_folder(self.arguments["out"]).location
        around = map(_job_of, dict.fromkeys(paths))
        return list(dict.fromkeys(found[0] for found in around if found and found[0] != own))

    def implied_live(self) -> list[str]:
        return [out for out in self.implied() if read_status(open_folder(out)).state in LIVE]

    def outstanding(self) -> list[str]:
        """The folders of all its inputs that are not done."""
        needed = dict.fromkeys([*self.needs(), *self.implied()])
        return [out for out in needed if read_status(open_folder(out)).state != "done"]

    def shown(self) -> dict[str, Any]:
        """Its own arguments, with jobs by their folders."""
        own = {name: each for name, each in self.arguments.items() if name not in JobOptions.__annotations__}
        return {name: _replaced(value, repr) for name, value in own.items()}

    def wait(self) -> None:
        """In the foreground. A path into a job that nobody is working on is read as it is, or refused."""
        for out in dict.fromkeys([*self.needs(), *self.implied_live()]):
            wait_for(open_folder(out), progress=self.arguments["progress"])

    def call(self) -> Call:
        with relative_to(self.directory):
            arguments = resolved(self.arguments, self.operation.tables)
            for name in self.operation.tables:
                arguments[name] = _or_computed_field(arguments[name])
            arguments |= {name: open_it(arguments[name]) for name, open_it in self.opening.items()}
            return replace(self.operation.plan(arguments), priority=self.priority, command=self.command)


def promised_in(arguments: Mapping[str, Any]) -> list[str]:
    return [each._out for value in arguments.values() for each in _items(value) if isinstance(each, Promise)]


def resolved(arguments: Mapping[str, Any], tables: Sequence[str]) -> dict[str, Any]:
    """With the values of jobs that have ended. They may stand in a list, a tuple or a dict."""
    return {
        name: _replaced(value, partial(Promise._value, as_table=name in tables))
        for name, value in arguments.items()
    }


def _replaced(value: Any, function: Callable[[Promise], Any]) -> Any:
    if not any(isinstance(each, Promise) for each in _items(value)):
        return value
    if isinstance(value, Promise):
        return function(value)
    if isinstance(value, dict):
        return {key: _replaced(each, function) for key, each in value.items()}
    return type(value)(_replaced(each, function) for each in value)


def folders_of(after: Any) -> list[str]:
    """Of one or several jobs, each a `Job` or its folder."""
    jobs = [after] if isinstance(after, Promise) or _is_path(after) else after or ()
    if not hasattr(jobs, "__iter__"):
        raise InputError(f"after takes jobs or their folders, not {after!r:.60}.")
    folders = [open_folder(each._out if isinstance(each, Promise) else each) for each in jobs]
    for folder in folders:
        require_manifest(folder, manifest_or_spare)
    return [folder.location for folder in folders]


def _or_computed_field(data: Any) -> Any:
    """A path such as runs/pca/scores names a field, also where that was not kept."""
    if _is_path(data) and Path(data).name.isidentifier() and (found := _job_of(data)):
        out, manifest, name = found
        if name.isidentifier() and name not in manifest.arrays and not as_path(data).exists():
            return Promise(out, name)._value(True)
    return data


def _job_of(location: Any) -> tuple[str, Manifest, str] | None:
    """A data file is in no job, and asking of each would cost requests."""
    with suppress(RuntimeError):  # A formula that begins with ~ is no home directory.
        if by_suffix(path := as_path(location)) in (None, "Zarr"):
            return job_around(path)
    return None


def _items(value: Any) -> Iterator[Any]:
    return iter(value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value])


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and bool(os.fspath(value))
