"""The CF conventions, by which NetCDF and xarray store missing values and scaled whole numbers.

xarray decodes them. It leaves out two rules of the NetCDF specification, which are added here: a value
outside the valid range is missing, and so is one that was never written.
"""

import base64
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tallgrass.data.source import Batch

_NEVER_WRITTEN = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": np.float32(9.969209968386869e36),
    "f8": 9.969209968386869e36,
}


class Coding(NamedTuple):
    """`attrs` are for xarray. The limits are on the stored numbers, unless they are `unpacked`."""

    attrs: dict[str, Any]
    low: Any = None
    high: Any = None
    unpacked: bool = False
    never_written: Any = None

    @classmethod
    def of(cls, array: Any, is_netcdf: bool) -> "Coding":
        """Of an array of h5py, Zarr or xarray."""
        given, stored = dict(array.attrs), np.dtype(array.dtype).newbyteorder("=")
        if "_ARRAY_DIMENSIONS" in given:  # Where xarray keeps it in Zarr v2.
            given.setdefault("_FillValue", array.fill_value)
        attrs: dict[str, Any] = {
            key: value
            for key in ("scale_factor", "add_offset")
            for value in _numbers(given.get(key), np.dtype(float))[:1]
        }
        is_packed = bool(attrs) and stored.kind != "f"
        for key in ("_FillValue", "missing_value"):
            if len(marks := _numbers(given.get(key), stored)):
                attrs[key] = marks[0] if len(marks) == 1 else marks
        sign = given.get("_Unsigned")
        sign = (sign.decode() if isinstance(sign, bytes) else str(sign)).lower()
        if (stored.kind, sign) in (("i", "true"), ("u", "false")):
            attrs["_Unsigned"] = sign
        both = _numbers(given.get("valid_range"), stored)
        limits = [
            both[at : at + 1] if len(both) == 2 else _numbers(given.get(key), stored)[:1]
            for at, key in enumerate(("valid_min", "valid_max"))
        ]
        unpacked = is_packed and any(len(each) and each.dtype.kind == "f" for each in limits)
        if "_Unsigned" in attrs and not unpacked:
            limits = [_other_sign(each.astype(np.int64).astype(stored)) for each in limits]
        has_own_fill = stored.kind != "f" and ("_FillValue" in attrs or "_Unsigned" in attrs)
        default = _NEVER_WRITTEN.get(stored.str[1:]) if is_netcdf and not has_own_fill else None
        low, high = (each[0] if len(each) else None for each in limits)
        return cls(attrs, low, high, unpacked, default)

    @property
    def is_plain(self) -> bool:
        return not (self.attrs or self.has_range_or_sign) and self.never_written is None

    @property
    def has_range_or_sign(self) -> bool:
        return "_Unsigned" in self.attrs or self.low is not None or self.high is not None

    def decoded(self, stored: Batch) -> Batch:
        values = stored = (
            stored.astype(stored.dtype.newbyteorder("="), copy=False) if not self.is_plain else stored
        )
        if self.attrs:
            import xarray

            coded = xarray.Dataset({"values": (list("abcdefghijklmnop"[: stored.ndim]), stored, self.attrs)})
            values = xarray.decode_cf(coded, decode_times=False, decode_timedelta=False)["values"].values
        limited = values if self.unpacked else _other_sign(stored) if "_Unsigned" in self.attrs else stored
        tests = (
            (np.less, limited, self.low),
            (np.greater, limited, self.high),
            (np.equal, stored, self.never_written),
        )
        for test, operand, mark in tests:
            if mark is not None and (missing := test(operand, mark)).any():
                values = np.where(missing, np.nan, values)
        return values


def _numbers(attribute: Any, stored: np.dtype[Any]) -> Any:
    """Without NaN. Beside stored floats they are rounded alike."""
    if isinstance(attribute, str | bytes):
        text, attribute = attribute, None
        with suppress(ValueError):
            attribute = float(text)
        with suppress(ValueError):  # In Zarr v3, xarray writes a float's bytes as text.
            attribute = np.frombuffer(base64.b64decode(text), "<f8") if attribute is None else attribute
    numbers = np.ravel([] if attribute is None else attribute)
    numbers = numbers[numbers == numbers] if numbers.dtype.kind in "iuf" else np.zeros(0)
    with np.errstate(over="ignore"):
        return numbers.astype(stored) if stored.kind == "f" else numbers


def _other_sign(whole: Any) -> Any:
    return whole.view(f"{'u' if whole.dtype.kind == 'i' else 'i'}{whole.dtype.itemsize}")
