"""Numba's compiler, as all our loops use it. Importing this loads Numba, so only work that needs it does."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F) -> F:
    """It releases the GIL. The first use on a machine compiles, and is cached."""
    try:
        return cast(F, numba.njit(nogil=True, cache=True)(function))
    except RuntimeError:  # No folder for the cache can be written.
        return cast(F, numba.njit(nogil=True)(function))
