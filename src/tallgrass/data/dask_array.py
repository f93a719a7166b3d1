"""`dask.array`, imported when it is first used. That takes a third of a short job's time, and few need it."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import dask.array as da
else:

    class _OnFirstUse:
        def __getattr__(self, name):
            return getattr(import_module("dask.array"), name)

    da = _OnFirstUse()

__all__ = ["da"]
