"""One call of an operation: its plan, and all that identifies it."""

import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from tallgrass.data.description import describe_table
from tallgrass.data.table import Table
from tallgrass.engine.plan import JobOptions, Plan
from tallgrass.engine.rows import RowField, row_fields
from tallgrass.engine.streams import stream
from tallgrass.engine.versions import versions
from tallgrass.errors import InputError
from tallgrass.identity.identify import DIGEST_VERSION, identify, survey
from tallgrass.store.arrays import FORMAT_VERSION
from tallgrass.store.claims import Command
from tallgrass.store.hashes import hash_array
from tallgrass.store.listing import Listing
from tallgrass.store.records import Json
from tallgrass.store.request import Request, describe
from tallgrass.store.results import Result


@dataclass(frozen=True)
class Call:
    """A larger value of an argument in `grows` carries the job further. The `optional` are off by default.

    `command` is what gave the call, if a command did.
    """

    operation: str
    kind: type[Result]
    grows: tuple[str, ...]
    plan: Plan[Any]
    arguments: dict[str, Any]
    job: JobOptions
    optional: dict[str, bool | None]
    priority: int = 0
    command: Command | None = None

    def __post_init__(self) -> None:
        _ = self.kept
        # A column that is not numbers is refused here, before any text is parsed.
        _ = [table.dtype for table in self.plan.tables if not table.text]

    @property
    def table(self) -> Table | None:
        return self.plan.tables[0] if self.plan.tables else None

    @property
    def listings(self) -> list[Listing]:
        return [listing for table in self.plan.tables for listing in table.listings]

    @property
    def kept(self) -> dict[str, RowField]:
        keep = self.job.get("keep") or ()
        names = {keep} if isinstance(keep, str) else set(keep)
        fields = row_fields(self.kind)
        if unknown := names - fields.keys():
            choices = f"It has: {', '.join(fields)}." if fields else "It has none."
            raise InputError(f'{self.operation} has no per-row field "{min(unknown)}" to keep. {choices}')
        if names and self.job.get("out") is None:
            raise InputError("keep stores fields in the job folder, so it needs out (--out).")
        return {name: field for name, field in fields.items() if name in names or field.always_kept}

    @property
    def parses_within_pass(self) -> bool:
        """Whether it has text to parse, and most likely reads that once."""
        table = self.table
        if (
            table is None
            or not table.pending
            or self.plan.job
            or (self.kept and self.job.get("out") is not None)
        ):
            return False
        if table.filters or any(step.verb == "assign" for step in table.steps):
            return False  # An expression reads its columns by itself.
        with suppress(InputError):  # The outline's rows are a guess.
            return self.plan.cost(table.outline()).passes[0] == 1
        return False

    @property
    def request(self) -> Request:
        return self._identity[0]

    @property
    def versions(self) -> dict[str, str]:
        return self._identity[1]

    @property
    def meaning(self) -> Json:
        """What has to be the same for stored work to mean the same. NumPy may change its random numbers."""
        return {
            "format": FORMAT_VERSION,
            "revision": self.plan.revision,
            "random": hash_array(stream(0).standard_normal(4))[:8],
        }

    @cached_property
    def imported(self) -> list[tuple[str, str]]:
        """What a worker would import from the user's modules, as (module, name)."""
        graphs = [vars(source).get("foreign") for table in self.plan.tables for source in table.sources]
        found = [
            *survey((self.plan.code, self._functions)).names,
            *(name for each in graphs if each for name in each.names),
        ]
        return list(dict.fromkeys(found))

    def with_job(self, job: JobOptions) -> Self:
        """With other keywords, and known by what it is known by here."""
        other = replace(self, job=job)
        vars(other).update(
            {name: each for name, each in vars(self).items() if name in ("_identity", "imported")}
        )
        return other

    @property
    def _functions(self) -> dict[str, object]:
        """Those that prepare the input."""
        functions = [each for table in self.plan.tables for each in table.functions]
        return {f"the function of map{f' {at + 1}' * bool(at)}": each for at, each in enumerate(functions)}

    @cached_property
    def _identity(self) -> tuple[Request, dict[str, str]]:
        plan, version = self.plan, self.job.get("version")
        code = {}
        if version is None:
            lazy = [source for table in plan.tables for source in table.sources if source.lazy is not None]
            code = dict(plan.identified() if plan.identified else plan.code)
            code |= {f"{source.label}{f' {at}' * bool(at)}": source.lazy for at, source in enumerate(lazy)}
            code |= self._functions
        identity = identify(code)
        first, *others = [*map(describe_table, plan.tables)] or [None]
        request = Request(
            self.operation,
            describe(self.arguments),
            first,
            others,
            identity.variables,
            None if version is None else str(version),
            DIGEST_VERSION,
        )
        # Code compiles differently from one Python to the next.
        python = {"Python": "{}.{}".format(*sys.version_info)} if code else {}
        return request, python | identity.versions() | versions()
