"""The user's modules on a cluster. A worker that lacks one, or has another edit of it, is sent its code."""

import io
import marshal
import math
import pickle
import sys
import threading
import types
from collections import ChainMap
from collections.abc import Collection, Sequence
from functools import reduce
from importlib import import_module
from typing import Any, ClassVar

import cloudpickle
from dask.task_spec import GraphNode, Task, TaskRef
from dask.typing import Key

from tallgrass.identity.identify import digest_of_code

# An operand up to this size is sooner copied into a task than fetched from another worker.
SMALL_BYTES = 1 << 16
# cloudpickle's register is the whole process's.
_lock = threading.Lock()


class _Limited(io.BytesIO):
    def __init__(self, most: float) -> None:
        self._most = most

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._most:
            raise OverflowError
        return super().write(data)


def _with_file_name(code: types.CodeType) -> tuple[Any, ...]:
    """As it is, cloudpickle drops a function's file name, which the user's traceback needs."""
    return marshal.loads, (marshal.dumps(code),)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    dispatch_table: ClassVar[Any] = ChainMap(
        {types.CodeType: _with_file_name}, cloudpickle.Pickler.dispatch_table
    )


def keep_file_names() -> None:
    """In all that this process pickles."""
    cloudpickle.Pickler.dispatch_table[types.CodeType] = _with_file_name


def digest_of_names(names: Sequence[tuple[str, str]]) -> str | None:
    """Of what this process imports under each (module, name). None if it lacks one."""
    try:
        found = [reduce(getattr, name.split("."), import_module(module)) for module, name in names]
    except (ImportError, AttributeError):
        return None
    return digest_of_code(tuple(found))


def by_value(value: object, modules: Collection[str], most: float = math.inf) -> bytes:
    """Pickled with the code of these modules in it, and not only their names.

    Raises `OverflowError` as soon as that takes more than `most` bytes.
    """
    with _lock, _Limited(most) as file:
        added = [sys.modules[name] for name in set(modules) - cloudpickle.list_registry_pickle_by_value()]
        for module in added:
            cloudpickle.register_pickle_by_value(module)
        try:
            _Pickler(file).dump(value)
            return file.getvalue()
        finally:
            for module in added:
                cloudpickle.unregister_pickle_by_value(module)


def sealed_task(key: Key, node: GraphNode, pickled: bytes) -> Task:
    """The same task as bytes, which the scheduler passes on without importing anything."""
    needed = tuple(node.dependencies)
    return Task(key, _run_sealed, pickled, needed, *map(TaskRef, needed))


def _run_sealed(pickled: bytes, keys: tuple[Key, ...], *values: object) -> Any:
    return pickle.loads(pickled)(dict(zip(keys, values, strict=True)))
