"""What a user's operation returned, as a result that can be stored, shown and exported without their code."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from tallgrass.arguments import is_a
from tallgrass.display.charts import Chart, Histogram, label
from tallgrass.display.tables import MOST_CELLS, TextTable
from tallgrass.engine.results.fields import Result, hidden, result
from tallgrass.engine.results.rows import origin_of
from tallgrass.store.records import Json, fields_of, packed, plain, unpack
from tallgrass.store.values import ValueCodec, is_value_class

# Each is two files or more.
_MOST_ARRAYS = 64
_MOST_SHOWN_ROWS, _MOST_SHOWN_COLUMNS = 1000, 8
_MOST_CHARTS = 6


@result("engine.Value")
class Value(Result):
    """The arrays of numbers are in `value`, where Zarr's own readers find them, and the rest is `encoded`."""

    value: dict[str, NDArray[Any]] = hidden()
    encoded: NDArray[np.uint8] = hidden()

    def to_dict(self) -> dict[str, Json]:
        found = as_json(self._value())
        return found if isinstance(found, dict) else {"value": found}

    def _value(self) -> Any:
        tree, rest = unpack(self.encoded.tobytes())
        return origin_of(self).values.decode(
            json.loads(tree), lambda place: self.value[place] if isinstance(place, str) else rest[place]
        )

    def _whole_tables(self) -> list[TextTable]:
        return [each._replace(whole=True) for each in self._tables(MOST_CELLS, MOST_CELLS)]

    def _tables(
        self, most_rows: int = _MOST_SHOWN_ROWS, most_columns: int = _MOST_SHOWN_COLUMNS
    ) -> list[TextTable]:
        scalars, tables = list[list[object]](), []
        for name, each in members(self._value()):
            table = _frame_of(name, each)
            if table is None or table.shape[1] > most_columns:
                scalars.append([name, each if table is None and _is_scalar(each) else outline(each)])
            else:
                header = [str(table.index.name or ""), *map(str, table.columns)]
                tables.append(
                    TextTable.of_many(header, table.head(most_rows).itertuples(name=None), len(table))
                )
        return [TextTable(None, scalars), *tables]

    def _charts(self) -> list[Chart]:
        return histograms(self._columns())

    def _columns(self) -> dict[str, Any]:
        """Numbers and text that stand alone are repeated beside the arrays."""
        columns, scalars, found = dict[str, Any](), {}, list(members(self._value()))
        for name, each in found:
            if is_a(each, "pandas", "DataFrame", "Series"):
                frame = each.to_frame(name if each.name is None else each.name) if each.ndim == 1 else each
                frame = (
                    frame
                    if is_a(frame.index, "pandas", "RangeIndex")
                    else frame.reset_index(allow_duplicates=True)
                )
                prefix = f"{name}." * (len(found) > 1)
                columns |= {f"{prefix}{key}": column_of(values) for key, values in frame.items()}
            elif sparse.issparse(each):
                entries, prefix = each.tocoo(), f"{name}." * (len(found) > 1)
                columns |= dict(zip((f"{prefix}row", f"{prefix}column"), entries.coords, strict=False))
                columns[name] = entries.data
            elif _is_scalar(each):
                scalars[name] = each
            else:
                columns[name] = column_of(each)
        lengths = Counter(map(len, columns.values()))
        rows = lengths.most_common(1)[0][0] if lengths else 1
        return columns | {name: np.repeat(column_of([each]), rows) for name, each in scalars.items()}


def value_result(value: object) -> Value:
    arrays, rest = dict[str, NDArray[Any]](), list[Any]()

    def put(path: str, leaf: Any) -> Json:
        name = path.strip("/").replace("/", ".") or "array"
        is_numbers = (
            isinstance(leaf, np.ndarray) and leaf.dtype.char in "?bBhHiIlLqQefdFD" and leaf.dtype.isnative
        )
        is_free = len(arrays) < _MOST_ARRAYS and name.lower() not in {"zarr.json", *map(str.lower, arrays)}
        if is_numbers and leaf.ndim and is_free and re.fullmatch(r"[A-Za-z0-9][\w.-]{0,80}", name, re.ASCII):
            arrays[name] = leaf
            return name
        rest.append(leaf)
        return len(rest) - 1

    tree = json.dumps(ValueCodec().encode(value, put))
    return Value(arrays, np.frombuffer(packed((tree, rest)), np.uint8))


