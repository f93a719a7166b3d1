"""Input files: finding them, and their fingerprints."""

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tallgrass.errors import InputError
from tallgrass.store.records import Json
from tallgrass.store.request import hash_json


@dataclass(frozen=True)
class FileSet:
    """Files whose rows are stacked. `folder` is where they were found, if the user named a folder."""

    paths: tuple[Path, ...]
    folder: Path | None = None

    @property
    def label(self) -> str:
        more = len(self.paths) - 1
        return str(self.folder or self.paths[0]) + (
            f" (and {more:,} more)" if more and not self.folder else ""
        )

    @property
    def locator(self) -> Json:
        return str(self.folder) if self.folder else list(map(str, self.paths))

    def fingerprint(self) -> str:
        return hash_json(list(map(fingerprint_path, self.paths)))


def find_paths(location: str | os.PathLike[str]) -> list[Path]:
    """The absolute path, or those that a glob matches."""
    text = os.fspath(location).removeprefix("file://")
    if not text or "://" in text:
        raise InputError(f'"{text}" is not a path on this machine. Give the path of a file or a folder.')
    path = Path(text).expanduser()
    matches = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
    if not matches:
        fault = "matches no file" if re.search(r"[*?[]", text) else "does not exist"
        raise InputError(f"{path.absolute()} {fault}. Check the path.")
    # A link keeps its own name, which tells the format.
    found = in_natural_order(map(Path, matches))
    return [match.resolve() if match.is_dir() else match.parent.resolve() / match.name for match in found]


def files_under(folder: Path) -> list[Path]:
    """Without the hidden files and the markers, such as _SUCCESS, that writers leave beside their parts."""
    return in_natural_order(
        path
        for path in folder.rglob("*")
        if path.is_file() and not any(name.startswith((".", "_")) for name in path.relative_to(folder).parts)
    )


def in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """part.2 comes before part.10."""

    def key(path: Path) -> tuple[list[int | str], Path]:
        runs = re.split(r"([0-9]+)", str(path))
        return [int(run) if place % 2 else run for place, run in enumerate(runs)], path

    return sorted(paths, key=key)


def fingerprint_path(path: Path) -> str:
    """A hash of the path, and of the size and modification time of the file or of each file under it."""
    files = [str(path)] if not path.is_dir() else []
    for directory, _, names in os.walk(path, followlinks=True):
        files.extend(f"{directory}/{name}" for name in names)
    states = [(name, os.stat(name)) for name in sorted(files) if os.path.exists(name)]  # noqa: PTH110, PTH116
    return hash_json([str(path), [(name, state.st_size, state.st_mtime_ns) for name, state in states]])
