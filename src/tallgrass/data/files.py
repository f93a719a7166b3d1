"""Fingerprints of input files."""

import os
from pathlib import Path

from tallgrass.store.request import hash_json


def fingerprint_path(path: Path) -> str:
    """A hash of the path, and of the size and modification time of the file or of each file under it."""
    files = [str(path)] if not path.is_dir() else []
    for directory, _, names in os.walk(path, followlinks=True):
        files.extend(f"{directory}/{name}" for name in names)
    states = [(name, os.stat(name)) for name in sorted(files) if os.path.exists(name)]  # noqa: PTH110, PTH116
    return hash_json([str(path), [(name, state.st_size, state.st_mtime_ns) for name, state in states]])
