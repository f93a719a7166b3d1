"""The files that a user's code depends on: those that it names, and those that it is seen to open.

An audit hook sees what Python opens or lists. A file that the job only writes, or makes, is its output and
never counts. One that was there before, and that the job both reads and writes, counts as the job left it.
"""

import dataclasses
import fnmatch
import glob
import os
import re
import stat
import sys
import threading
import time
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from tallgrass.errors import TallgrassError
from tallgrass.hashes import hash_json
from tallgrass.identity.contents import names_data
from tallgrass.identity.packages import is_users_file
from tallgrass.store.checkpoints import Checkpoints, before_saving
from tallgrass.store.listing import ZARR_MARKS, Listing, sample_file, sample_files
from tallgrass.store.remote import as_path

ABSENT, _CREATED = "absent", "created"
# A name with this prefix stands for the paths that match the pattern after it.
_GLOB = "glob:"
_WHOLE_BYTES = 1 << 18
_OBJECT_STORES = ("s3://", "gs://", "gcs://", "abfs://", "az://")
_PART = re.compile(r".*\.(parquet|parq|pq|arrow|feather|orc)|[^=]+=.*")
# The system's own files, and ours. /dev/shm and /run hold users' data too.
_NO_FILE = re.compile(
    r"/(proc|sys|dev(?!/shm/))/|.*/(__pycache__|tallgrass-[0-9a-f]{8}-\d+-\w+)(/|$)"
    r"|.*/_work/(manifest|steps|staged|commits|accesses|owners|submissions|endings|fences)(/|$)"
)
# Libraries keep their settings, caches and credentials here.
_SETTINGS = re.compile(r"/(etc|usr|lib\w*)/|.*/\.")
_READERS_OF_CODE = ("importlib", "_frozen_importlib", "zipimport", "linecache", "tokenize", "pkgutil")
# These call the user's function, which may be an installed one.
_CALLERS_OF_USERS = (
    "tallgrass.engine.users.items",
    "tallgrass.engine.users.blocks",
    "tallgrass.data.prepared.mapped",
)
_NOT_READING = os.O_WRONLY | os.O_TRUNC | os.O_EXCL
# File times come from a clock that lags by a tick.
_TICK_NS = 20_000_000


@contextmanager
def _unrecorded() -> Iterator[None]:
    """Around our own looks at the files."""
    token = _recorder.set(None)
    try:
        yield
    finally:
        _recorder.reset(token)


@_unrecorded()
def fingerprint(name: str) -> str:
    """Of a file, a folder or a pattern. A small file counts by its content alone."""
    if name.startswith(_GLOB):
        return hash_json(sorted(glob.glob(name.removeprefix(_GLOB), recursive=True)))  # noqa: PTH207
    with suppress(OSError, ValueError, TallgrassError):
        path = as_path(name)
        if isinstance(path, Path) and not path.is_dir():
            found = path.stat()
            if not stat.S_ISREG(found.st_mode):
                return ABSENT  # To read a pipe would take its content away.
            content = sample_file(str(path), _WHOLE_BYTES)
            return hash_json([content, found.st_size > _WHOLE_BYTES and found.st_mtime_ns])
        if (listing := Listing.of(path)).states:
            return hash_json([listing.states, sample_files([listing])])
    return ABSENT


def fingerprint_named(texts: Iterable[object]) -> dict[str, str]:
    """Of those that name a file, or a folder that is one data set."""
    names = dict.fromkeys(os.fspath(each) for each in texts if may_be_path(each))  # type: ignore[call-overload]
    found = {name: fingerprint(name) for name in names if _is_data(name)}
    return {name: each for name, each in found.items() if each != ABSENT}


def may_be_path(value: object) -> bool:
    if isinstance(value, str):
        return 0 < len(value) < 1024 and "\n" not in value
    return isinstance(value, os.PathLike)


def paths_in(value: Any, depth: int = 3) -> list[str]:
    """What may be paths, in an item or an argument."""
    if isinstance(value, str | os.PathLike):
        return [os.fsdecode(value)] if may_be_path(value) else []
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(type(value)):
        value = [getattr(value, each.name, None) for each in dataclasses.fields(value)]
    if depth and isinstance(value, list | tuple):
        return [path for each in value for path in paths_in(each, depth - 1)]
    return []


def find_changed(files: Mapping[str, str]) -> str | None:
    return next((name for name, then in files.items() if fingerprint(name) != then), None)


