"""What other libraries' objects hold, as plainer values. No library is imported to ask."""

import copyreg
import dataclasses
import enum
import io
import os
import re
import sys
from typing import Any

import numpy as np

# They don't change what is computed, or they hold credentials.
_INERT = re.compile(
    r"\w*(Lock|lock|Semaphore|Condition|Logger|LoggerAdapter|FileSystem|FileSystemWrapper|Client|Console)"
    r"|tqdm\w*|_Environ|_abc_data"
)


def is_a(value: object, module: str, *classes: str) -> bool:
    """Without importing the module: no instance can exist unless it is loaded."""
    names = getattr(sys.modules.get(module), "__dict__", {})
    return any(isinstance(value, names[name]) for name in classes if name in names)


def is_inert(value: object) -> bool:
    is_stream = any(value is each for each in (sys.stdout, sys.stderr))
    is_global_generator = is_a(value, "numpy.random", "RandomState") and value is np.random.mtrand._rand
    return (
        is_stream
        or is_global_generator
        or any(_INERT.fullmatch(each.__name__) for each in type(value).__mro__)
    )


def content_of(value: Any) -> tuple[Any, ...] | None:
    """The data in an object of a well-known kind, or None."""
    kind = type(value)
    library = kind.__module__.partition(".")[0]
    if isinstance(value, np.dtype | os.PathLike | re.Pattern | enum.Enum):
        return (str(value) if isinstance(value, os.PathLike) else ascii(value),)
    if isinstance(value, np.generic):
        return value.dtype.str, value.tobytes()
    if isinstance(value, np.ma.MaskedArray):
        return np.asarray(value.data), np.ma.getmaskarray(value)
    if library in ("jax", "jaxlib") and hasattr(value, "__array__") and hasattr(value, "sharding"):
        is_key = str(value.dtype).startswith("key")
        return (np.asarray(sys.modules["jax"].random.key_data(value) if is_key else value),)
    if is_a(value, "torch", "Tensor"):
        return (value.detach().cpu().numpy(),)
    if is_a(value, "scipy.sparse", "sparray", "spmatrix"):
        # Sorted, as many of SciPy's methods leave it.
        rows = value.tocsr()
        rows = rows if rows.has_sorted_indices else rows.sorted_indices()
        return rows.shape, rows.data, rows.indices, rows.indptr
    if is_a(value, "pandas", "DataFrame"):
        return value.index, value.columns, *(column.array for _, column in value.items())
    if is_a(value, "pandas", "RangeIndex"):
        return value.name, value.start, value.stop, value.step
    if is_a(value, "pandas", "Series", "Index"):
        return (
            value.name,
            getattr(value, "index", None),
            value.to_numpy() if value.dtype == object else value.array,
        )
    if is_a(value, "pandas.api.extensions", "ExtensionArray"):
        return str(value.dtype), getattr(value, "categories", None), _column(value)
    if is_a(value, "xarray", "Variable"):
        return value.dims, value._data
    if is_a(value, "xarray", "DataArray"):
        return value.variable, *value.coords.variables.items()
    if is_a(value, "xarray", "Dataset"):
        return tuple(value.variables.items())
    if is_a(value, "pyarrow", "Schema", "DataType"):
        return (str(value),)
    if is_a(value, "pyarrow", "Table", "RecordBatch", "Array", "ChunkedArray"):
        return (value.to_pandas(),)
    if kind.__name__ == "_BackendData":  # Dask's holder of a pandas frame.
        return (value._data,)
    # A wrapper such as `jax.jit`, `lru_cache` or Numba's.
    if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
        return (value.__wrapped__,)
    return None


def attributes_of(value: Any) -> dict[str, Any]:
    """Without those that a `cached_property` has left."""
    kind, found = type(value), dict(getattr(value, "__dict__", {}))
    slots: Any = vars(copyreg)["_slotnames"](kind)
    found |= {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return {
        name: each
        for name, each in found.items()
        if "cached_property" not in type(getattr(kind, name, None)).__name__.lower()
    }


def pickled_parts(value: Any) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """What pickling would keep of a library's object: its public and private parts. None for a handle."""
    if isinstance(value, io.IOBase) or hasattr(value, "__next__"):
        return None
    if dataclasses.is_dataclass(value):
        return tuple(getattr(value, field.name, None) for field in dataclasses.fields(value)), {}
    try:
        reduced = copyreg.dispatch_table.get(type(value), lambda each: each.__reduce_ex__(4))(value)
    except Exception:
        return None
    if isinstance(reduced, str):
        return (reduced,), {}
    _, arguments, state, items, members = (*reduced, None, None, None)[:5]
    if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):  # With slots.
        state = (state[0] if isinstance(state[0], dict) else {"": state[0]}) | state[1]
    inner = {}
    if isinstance(state, dict):
        inner = {name: each for name, each in state.items() if str(name).startswith("_")}
        state = tuple(each for each in state.items() if each[0] not in inner)
    return (arguments, state, tuple(items or ()), tuple(members or ())), inner


def _column(values: Any) -> Any:
    if values.dtype.kind in "biufcmM" and type(values).__name__ == "NumpyExtensionArray":
        return values.to_numpy()
    try:
        return (
            sys.modules["pandas"]
            .util.hash_pandas_object(sys.modules["pandas"].Series(values), index=False)
            .to_numpy()
        )
    except (TypeError, ValueError):  # Lists and other nested values.
        return np.asarray(values, object)
