"""What an operation makes of its arguments, once they have passed its checks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, NamedTuple, TypedDict, TypeVar

from tallgrass.data.read import Condition, Missing
from tallgrass.data.table import Table
from tallgrass.engine.executors.executor import ClientLike, MemoryRequired
from tallgrass.engine.results.fields import Result
from tallgrass.identity.identify import digest_of_data, keys_of_items
from tallgrass.store.job import Location

__all__ = [
    "Code",
    "Cost",
    "IngestOptions",
    "JobOptions",
    "MemoryRequired",
    "Plan",
    "TallOptions",
    "TallOptionsBesideMissing",
    "VariableOptions",
    "digest_of_data",
    "keys_of_items",
]

T = TypeVar("T")


class JobOptionsBesideOut(TypedDict, total=False):
    client: ClientLike
    progress: bool | None
    keep: Sequence[str]
    overwrite: bool
    version: str | None


class JobOptions(JobOptionsBesideOut, total=False):
    """The keywords of every operation.

    Args:
        out: The job folder, a path or an S3 URL. The same call on it resumes, or returns the result.
        client: A distributed.Client, an address, a scheduler file or a set-up. None: the current one, if any.
        progress: Whether to show a bar. None shows one on a terminal or in a notebook.
        keep: Per-row fields to store in the job folder.
        overwrite: Replace the job in the job folder, once the new one has finished.
        version: Stands for your functions and lazy inputs: while it is the same, they count as unchanged.
    """

    out: Location | None


class VariableOptions(JobOptions, total=False):
    variable: str | None


class TallOptionsBesideMissing(VariableOptions, total=False):
    where: Condition


class IngestOptions(JobOptionsBesideOut, total=False):
    where: Condition
    variable: str | None


class TallOptions(TallOptionsBesideMissing, total=False):
    """For type checkers: the keywords of an operation on tall data."""

    missing: Missing


class Cost(NamedTuple):
    """The fewest and the most `passes`. The rest are bytes: what a task holds beside its reading, the
    result's small fields or draws, and each per-row field's share of a row. Workers must meet the `needs`.

    `held` is what the job's own process holds, and `libraries` what a worker has to load beyond the usual.
    `files` are those beside the result's fields.
    """

    passes: tuple[int, int] = (1, 1)
    memory: int = 0
    stored: int = 0
    row: int = 8
    blocks: int | None = None
    needs: tuple[MemoryRequired, ...] = ()
    held: int = 0
    libraries: int = 0
    files: int = 0

    def more(self, fewest: int, most: int) -> "Cost":
        return self._replace(passes=(self.passes[0] + fewest, self.passes[1] + most))


class Code(NamedTuple):
    """The user's functions and what they are given, by their names. A message calls them by the `noun`.

    `identify` gives what the job is known by, where that is not these themselves.
    """

    objects: Mapping[str, object] = {}
    noun: str = "code"
    identify: Callable[[], Mapping[str, object]] | None = None


@dataclass(frozen=True)
class Plan(Generic[T]):
    """The method that was chosen, for the run and the dry run alike. T is what the caller gets.

    Attributes:
        work: Takes a `Run` and the tables, with any text parsed, and gives the result.
        tables: The input.
        cost: Takes the first table's outline, if there is one.
        arguments: What identifies the job, where that is not an argument as it was given.
        open_arguments: Those in which a stored job may differ, and is carried on all the same.
        code: The user's.
        is_complete: Whether a finished result leaves a call nothing to add.
        kind: The class of the result, where that is not T.
        options: Keywords in place of the caller's, for work that writes a file of its own.
    """

    work: Callable[..., Result]
    tables: Sequence[Table] = ()
    _: KW_ONLY
    cost: Callable[..., Cost] = lambda *tables: Cost()
    arguments: Mapping[str, Any] = field(default_factory=dict)
    open_arguments: Sequence[str] = ()
    code: Code = field(default_factory=Code)
    is_complete: Callable[[Any], bool] = lambda result: True
    kind: type[Result] | None = None
    options: JobOptions | None = None