@_unrecorded()
def _is_data(name: str) -> bool:
    if "://" in name and not (name.startswith(_OBJECT_STORES) and name.count("/") > 2):
        return False
    with suppress(OSError, ValueError, RuntimeError, TallgrassError):
        path = as_path(name)
        if not path.exists():
            return False
        if path.is_file():
            return "://" in name or _counts(os.path.abspath(str(path)), is_users_own=True)  # noqa: PTH100
        if names_data(name) or any((path / mark).exists() for mark in ZARR_MARKS):
            return True
        parts = [each.name for each in path.iterdir() if each.name[0] not in "._"]
        return bool(parts) and all(map(_PART.fullmatch, parts))
    return False


def _counts(path: str, is_users_own: bool) -> bool:
    if _NO_FILE.match(path) or (_SETTINGS.match(path) and not is_users_own):
        return False
    return is_users_file(path)


@dataclass
class Accesses:
    """A fingerprint of each file as it was read, and of each that was written, as tasks left it."""

    read: dict[str, str] = field(default_factory=dict)
    written: dict[str, set[str]] = field(default_factory=dict)

    def is_output(self, name: str) -> bool:
        if name.startswith(_GLOB):
            return bool(fnmatch.filter(self.written, name.removeprefix(_GLOB)))
        path = os.path.abspath(str(as_path(name)))  # noqa: PTH100
        if path in self.written:
            return True
        return Path(path).is_dir() and any(each.startswith(f"{path}/") for each in self.written)

    def without_outputs(self, files: Mapping[str, str]) -> dict[str, str]:
        return {name: each for name, each in files.items() if not (self.written and self.is_output(name))}

    def find_inputs(self) -> dict[str, str]:
        """The files that were read, each with the fingerprint that it should have now."""
        inputs = self.without_outputs(self.read)
        for name in self.read.keys() - inputs.keys():
            if _CREATED not in (left := self.written.get(name, set())):
                now = fingerprint(name)
                inputs[name] = now if now in left or name.startswith(_GLOB) else self.read[name]
        return inputs

    def add_written(self, written: Mapping[str, Iterable[str]]) -> None:
        for path, states in written.items():
            self.written.setdefault(path, set()).update(states)


@dataclass(frozen=True)
class AccessLog:
    """Where a job's tasks note their accesses, before anything that they computed is stored.

    Paths under the `ignored` ones are checked in another way. Unless it `tracks_reads`, only writes count.
    """

    notes: Checkpoints
    ignored: frozenset[str] = frozenset()
    tracks_reads: bool = True

    @contextmanager
    def record(self) -> Iterator[None]:
        """In this thread. Work that raises has stored nothing since its last note."""
        _install_hook()
        recorder = _Recorder(self)
        token = _recorder.set(recorder)
        try:
            with before_saving(recorder.flush):
                yield
            recorder.flush()
        finally:
            _recorder.reset(token)

    def note_read(self, files: dict[str, str]) -> None:
        self.notes.save(hash_json(files), (files, {}))

    def load(self) -> Accesses:
        """All that has been noted. A file that was read in two states matches neither."""
        found = Accesses()
        for name in self.notes.names():
            read, written = self.notes.load(name)
            found.add_written(written)
            for path, each in read.items():
                found.read[path] = each if found.read.get(path, each) == each else "several"
        return found


@contextmanager
def record_item(own_paths: Collection[str] = ()) -> Iterator[Accesses]:
    """Around one item of a map. If it fails, what it read may be corrected. It checks its `own_paths`."""
    recorder, item = _recorder.get(), Accesses()
    if recorder is None:
        yield item
        return
    outer = recorder.pending, recorder.own_paths
    recorder.pending = item
    recorder.own_paths = {os.path.abspath(each) for each in own_paths}  # noqa: PTH100
    try:
        yield item
        outer[0].read = item.read | outer[0].read
    finally:
        outer[0].add_written(item.written)
        recorder.pending, recorder.own_paths = outer


