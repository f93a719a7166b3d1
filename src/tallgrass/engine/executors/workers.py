"""A cluster's workers: what a job requires of each, sending them the user's code, and why they stop."""

import io
import marshal
import math
import os
import sys
import threading
import time
import types
import uuid
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from importlib import import_module
from typing import Any, ClassVar

import cloudpickle
from dask.utils import format_bytes

from tallgrass.cluster.memory import as_option, limit_for
from tallgrass.data.files import glimpse
from tallgrass.data.table import Table
from tallgrass.errors import JobError, TallgrassError
from tallgrass.identity.digest import digest_of_variable
from tallgrass.identity.identify import digest_of_code
from tallgrass.identity.packages import core_versions
from tallgrass.store.folder import Folder
from tallgrass.store.listing import spread_over
from tallgrass.store.remote import AnyPath

RESUME = "With `out`, finished work is kept, and the same command resumes."
OTHER_CODE = "lacks, or has another edit of, your module"
# Under one task, or under a driver that gets no further.
MOST_DEATHS = 30
# The topic under which a nanny tells of a worker that it is about to kill.
MEMORY_KILLS = "worker-restart-memory"
_SAMPLED_FILES = 3
# A worker that has paused and runs nothing has had this long to spill and to collect its garbage.
_STALLED_SECONDS = 5.0
# If beside such a worker all the others stay idle for this long, the job's tasks can't get past it.
_BLOCKED_SECONDS = 30.0
_BUSY_PERCENT = 50

_met: set[str] = set()
# cloudpickle's register is the whole process's.
_pickling = threading.Lock()


@dataclass(frozen=True)
class Requirements:
    """What each worker is checked for, before it does any of a job.

    `files` has a glimpse of some input files. `folder` is where the workers write, and `remedy` is for one
    that does not see it. `code` has names in the user's modules, and their digest.
    """

    files: dict[AnyPath, str | None] = field(default_factory=dict)
    folder: Folder | None = None
    remedy: str = "Put `out` on a file system that all workers share, or on S3."
    versions: dict[str, str] = field(default_factory=core_versions)
    code: tuple[list[tuple[str, str]], str | None] | None = None
    environment: dict[str, str] = field(default_factory=dict)
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def check(self, worker: str) -> None:
        """Runs on the worker. Only the first call there costs anything."""
        if self.token in _met:
            return
        try:
            fault = self._find_fault()
        except TallgrassError as error:
            fault = f"can't use the storage. {error}"
        if fault:
            raise JobError(f"The worker {worker} {fault}")
        _met.add(self.token)

    def _find_fault(self) -> str | None:
        for name, wanted in self.versions.items():
            if (version := core_versions()[name]) != wanted:
                return (
                    f"has {name} {version}, but the job runs with {wanted}, and results would "
                    f"depend on which worker did what. Install {name} {wanted} there, and restart it."
                )
        for path, wanted_glimpse in self.files.items():
            if (found := glimpse(path)) != wanted_glimpse:
                seen = "can't read" if found is None else "sees another file at"
                return f"{seen} {path}. Put the input on a file system that all workers share, or on S3."
        if self.code is not None and digest_of_names(self.code[0]) != self.code[1]:
            modules = ", ".join(sorted({module for module, _ in self.code[0]}))
            return f"{OTHER_CODE} {modules}. Install the same there, and restart it."
        for name, digest in self.environment.items():
            if digest_of_variable(name) != digest:
                return (
                    f"has {'another' if name in os.environ else 'no'} value of {name} in its environment, "
                    "which your code reads. Read it before the call, or restart the cluster with it."
                )
        if self.folder is not None and not self.folder.names():
            return f"does not see the folder {self.folder.location}. {self.remedy}"
        return None


def glimpse_files(tables: Sequence[Table]) -> dict[AnyPath, str | None]:
    """A few from all over each source. Every worker reading every file would swamp the storage."""
    paths = []
    for source in (source for table in tables for source in table.sources if source.origin.locations):
        for listing in spread_over(source.origin.listings, _SAMPLED_FILES):
            names = spread_over(sorted(listing.states), _SAMPLED_FILES)
            paths += [listing.root / name for name in names if not name.startswith("_")]
    return {path: glimpse(path) for path in paths}


