"""One call of an operation: as it was given, as it is planned, and as it is stored."""

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from tallgrass.data.description import describe_table
from tallgrass.data.table import Table
from tallgrass.engine.jobs.dependencies import (
    jobs_around,
    members,
    open_unkept_field,
    referenced_jobs,
    replace_references,
)
from tallgrass.engine.jobs.description import describe_arguments, describe_tables
from tallgrass.engine.jobs.loading import stored_result
from tallgrass.engine.plan import Code, Plan
from tallgrass.engine.results.fields import Result
from tallgrass.engine.results.rows import RowField, row_fields
from tallgrass.errors import InputError, StoreError
from tallgrass.identity.accesses import fingerprint_named
from tallgrass.identity.digest import Findings
from tallgrass.identity.identify import DIGEST_VERSION, Identity, identify, survey
from tallgrass.identity.packages import core_versions, versions_of
from tallgrass.store.attempts import LIVE, Command
from tallgrass.store.job import open_folder
from tallgrass.store.listing import Listing
from tallgrass.store.manifest import Request, describe
from tallgrass.store.remote import relative_to
from tallgrass.store.status import read_status
from tallgrass.store.values import ValueCodec

T = TypeVar("T")
OPTION_DEFAULTS = {
    "out": None,
    "client": None,
    "progress": None,
    "keep": (),
    "overwrite": False,
    "version": None,
}


class _cached_property(cached_property[T]):
    """Python 3.11's has one lock for all instances, so that planning a job would hold up every other."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        super().__init__(function)
        self.lock = nullcontext()


class Parameters(NamedTuple):
    """Of an operation: those that grow, that take tall data, and that may name files.

    A stored job that lacks one of the `optional` ones had its default.
    """

    operation: str
    grows: tuple[str, ...]
    tables: list[str]
    paths: list[str]
    optional: dict[str, Any]


class StoredCall(NamedTuple):
    """What a manifest records of a call. `code_files` are those that the user's code names."""

    request: Request
    versions: dict[str, str]
    code_files: dict[str, str]


