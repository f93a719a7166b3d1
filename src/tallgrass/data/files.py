"""Finding input files."""

import glob
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from tallgrass.errors import InputError, Unavailable
from tallgrass.store.listing import ZARR_MARKS, Listing
from tallgrass.store.records import Json
from tallgrass.store.remote import AnyPath, RemotePath, as_path, each_at_once

_GLIMPSE_BYTES = 1 << 14

T = TypeVar("T")


@dataclass(frozen=True)
class FileSet:
    """Files whose rows are stacked. `folder` is where they were found, if the user named a folder.

    `partitions` has each file's values of further columns, where a table's log gives them.
    """

    paths: tuple[AnyPath, ...]
    folder: AnyPath | None = None
    partitions: tuple[dict[str, Any], ...] | None = None

    @property
    def label(self) -> str:
        more = len(self.paths) - 1
        return str(self.folder or self.paths[0]) + (
            f" (and {more:,} more)" if more and not self.folder else ""
        )

    @property
    def locator(self) -> Json:
        return str(self.folder) if self.folder else list(map(str, self.paths))

    def of_each(self, function: Callable[[AnyPath], T]) -> list[T]:
        return each_at_once(isinstance(self.paths[0], RemotePath), function, self.paths)

    @cached_property
    def listings(self) -> tuple[Listing, ...]:
        """Taken when first asked for, which a source does before it reads anything."""
        return tuple(self.of_each(Listing.of))


def find_paths(location: str | os.PathLike[str]) -> list[AnyPath]:
    """The absolute path or the URL, or those that a glob matches."""
    if not os.fspath(location):
        raise InputError("The path is empty. Give the path of a file or a folder, or a URL.")
    path = as_path(location)
    found: list[AnyPath]
    if isinstance(path, RemotePath):
        found = [path] if path.exists() or is_zarr(path) else [*path.matches()]
    else:
        matches = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
        # A link keeps its own name, which tells the format.
        found = [
            each.resolve() if each.is_dir() else each.parent.resolve() / each.name
            for each in map(Path, matches)
        ]
        path = path.absolute()
    if not found:
        fault = "matches no file" if re.search(r"[*?[]", str(location)) else "does not exist"
        raise Unavailable(f"{path} {fault}. Check the path.")
    return in_natural_order(found)


def is_zarr(path: AnyPath) -> bool:
    return any((path / mark).is_file() for mark in ZARR_MARKS)


def in_natural_order(paths: Iterable[AnyPath]) -> list[AnyPath]:
    """part.2 comes before part.10."""

    def key(path: AnyPath) -> tuple[list[int | str], str]:
        runs = re.split(r"([0-9]+)", str(path))
        return [int(run) if place % 2 else run for place, run in enumerate(runs)], str(path)

    return sorted(paths, key=key)


def glimpse(path: AnyPath) -> str | None:
    """A hash of a file's size and its ends, the same for a copy on another machine. None if it is absent."""
    try:
        with path.open("rb", buffering=_GLIMPSE_BYTES) as file:
            head, size = file.read(_GLIMPSE_BYTES), file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _GLIMPSE_BYTES))
            return f"{size} {xxhash.xxh3_64_hexdigest(head + file.read())}"
    except OSError:
        return None
