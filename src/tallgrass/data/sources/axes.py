"""The dimensions and coordinates of a labelled array, as xarray gives them."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tallgrass.data.grid import Coordinate, Grid
from tallgrass.data.options import ONE_ROW
from tallgrass.data.source import RowLabels, Source, quoted
from tallgrass.errors import InputError


class Axes(NamedTuple):
    """The rows lie along `row_dim`, which is the stored `axis`, or None if the array is one row.

    `moment` names a time at which the whole array stands, and `likelier_dim` one that was passed over.
    """

    dims: tuple[str, ...]
    row_dim: str
    axis: int | None
    has_index: bool
    grid: Grid | None
    names: tuple[str, ...] | None
    moment: str | None
    units: str
    likelier_dim: str | None

    @classmethod
    def of(cls, array: Any, dim: str | None, label: str) -> "Axes":
        """It reads the coordinates of the columns, and no values."""
        dims, scalars = (
            tuple(map(str, array.dims)),
            [name for name, each in array.coords.items() if not each.ndim],
        )
        times = [str(name) for name in (*array.dims, *scalars) if _is_time(array, name)]
        # A dimension's dates may be a coordinate of another name.
        along = (each for name, each in array.coords.items() if each.ndim == 1 and name not in array.dims)
        dated = [str(each.dims[0]) for each in along if each.dtype.kind == "M"]
        times = times or sorted(dated, key=dims.index)
        is_late = dim is None and len(dims) > 2 and times and times[0] in dims[1:]
        dim = next(iter(dims), ONE_ROW) if dim is None else dim
        if dim not in (*dims, *scalars, ONE_ROW):
            raise InputError(f'{label} has no dimension "{dim}", only {quoted(dims)}.')
        others = [each for each in array.dims if str(each) != dim]
        coords = tuple(
            Coordinate(str(name), tuple(sorted(map(others.index, each.dims))), _plain(each, others))
            for name, each in array.coords.items()
            if each.ndim and set(each.dims) <= set(others)
        )
        shape = tuple(array.sizes[each] for each in others)
        is_named = len(others) == 1 and others[0] in array.coords and _is_text(array.coords[others[0]].values)
        return cls(
            dims,
            dim,
            dims.index(dim) if dim in dims else None,
            dim in array.coords,
            Grid(
                shape,
                tuple(map(str, others)),
                coords,
                {each.name: _attributes(array.coords[each.name]) for each in coords},
            )
            if others
            else None,
            tuple(_plain(array.coords[others[0]], others).tolist()) if is_named else None,
            times[0] if times and times[0] not in dims else None,
            str(array.attrs.get("units", "")),
            times[0] if is_late else None,
        )

    def label(self, source: Source, read_index: Callable[[], Any]) -> None:
        source.schema = replace(
            source.schema, grid=self.grid, names=self.names, dims=self.dims, likelier_dim=self.likelier_dim
        )
        source.labels = RowLabels((self.row_dim,) * self.has_index, read_index)


def index_along(array: Any, dim: str) -> Any:
    import pandas as pd

    return pd.Index(np.atleast_1d(_decoded(array.coords[dim])), name=dim)


def rows_first(values: Any, axis: int | None) -> Any:
    return values[None] if axis is None else np.moveaxis(values, axis, 0) if axis else values


def _attributes(coordinate: Any) -> dict[str, str]:
    """Those by which other programs know an axis. Times lose their units, being kept as text."""
    known = {
        key: coordinate.attrs.get(key) for key in ("units", "standard_name", "long_name", "axis", "positive")
    }
    return {key: each for key, each in known.items() if isinstance(each, str) and " since " not in each}


def _is_time(array: Any, name: Any) -> bool:
    if re.search(r"(?i)(^|_)(time|date)(_|$)", str(name)):
        return True
    found = dict(array.coords).get(name)
    if found is None:
        return False
    if (
        found.dtype.kind == "M"
        or " since " in str(found.attrs.get("units"))
        or found.attrs.get("axis") == "T"
    ):
        return True
    # Dates of another calendar, periods, and dates as text.
    first = found.values.flat[0] if found.size and found.dtype.kind not in "biufm" else None
    return hasattr(first, "year") or re.match(r"\d{4}-\d\d", str(first)) is not None


def _is_text(values: Any) -> bool:
    return values.dtype.kind in "SUT" or (
        values.dtype == object and all(isinstance(each, str | bytes) for each in values)
    )


def _decoded(coordinate: Any) -> Any:
    """Times as dates. Those of a calendar that needs cftime stay numbers without it."""
    import xarray

    if " since " in str(coordinate.attrs.get("units")):
        with suppress(ValueError, OverflowError, ImportError):
            return xarray.decode_cf(xarray.Dataset({"times": coordinate.variable.to_base_variable()}))[
                "times"
            ].values
    return coordinate.values


def _plain(coordinate: Any, order: list[Any]) -> Any:
    """As numbers or text, which can be stored."""
    values = _decoded(coordinate.transpose(*(dim for dim in order if dim in coordinate.dims)))
    if values.dtype.kind in "iuf":
        return values.astype(values.dtype.newbyteorder("="))
    if values.dtype.kind == "M":
        return np.datetime_as_string(values, "auto")
    words = [each.decode(errors="replace") if isinstance(each, bytes) else str(each) for each in values.flat]
    return np.array(words, str).reshape(values.shape)