def members(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The parts of dicts, dataclasses and tuples, under dotted names. A list of records is one table."""
    found = _named(value)
    if isinstance(value, list) and value and all(_named(each) is not None for each in value):
        import pandas as pd

        yield name or "value", pd.DataFrame([dict(members(each)) for each in value])
    elif found is None:
        yield name or "value", value
    else:
        for key, each in found.items():
            yield from members(each, f"{name}.{key}" if name else str(key))


def histograms(columns: Mapping[str, Any]) -> list[Chart]:
    """Of the first few columns of real numbers."""
    numeric = [(name, each) for name, each in columns.items() if each.dtype.kind in "biuf" and each.size]
    return [Histogram(label(name), "", "values", np.ravel(each)) for name, each in numeric[:_MOST_CHARTS]]


def column_of(values: Any) -> NDArray[Any]:
    """Arrays of one shape are stacked. Anything else that is not numbers stays as objects."""
    if is_a(values, "pandas", "Series") and isinstance(values.dtype, np.dtype):
        values = np.asarray(values)
    if isinstance(values, np.ndarray) and values.dtype.kind in "biufmMU" and values.dtype.isnative:
        return np.ma.filled(values.astype(float), np.nan) if np.ma.is_masked(values) else np.asarray(values)
    cells = [None if is_a(each, "pandas._libs.missing", "NAType") else each for each in values]
    present = [each for each in cells if each is not None and not (isinstance(each, float) and each != each)]
    try:
        numbers = np.array(present)
    except ValueError:
        numbers = np.array([], object)
    if numbers.dtype.kind not in "biuf" or len(numbers) != len(present):
        return np.fromiter((each if each == each else None for each in map(_cell, cells)), object, len(cells))
    if len(present) == len(cells):
        return numbers
    column = np.full((len(cells), *numbers.shape[1:]), np.nan)
    column[[each is not None and not (isinstance(each, float) and each != each) for each in cells]] = numbers
    return column


def as_json(value: Any) -> Json:
    if (found := _named(value)) is not None and type(value) is not tuple:
        return {str(name): as_json(each) for name, each in found.items()}
    if is_a(value, "pandas", "DataFrame", "Series"):
        return json.loads(
            value.to_json(orient="split", double_precision=15, date_format="iso", default_handler=str)
        )
    if sparse.issparse(value):
        entries = value.tocoo()
        return as_json({"shape": value.shape, "coords": entries.coords, "data": entries.data})
    if isinstance(value, np.ndarray | np.generic):
        return as_json(value.astype(str).tolist() if value.dtype.kind in "mM" else value.tolist())
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(as_json, value))
    return plain(value) if isinstance(value, bool | int | float | str | None) else str(value)


def outline(value: Any) -> str:
    size = getattr(value, "shape", None) or (f"of {len(value):,}" if hasattr(value, "__len__") else "")
    return f"{'array' if isinstance(value, np.ndarray) else type(value).__name__} {size}".strip()


def _named(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Result):
        return {name: getattr(value, name) for name in value.to_dict()}
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if is_value_class(type(value)):
        return fields_of(value)
    return dict(enumerate(value)) if isinstance(value, tuple) else value if isinstance(value, dict) else None


def _cell(value: Any) -> Any:
    return value if _is_scalar(value) else json.dumps(as_json(value))


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | bytes) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0


def _frame_of(name: str, value: Any) -> Any:
    """None for what is no table of single values."""
    import pandas as pd

    if isinstance(value, pd.DataFrame | pd.Series):
        return value.to_frame(name if value.name is None else value.name) if value.ndim == 1 else value
    if isinstance(value, list) and all(map(_is_scalar, value)):
        return pd.DataFrame({name: value})
    if isinstance(value, np.ndarray) and value.ndim == 1:
        return pd.DataFrame({name: list(value[:_MOST_SHOWN_ROWS])})
    if isinstance(value, np.ndarray) and value.ndim == 2:
        return pd.DataFrame(value[:_MOST_SHOWN_ROWS]).add_prefix(f"{name}[").add_suffix("]")
    return None
