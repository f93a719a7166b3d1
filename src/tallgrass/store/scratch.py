"""Temporary folders, which outlast neither their use nor their process."""

import os
import shutil
import signal
import tempfile
import threading
import weakref
from pathlib import Path
from typing import Any

import psutil

from tallgrass.hashes import hash_json
from tallgrass.store.attempts import this_machine
from tallgrass.store.local import LocalFolder

_live: set[Path] = set()


class Scratch:
    """A temporary folder, removed on request, or else with the last reference to this object."""

    def __init__(self) -> None:
        prefix = f"tallgrass-{hash_json(this_machine())[:8]}-"
        _sweep(prefix)
        root = Path(tempfile.mkdtemp(prefix=f"{prefix}{os.getpid()}-"))
        _live.add(root)
        _replace_handler(signal.SIG_DFL, _terminate)
        self.remove = weakref.finalize(self, _remove, root, os.getpid())
        self.folder = LocalFolder(root).fenced()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy on a worker owns nothing.


def _remove(root: Path, owner: int) -> None:
    if os.getpid() == owner:
        # Twice, since a task may have been writing until its fence went.
        for _ in range(2):
            shutil.rmtree(root, ignore_errors=True)
        _live.discard(root)
        if not _live:
            _replace_handler(_terminate, signal.SIG_DFL)


def _terminate(number: int, frame: object) -> None:
    """Python runs no clean-up of its own on SIGTERM."""
    for root in list(_live):
        _remove(root, _owner(root))
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _replace_handler(present: Any, wanted: Any) -> None:
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is present:
        signal.signal(signal.SIGTERM, wanted)


def _sweep(prefix: str) -> None:
    """Remove what killed processes on this machine have left."""
    for root in Path(tempfile.gettempdir()).glob(f"{prefix}[0-9]*-*"):
        if not psutil.pid_exists(_owner(root)):
            shutil.rmtree(root, ignore_errors=True)


def _owner(root: Path) -> int:
    return int(root.name.split("-")[2])