def digest_of_names(names: Sequence[tuple[str, str]]) -> str | None:
    """Of what this process imports under each (module, name). None if it lacks one."""
    try:
        found = [reduce(getattr, name.split("."), import_module(module)) for module, name in names]
    except (ImportError, AttributeError):
        return None
    return digest_of_code(tuple(found))


def pickle_by_value(value: object, modules: Collection[str], most: float = math.inf) -> bytes:
    """With the code of these modules in it, and not only their names.

    Raises `OverflowError` as soon as that takes more than `most` bytes.
    """
    with _pickling, _LimitedBuffer(most) as file:
        added = [sys.modules[name] for name in set(modules) - cloudpickle.list_registry_pickle_by_value()]
        for module in added:
            cloudpickle.register_pickle_by_value(module)
        try:
            _Pickler(file).dump(value)
            return file.getvalue()
        finally:
            for module in added:
                cloudpickle.unregister_pickle_by_value(module)


class _LimitedBuffer(io.BytesIO):
    def __init__(self, most: float) -> None:
        self._most = most

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._most:
            raise OverflowError
        return super().write(data)


def _reduce_code(code: types.CodeType) -> tuple[Any, ...]:
    """As it is, cloudpickle drops a function's file name, which the user's traceback needs."""
    return marshal.loads, (marshal.dumps(code),)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    dispatch_table: ClassVar[Any] = ChainMap(
        {types.CodeType: _reduce_code}, cloudpickle.Pickler.dispatch_table
    )


def keep_file_names() -> None:
    """In all that this process pickles."""
    cloudpickle.Pickler.dispatch_table[types.CodeType] = _reduce_code


class StallCheck:
    """Finds the workers that have paused for lack of memory and stay so, which Dask would wait for."""

    def __init__(self) -> None:
        self._paused_since: dict[str, float] = {}
        self._blocked_since = math.inf

    def note_progress(self) -> None:
        self._blocked_since = math.inf

    def find_stalled(self, workers: Mapping[str, Any]) -> list[str]:
        """Of the workers in `scheduler_info`. Raises `JobError` if they all are, or if none else works."""
        now = time.monotonic()
        paused = [name for name, each in workers.items() if each["status"] == "paused" and _is_idle(each)]
        self._paused_since = {name: self._paused_since.get(name, now) for name in paused}
        stalled = [name for name in paused if now >= self._paused_since[name] + _STALLED_SECONDS]
        is_blocked = stalled and all(map(_is_idle, workers.values()))
        self._blocked_since = min(self._blocked_since, now) if is_blocked else math.inf
        if stalled and (len(stalled) == len(workers) or now >= self._blocked_since + _BLOCKED_SECONDS):
            fullest = max(workers.values(), key=lambda each: each["metrics"]["memory"])
            fault = "have all paused" if len(stalled) == len(workers) else "wait for one that has paused"
            raise _out_of_memory(fault, fullest["metrics"]["memory"], fullest["memory_limit"])
        return stalled


def count_deaths(earlier: int, error: Any, memory_kills: Sequence[Any]) -> int:
    """Under a task, now that Dask has given it up with this `KilledWorker`. Raises if it is hopeless."""
    worker = error.last_worker
    for _, kill in memory_kills:
        if kill["worker"] == worker.address:
            raise _out_of_memory("keep being restarted", kill["rss"], worker.memory_limit)
    if (deaths := earlier + error.allowed_failures + 1) >= MOST_DEATHS:
        raise JobError(f"Workers kept dying, most often of a crash or for lack of memory. {RESUME}")
    return int(deaths)


def _is_idle(worker: Mapping[str, Any]) -> bool:
    """A driver that computes is no task at work, but it may free its memory when it has done."""
    metrics = worker["metrics"]
    return not metrics["task_counts"].get("executing") and metrics["cpu"] < _BUSY_PERCENT


def _out_of_memory(fault: str, used: int, limit: int) -> JobError:
    # A job is seldom stopped at its peak, and a size that is only a little larger fails again later.
    return JobError(
        f"The workers {fault} for lack of memory: one held {format_bytes(used)} with a limit of "
        f"{format_bytes(limit)}. Give each at least {as_option(limit_for(2 * used))} (--memory), and more "
        f"if the job had far to go. {RESUME}"
    )
