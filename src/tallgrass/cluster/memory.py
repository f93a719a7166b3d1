"""A worker's memory limit, and how much of it is left for work."""

import math

from dask.utils import parse_bytes

from tallgrass.errors import InputError

# What Python, Dask, NumPy, SciPy, pandas and Arrow hold in a worker that has done some work.
LIBRARIES = 180_000_000
# Above these shares of its limit, Dask lets a worker begin no task, and kills it.
_USABLE, _FATAL = 0.8, 0.95


def room_in(limit: int) -> int:
    """What work can take for a while, at the very most."""
    return max(0, int(_FATAL * limit) - LIBRARIES)


def limit_for(used: float) -> int:
    """For a worker that holds so many bytes, the libraries' included."""
    return math.ceil(used / _USABLE)


def as_option(size: int) -> str:
    """Rounded up, as `--memory` takes it."""
    return f"{10 * math.ceil(size / 1e7)}MB" if size < 1e9 else f"{math.ceil(size / 1e8) / 10:g}GB"


def memory_limit(workers: int | None, memory: str | None) -> int | str:
    """Checks the size of a cluster, and gives each worker's limit."""
    if workers is not None and workers < 1:
        raise InputError(f"workers (--workers) must be at least 1, not {workers}.")
    try:
        limit = None if memory is None else int(parse_bytes(memory))
    except ValueError:
        raise InputError(f'memory (--memory) must be a size such as 2GB, not "{memory}".') from None
    # To Dask, 0 is no limit.
    if limit and limit < limit_for(LIBRARIES):
        raise InputError(
            f'memory (--memory) is "{memory}", but a worker needs {as_option(limit_for(LIBRARIES))} for '
            "Python and its libraries alone. --dry-run tells what a job needs."
        )
    return "auto" if limit is None else limit
