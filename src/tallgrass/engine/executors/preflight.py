"""What a job expects of each worker, checked there before the worker does any of it."""

import uuid
from dataclasses import dataclass, field

from tallgrass.data.files import file_states, glimpse
from tallgrass.data.table import Table
from tallgrass.engine.versions import versions
from tallgrass.errors import JobError, TallgrassError
from tallgrass.store.folder import Folder
from tallgrass.store.remote import AnyPath, as_path

_SAMPLED = 3

_met: set[str] = set()


@dataclass(frozen=True)
class Expectation:
    """`files` has a glimpse of some input files, and `folder` is where the workers write.

    `remedy` is for a worker that does not see that folder.
    """

    files: dict[AnyPath, str | None] = field(default_factory=dict)
    folder: Folder | None = None
    remedy: str = "Put `out` on a file system that all workers share, or on S3."
    versions: dict[str, str] = field(default_factory=versions)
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
        if self.folder is not None and not self.folder.names():
            return f"does not see the folder {self.folder.location}. {self.remedy}"
        return None


def glimpses(table: Table | None) -> dict[AnyPath, str | None]:
    """Of a few files from all over each source. Every worker reading every file would swamp the storage."""
    files = []
    for source in table.sources if table else ():
        for root in map(as_path, _spread(source.locations)):
            files += [root / name for name in _spread(sorted(file_states(root))) if not name.startswith("_")]
    return {path: glimpse(path) for path in files}


def _spread(names: list[str]) -> list[str]:
    return list(
        dict.fromkeys(names[(len(names) - 1) * at // (_SAMPLED - 1)] for at in range(_SAMPLED) if names)
    )
