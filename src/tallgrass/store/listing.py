"""An input's files as they were when it was opened. What a task reads is held against that."""

import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self, TypeVar

import xxhash

from tallgrass.errors import Changed, JobError, StorageFault, StoreError, TallgrassError
from tallgrass.hashes import hash_json
from tallgrass.store.attempts import this_machine
from tallgrass.store.records import Json
from tallgrass.store.remote import AnyPath, RemotePath, each_at_once

T = TypeVar("T")

ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")
# The first coordinate of a chunk, in each of Zarr's ways of naming one.
_ROW_OF_CHUNKS = re.compile(r"(?:.*/)?c[/.](\d+)|(\d+)")

_SAMPLED_FILES, _SAMPLED_BYTES, _PIECE_BYTES = 32, 1 << 20, 1 << 12

# A file's size, and its time or ETag.
State = tuple[int, str]


@dataclass(frozen=True, eq=False)
class Listing:
    """The files under `root` by their names from there, which is "" for a file. Unless `whole`, only some."""

    root: AnyPath
    states: dict[str, State]
    whole: bool
    # Where and when.
    taken: tuple[str, int]

    @classmethod
    def of(cls, path: AnyPath) -> Self:
        taken = (this_machine(), time.time_ns())
        return cls(path, file_states(path), True, taken)

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.states.values())

    @cached_property
    def fingerprint(self) -> str:
        return hash_json([str(self.root), self.states])

    def rows(self, first: int, stop: int) -> "Listing":
        """Of a Zarr array: its metadata, and these rows of its chunks."""
        # A block asks twice, to read and to watch. Given one object, a huge graph takes a fifth less.
        part: Listing
        span, part = vars(self).get("_latest_rows", (None, self))
        if span != (first, stop):
            names = [name for row in (None, *range(first, stop)) for name in self._by_row.get(row, ())]
            part = Listing(self.root, {name: self.states[name] for name in names}, False, self.taken)
            vars(self)["_latest_rows"] = (first, stop), part
        return part

    def require_current(self) -> None:
        """Raise `StoreError` unless every file is as it was, and none has been added."""
        if not self.whole:
            self.marks()
            return
        now = file_states(self.root)
        for name in () if now == self.states else sorted(now.keys() | self.states.keys()):
            if now.get(name) != self.states.get(name):
                self.mark(name)
                if name not in self.states:
                    raise _changed(self.root / name)

    def marks(self) -> list[object]:
        """`mark` of each file."""
        marks = each_at_once(
            isinstance(self.root, RemotePath) and len(self.states) > 1, self.mark, self.states
        )
        # Moving a folder alters nothing of the files in it.
        is_folder = self.whole and "" not in self.states and not isinstance(self.root, RemotePath)
        return [*marks, self._stat(str(self.root), None)[1]] if is_folder else marks

    def mark(self, name: str) -> object:
        """Raise `StoreError` unless the file is as listed. Gives what a swap, there and back, alters."""
        listed = self.states.get(name)
        if isinstance(self.root, RemotePath):
            # A web server lists no chunks, and many give each answer a time of its own.
            found, mark = listed if self.root.is_web else (self.root / name).states().get(""), None
        else:
            found, mark = self._stat(f"{self.root}/{name}" if name else str(self.root), listed)
        if found != listed:
            raise unreachable(self.root / name, "it is gone") if found is None else _changed(self.root / name)
        return mark

    def _stat(self, path: str, listed: State | None) -> tuple[State | None, int | None]:
        try:
            stat = os.stat(path)  # noqa: PTH116
        except (FileNotFoundError, NotADirectoryError):
            return None, None
        except OSError as error:
            raise unreachable(path, error.strerror) from error
        found, (machine, began) = (stat.st_size, str(stat.st_mtime_ns)), self.taken
        # Another machine may hold a copy, with times of its own, that nobody has touched since.
        if listed and found != listed and found[0] == listed[0] and stat.st_ctime_ns < began:
            found = listed if machine != this_machine() else found
        return found, stat.st_ctime_ns

    @cached_property
    def _by_row(self) -> dict[int | None, list[str]]:
        rows: dict[int | None, list[str]] = {}
        for name in self.states:
            match = _ROW_OF_CHUNKS.match(name)
            rows.setdefault(int(match[1] or match[2]) if match else None, []).append(name)
        return rows

    def __reduce__(self) -> tuple[object, ...]:
        return Listing, (self.root, self.states, self.whole, self.taken)

    def _as_input(self) -> Json:
        return self.fingerprint