@dataclass
class Call:
    """`function` is the public operation. It can't be planned until the jobs that it needs have ended.

    `command` is what gave the call, if a command did. `opening` has, by parameter, what that does to a value.
    """

    function: Any
    arguments: dict[str, Any]
    after: Sequence[str] = ()
    priority: float = 0
    command: Command | None = None
    opening: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    directory: str = field(default_factory=lambda: str(Path.cwd()))

    def __post_init__(self) -> None:
        self.parameters: Parameters = self.function._operation.parameters
        self.name = self.parameters.operation

    @_cached_property
    def plan(self) -> Plan[Any]:
        tables = self.parameters.tables
        with relative_to(self.directory):
            arguments = {
                name: replace_references(value, lambda job, name=name: job._load(name in tables))  # type: ignore[misc]
                for name, value in self.arguments.items()
            }
            arguments |= {name: open_unkept_field(arguments[name]) for name in tables}
            arguments |= {name: open_it(arguments[name]) for name, open_it in self.opening.items()}
            plan: Plan[Any] = self.function._operation.plan(arguments)
        _choose_kept(self.name, plan, self.arguments | (plan.options or {}))
        # A column that is not numbers is refused here, before any text is parsed.
        _ = [table.dtype for table in plan.tables if not table.text]
        return plan

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of the job."""
        return {name: self.arguments[name] for name in OPTION_DEFAULTS} | dict(self.plan.options or {})

    @property
    def kind(self) -> type[Result]:
        assert self.plan.kind is not None
        return self.plan.kind

    @property
    def table(self) -> Table | None:
        return self.plan.tables[0] if self.plan.tables else None

    @property
    def listings(self) -> list[Listing]:
        return [listing for table in self.plan.tables for listing in table.listings]

    @property
    def kept(self) -> dict[str, RowField]:
        return _choose_kept(self.name, self.plan, self.options)

    def referenced_jobs(self) -> list[str]:
        """The folders of the jobs that it names."""
        return list(dict.fromkeys([*self.after, *referenced_jobs(self.arguments)]))

    @_cached_property
    def implied_jobs(self) -> list[str]:
        """The folders of the other jobs that its paths lie in."""
        own = self.arguments["out"] and open_folder(self.arguments["out"]).location
        with relative_to(self.directory):
            return [
                out
                for out in jobs_around(self.arguments[name] for name in self.parameters.paths)
                if out != own
            ]

    def live_implied_jobs(self) -> list[str]:
        return [out for out in self.implied_jobs if read_status(open_folder(out)).state in LIVE]

    def unfinished_jobs(self) -> list[str]:
        """The folders of all its inputs that are not done."""
        needed = dict.fromkeys([*self.referenced_jobs(), *self.implied_jobs])
        return [out for out in needed if read_status(open_folder(out)).state != "done"]

    @_cached_property
    def inherited_warnings(self) -> list[str]:
        """Of the results that it takes as input, and that did not converge."""
        results = {
            f"its {name}": each
            for name, value in self.arguments.items()
            for each in members(value)
            if isinstance(each, Result)
        }
        for out in [*referenced_jobs(self.arguments), *self.implied_jobs]:
            with suppress(StoreError):  # One without a result is refused where it is read.
                results[f"the job in {out}"] = stored_result(out)
        warnings = {source: result._full_warning() for source, result in results.items()}
        return [
            f"It rests on {source}, which did not converge. {each}"
            for source, each in warnings.items()
            if each
        ]

    @_cached_property
    def description(self) -> dict[str, str]:
        tables = describe_tables(self.plan.tables)
        shown = [*self.parameters.tables, *self.function._operation.reading_keywords] if tables else []
        given = {
            name: each for name, each in self.arguments.items() if name not in (*OPTION_DEFAULTS, *shown)
        }
        words = self.command and self.command.words
        return {"operation": self.name} | tables | describe_arguments(self.function, given, words)

    @_cached_property
    def has_code(self) -> bool:
        return bool(self.plan.code.objects or self._code_of_input)

    @_cached_property
    def values(self) -> ValueCodec:
        """Rebuilds the user's own values in the result."""
        return ValueCodec(survey(self.plan.code.objects).classes, loaded=True)

    @_cached_property
    def needed_by_workers(self) -> Identity:
        """What they would import from the user's modules, and what they must have in their environment."""
        findings = survey(
            (self.plan.code.objects, [each for table in self.plan.tables for each in table.functions])
        )
        for source in (source for table in self.plan.tables for source in table.sources):
            findings.names |= dict.fromkeys(source.origin.code_names)
        environment = findings.environment() if self.options["version"] is None else {}
        return Identity({}, environment, Findings(names=findings.names))

    @_cached_property
    def stored(self) -> StoredCall:
        version = self.options["version"]
        first, *others = [*map(describe_table, self.plan.tables)] or [None]
        request = Request(
            self.name, describe(self.plan.arguments), first, others, digest_version=DIGEST_VERSION
        )
        if version is not None:
            return StoredCall(replace(request, version=str(version)), core_versions(), {})
        if not self.has_code:
            return StoredCall(request, core_versions(), {})
        found = self.identity.findings
        # Code compiles differently from one Python to the next.
        versions = (
            {"Python": "{}.{}".format(*sys.version_info)} | versions_of(found.libraries) | core_versions()
        )
        with relative_to(self.directory):
            files = fingerprint_named(found.texts)
        return StoredCall(replace(request, code=self.identity.digests), versions, files)

    @_cached_property
    def identity(self) -> Identity:
        code = self.plan.code
        return identify({**(code.identify() if code.identify else code.objects), **self._code_of_input})

    def for_driver(self) -> Self:
        """Planned and identified here, and without what only that took, which need not pickle."""
        _ = (
            self.stored,
            self.values,
            self.has_code,
            self.needed_by_workers,
            self.inherited_warnings,
            self.description,
        )
        sent = copy.copy(self)
        sent.function, sent.opening = None, {}
        sent.arguments = self.options | {"out": open_folder(self.options["out"]).location, "client": None}
        sent.plan = replace(self.plan, code=Code(noun=self.plan.code.noun))
        if "identity" in vars(self):
            sent.identity = self.identity._replace(
                findings=Findings(libraries=self.identity.findings.libraries)
            )
        return sent

    @property
    def _code_of_input(self) -> dict[str, object]:
        """The lazy inputs, and the functions that prepare the tables."""
        tables = self.plan.tables
        lazy = [source for table in tables for source in table.sources if source.origin.lazy is not None]
        functions = [each for table in tables for each in table.functions]
        code = {
            f"{source.label} {at}" if at else source.label: source.origin.lazy
            for at, source in enumerate(lazy)
        }
        for at, function in enumerate(functions):
            code[f"the function of map {at + 1}" if at else "the function of map"] = function
        return code


def _choose_kept(operation: str, plan: Plan[Any], options: Mapping[str, Any]) -> dict[str, RowField]:
    assert plan.kind is not None
    keep, fields = options["keep"] or (), row_fields(plan.kind)
    names = {keep} if isinstance(keep, str) else set(keep)
    if unknown := names - fields.keys():
        choices = f"It has: {', '.join(fields)}." if fields else "It has none."
        raise InputError(f'{operation} has no per-row field "{min(unknown)}" to keep. {choices}')
    if names and options["out"] is None:
        raise InputError("keep stores fields in the job folder, so it needs out (--out).")
    return {name: each for name, each in fields.items() if name in names or each.always_kept}
