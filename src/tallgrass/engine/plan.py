"""A call of a public function, checked and ready to run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypedDict, TypeVar

from tallgrass.data.table import Table
from tallgrass.engine.executors.executor import ClientLike
from tallgrass.engine.run import Run
from tallgrass.store.job import Location
from tallgrass.store.results import Result

T = TypeVar("T")


class JobOptions(TypedDict, total=False):
    """The keywords of every operation.

    Args:
        out: The job folder, a path or an S3 URL. The same call on it resumes, or returns the result.
        client: A distributed.Client, an address, a scheduler file or a set-up. None: the current one, if any.
        progress: Whether to show a bar. None shows one on a terminal or in a notebook.
        keep: Per-row fields to store in the job folder.
        overwrite: Replace the job in the job folder.
    """

    out: Location | None
    client: ClientLike
    progress: bool | None
    keep: Sequence[str]
    overwrite: bool


@dataclass(frozen=True)
class Plan(Generic[T]):
    """Runs as `algorithm(run, table, **arguments)`, or without the table where there is none.

    The algorithm's name is the operation's in the job folder, and `arguments` identify the job there.
    It returns a `kind`, and T is what that delivers. `recheck` is given a finished job's result before
    it is returned again, and raises `StoreError` if the arguments no longer account for it.
    """

    algorithm: Callable[..., Result]
    kind: type[Result]
    table: Table | None
    arguments: Mapping[str, Any]
    job: JobOptions = field(default_factory=JobOptions)
    recheck: Callable[[Any], None] | None = None

    @property
    def operation(self) -> str:
        return self.algorithm.__name__

    def call(self, run: Run, table: Table | None) -> Result:
        return self.algorithm(run, *([] if table is None else [table]), **self.arguments)