class ChangeCheck:
    """Made before some files are read, and checked before anything that was computed from them is kept."""

    def __init__(self, listings: Iterable[Listing]) -> None:
        self._before = [
            (each, None if isinstance(each.root, RemotePath) else each.marks()) for each in listings
        ]

    def check(self) -> None:
        is_remote = len(self._before) > 1 and self._before[0][1] is None
        now = each_at_once(is_remote, lambda each: each[0].marks(), self._before)
        for (listing, before), marks in zip(self._before, now, strict=True):
            if marks != before and before is not None:
                raise unreachable(listing.root, "it was moved or swapped meanwhile")


def file_states(path: AnyPath) -> dict[str, State]:
    if isinstance(path, RemotePath):
        if path.is_web:  # A web server lists no files.
            marks = {mark: state for mark in ZARR_MARKS for state in (path / mark).states().values()}
            return marks or path.states()
        return path.states()
    files = [str(path)] if not path.is_dir() else []
    for directory, _, names in os.walk(path, followlinks=True):
        files.extend(f"{directory}/{name}" for name in names)
    states = {}
    for name in files:
        try:
            stat = os.stat(name)  # noqa: PTH116
        except (FileNotFoundError, NotADirectoryError):
            continue
        states[name[len(str(path)) + 1 :]] = (stat.st_size, str(stat.st_mtime_ns))
    return states


def sample_files(listings: Iterable[Listing]) -> str:
    """A hash of some content of local files, since a copy may keep the size and the time of another."""
    paths = {
        f"{listing.root}/{name}" if name else str(listing.root)
        for listing in listings
        if isinstance(listing.root, Path)
        for name in spread_over(sorted(listing.states), _SAMPLED_FILES)
    }
    chosen = spread_over(sorted(paths), _SAMPLED_FILES)
    return hash_json([sample_file(path, _SAMPLED_BYTES // len(chosen)) for path in chosen])


def sample_file(path: str, most: int) -> str | None:
    """A hash of it all, or of `most` bytes from all over it. A link counts with its target."""
    with suppress(OSError), Path(path).open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        digest = xxhash.xxh3_64(f"{size} {Path(path).is_symlink() and Path(path).readlink()}".encode())
        if size <= most:
            digest.update(file.read())
        else:
            for start in spread_over(range(size - _PIECE_BYTES + 1), min(64, most // _PIECE_BYTES)):
                digest.update(os.pread(file.fileno(), _PIECE_BYTES, start))
        return digest.hexdigest()
    return None


def spread_over(things: Sequence[T], most: int) -> list[T]:
    """Up to so many, evenly from the first to the last."""
    if len(things) <= most:
        return list(things)
    return [things[(len(things) - 1) * at // (most - 1)] for at in range(most)]


def unreachable(path: object, cause: object) -> StorageFault:
    return StorageFault(
        f"{path} can't be read: {cause}. Finished work is kept: once it is back, run the same command again."
    )


@contextmanager
def reaching(path: object) -> Iterator[None]:
    """Around reading a file: the system's errors are those of the storage, and never the data's."""
    try:
        yield
    except OSError as error:
        if isinstance(error, TallgrassError) or not (error.errno or isinstance(error, FileNotFoundError)):
            raise
        raise unreachable(path, os.strerror(error.errno) if error.errno else "it is gone") from error


@contextmanager
def blamed_on(listings: Iterable[Listing]) -> Iterator[None]:
    """Around work on some files: if it fails, and one has changed or gone, that is the error."""
    try:
        yield
    except (Changed, JobError):
        raise
    except Exception as error:
        for listing in listings:
            try:
                listing.require_current()
            except StoreError as fault:
                raise fault from error
            # It is back by now.
            if isinstance(error, OSError) and _is_about(str(error), str(listing.root)):
                raise unreachable(listing.root, error) from error
        raise


def _is_about(message: str, root: str) -> bool:
    """Zarr begins its message with the store, of which the array that is listed may be one part."""
    return root in message or root.startswith(message.removesuffix(" does not exist") + "/")


def _changed(path: AnyPath) -> Changed:
    return Changed(
        f"{path} has changed since it was opened, so nothing is computed from it. Once it is at rest, "
        "read it again; to replace a stored job on the old data, pass overwrite=True (--overwrite)."
    )
