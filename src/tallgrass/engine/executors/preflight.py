"""What a job expects of each worker, checked there before the worker does any of it."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from tallgrass.data.files import glimpse
from tallgrass.data.table import Table
from tallgrass.engine.executors.shipping import digest_of_names
from tallgrass.engine.versions import versions
from tallgrass.errors import JobError, TallgrassError
from tallgrass.store.folder import Folder
from tallgrass.store.remote import AnyPath

T = TypeVar("T")

_SAMPLED = 3
OTHER_CODE = "lacks, or has another edit of, your module"
_met: set[str] = set()


@dataclass(frozen=True)
class Demands:
    """`files` has a glimpse of some input files, and `folder` is where the workers write.

    `remedy` is for a worker that does not see that folder. `code` has names in the user's modules, and
    their digest.
    """

    files: dict[AnyPath, str | None] = field(default_factory=dict)
    folder: Folder | None = None
    remedy: str = "Put `out` on a file system that all workers share, or on S3."
    versions: dict[str, str] = field(default_factory=versions)
    code: tuple[list[tuple[str, str]], str | None] | None = None
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def require(self, worker: str) -> None:
        """Runs on the worker. Only the first call there costs anything."""
        if self.token in _met:
            return
        try:
            fault = self._fault()
        except TallgrassError as error:
            fault = f"can't use the storage. {error}"
        if fault:
            raise JobError(f"The worker {worker} {fault}")
        _met.add(self.token)

    def _fault(self) -> str | None:
        for name, wanted in self.versions.items():
            if versions()[name] != wanted:
                return (
                    f"has {name} {versions()[name]}, but the job runs with {wanted}, and results would "
                    f"depend on which worker did what. Install {name} {wanted} there, and restart it."
                )
        for path, wanted_glimpse in self.files.items():
            if (found := glimpse(path)) != wanted_glimpse:
                seen = "can't read" if found is None else "sees another file at"
                return f"{seen} {path}. Put the input on a file system that all workers share, or on S3."
        if self.code is not None and digest_of_names(self.code[0]) != self.code[1]:
            modules = ", ".join(sorted({module for module, _ in self.code[0]}))
            return f"{OTHER_CODE} {modules}. Install the same there, and restart it."
        if self.folder is not None and not self.folder.names():
            return f"does not see the folder {self.folder.location}. {self.remedy}"
        return None


def glimpses(tables: Sequence[Table]) -> dict[AnyPath, str | None]:
    """Of a few files from all over each source. Every worker reading every file would swamp the storage."""
    files = []
    for source in (source for table in tables for source in table.sources if source.locations):
        for listing in _spread(source.listings):
            files += [
                listing.root / name for name in _spread(sorted(listing.states)) if not name.startswith("_")
            ]
    return {path: glimpse(path) for path in files}


def _spread(things: Sequence[T]) -> list[T]:
    places = {(len(things) - 1) * at // (_SAMPLED - 1) for at in range(_SAMPLED) if things}
    return [things[at] for at in sorted(places)]