class _Recorder:
    def __init__(self, log: AccessLog) -> None:
        self._log, self.pending, self.own_paths = log, Accesses(), set[str]()
        self._thread, self._outer_frames = threading.get_ident(), _count_users_frames(sys._getframe())
        # What was read, and was made since the task began.
        self._began, self._recent = time.time_ns() - _TICK_NS, set[str]()
        # When it first started another program, whose writes the hook does not see.
        self._spawned: int | None = None

    def see(self, event: str, arguments: tuple[Any, ...], caller: FrameType) -> None:
        module = str(caller.f_globals.get("__name__"))
        if module.startswith(_READERS_OF_CODE):
            return
        with _unrecorded(), suppress(TypeError, ValueError, OSError):  # As for a file descriptor.
            if event == "open":
                if not arguments[2] & _NOT_READING:
                    self._note(arguments[0], False, caller)
                if arguments[2] & (os.O_WRONLY | os.O_RDWR):
                    self._note(arguments[0], True, caller)
            elif event == "sqlite3.connect":
                self._note(arguments[0], False, caller)
            elif event in ("os.rename", "os.remove"):
                # Unless the names are relative to an open folder.
                for path in arguments[: len(arguments) // 2] if arguments[-1] == -1 else ():
                    self._note(path, True, caller)
            elif event in ("subprocess.Popen", "os.system"):
                self._spawned = self._spawned or time.time_ns() - _TICK_NS
            elif event == "glob.glob":
                self._note(arguments[0], False, caller, _GLOB)
            elif event.startswith("pathlib."):
                below = "**/" if event.endswith("rglob") else ""
                self._note(f"{glob.escape(str(arguments[0]))}/{below}{arguments[1]}", False, caller, _GLOB)
            elif module != "glob" and (module, event) != ("pathlib", "os.scandir"):
                self._note(f"{glob.escape(os.fsdecode(arguments[0] or '.'))}/*", False, caller, _GLOB)

    def flush(self) -> None:
        found = self.pending
        if not (found.read or found.written):
            return
        # Saving the note comes back here, and finds nothing more.
        seen, written = found.read, found.written
        found.read, found.written = {}, {}
        with _unrecorded():
            # One that came and went within the task was the task's own.
            temporary = {name for name in self._recent if not _place_of(name).exists()}
            note = (
                {name: each for name, each in seen.items() if name not in temporary},
                {path: sorted(states or [fingerprint(path)]) for path, states in written.items()},
            )
            key = self._log.notes.folder, self._log.notes.prefix, hash_json(note)
            if key not in _saved:
                self._log.notes.save(key[2], note)
                _saved.add(key)

    def _note(self, given: Any, is_write: bool, caller: FrameType, prefix: str = "") -> None:
        path = os.path.abspath(os.fsdecode(given))  # noqa: PTH100
        places = {path, *map(str, Path(path).parents)}
        if not places.isdisjoint(self._log.ignored) or not _counts(path, _is_users_call(caller)):
            return
        name, pending = prefix + path, self.pending
        if is_write or (self._spawned and not prefix and _changed_since(path, self._spawned)):
            if path not in pending.written:
                is_new = pending.read.get(path, ABSENT) == ABSENT and not (is_write and Path(path).exists())
                pending.written[path] = {_CREATED} if is_new else set()
        elif self._log.tracks_reads and places.isdisjoint(self.own_paths) and self._is_for_user(caller):
            if name in pending.read or path in pending.written or Path(path).is_dir():
                return
            pending.read[name] = fingerprint(name)
            if _changed_since(str(_place_of(name)), self._began):
                self._recent.add(name)

    def _is_for_user(self, caller: FrameType) -> bool:
        """A library that Tallgrass itself calls, such as a compiler, may read caches that others change."""
        return threading.get_ident() != self._thread or _count_users_frames(caller) > self._outer_frames


_recorder: ContextVar[_Recorder | None] = ContextVar("recorder", default=None)
# Most tasks of a job make the same note.
_saved: set[tuple[object, str, str]] = set()
_EVENTS = {
    *("open", "sqlite3.connect", "os.rename", "os.remove", "subprocess.Popen", "os.system"),
    *("glob.glob", "pathlib.Path.glob", "pathlib.Path.rglob", "os.listdir", "os.scandir"),
}


@cache
def _install_hook() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS and (recorder := _recorder.get()) is not None:
            recorder.see(event, arguments, sys._getframe(1))

    sys.addaudithook(hook)


def _count_users_frames(frame: FrameType) -> int:
    return sum(
        is_users_file(each.f_code.co_filename) or each.f_globals.get("__name__") in _CALLERS_OF_USERS
        for each, _ in traceback.walk_stack(frame)
    )


def _is_users_call(frame: FrameType | None) -> bool:
    """Whether the user's code makes it, with only the standard library in between."""
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names:
        frame = frame.f_back
    return frame is not None and is_users_file(frame.f_code.co_filename)


def _place_of(name: str) -> Path:
    """The file, or the folder in which a pattern begins."""
    if not name.startswith(_GLOB):
        return Path(name)
    return next(each for each in Path(name.removeprefix(_GLOB)).parents if not glob.has_magic(str(each)))


def _changed_since(path: str, moment: int) -> bool:
    return Path(path).exists() and Path(path).stat().st_ctime_ns >= moment
