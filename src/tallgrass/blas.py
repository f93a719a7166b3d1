"""One BLAS thread for all arithmetic, because the thread count changes the bits of a product."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from threadpoolctl import OpenBLASController, ThreadpoolController

_lock = threading.Lock()
# For each library whose limit is process-wide, what that was before the first of the present holders.
_shared_limits: dict[Any, int] = {}
_holders = 0


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Hold BLAS to one thread, in the calling thread at least.

    An OpenMP build and MKL have a limit for each thread. Others have one for the process, which only the
    last holder lifts.
    """
    global _holders
    own_limits = {}
    with _lock:
        for library in _libraries():
            if _is_per_thread(library):
                own_limits[library] = _set_limit(library, 1)
            else:
                _shared_limits.setdefault(library, _set_limit(library, 1))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            for library, limit in own_limits.items():
                _set_limit(library, limit)
            while _shared_limits and not _holders:
                _set_limit(*_shared_limits.popitem())


def has_limit_per_thread() -> bool:
    return any(map(_is_per_thread, _libraries()))


def limit_this_thread() -> None:
    """For good, in a thread that a library has started for our arithmetic."""
    for library in filter(_is_per_thread, _libraries()):
        _set_limit(library, 1)


def include_new_libraries() -> None:
    """From now on the limit also holds for any BLAS that has been loaded since the first."""
    _libraries.cache_clear()


@cache
def _libraries() -> list[Any]:
    # SciPy brings a BLAS of its own, and a controller sees only those already loaded.
    import_module("scipy.linalg")
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _is_per_thread(library: Any) -> bool:
    if library.internal_api == "openblas":
        return bool(library.threading_layer == "openmp")
    return bool(library.internal_api == "mkl")


def _set_limit(library: Any, limit: int) -> int:
    """Gives the limit that it had."""
    before: int = library.get_num_threads()
    if before != limit:
        # threadpoolctl ignores all threads but the one that set a limit last, unless that is forgotten.
        OpenBLASController.clear_controlling_thread(force=True)
        library.set_num_threads(limit)
        OpenBLASController.clear_controlling_thread(force=True)
    return before
