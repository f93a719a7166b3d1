"""The CF conventions, by which NetCDF and xarray store missing values and scaled whole numbers.

xarray decodes them. It leaves out two rules of the NetCDF specification, which are added here: a value
outside the valid range is missing, and so is one that was never written.
"""

import base64
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tallgrass.data.source import Batch
from tallgrass.errors import InputError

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
    """`attrs` are for xarray. The limits are on the stored numbers, unless they are `unpacked`.

    The refusals are the errors for a 0 and for a value past the limits, where that may or may not be missing.
    """

    attrs: dict[str, Any]
    low: Any = None
    high: Any = None
    unpacked: bool = False
    never_written: Any = None
    zero_refusal: str | None = None
    range_refusal: str | None = None

    @classmethod
    def of(cls, array: Any, is_netcdf: bool, label: str, has_marks: bool) -> "Coding":
        """Of an array of h5py, Zarr or xarray. `has_marks` says that the user gave `na`."""
        given, refusal = dict(array.attrs), None
        # In Zarr v2, xarray keeps its mark as the fill value. Zarr's own default for that is 0.
        if "_ARRAY_DIMENSIONS" in given and "_FillValue" not in given:
            if array.fill_value != 0:
                given["_FillValue"] = array.fill_value
            elif not has_marks:
                refusal = (
                    f"{label} holds a 0, which is also its fill value and so may be missing. If it is, pass "
                    'na=0 (--na 0); if it is a number, na="".'
                )
        return cls._of_attributes(given, array.dtype, is_netcdf)._replace(zero_refusal=refusal)

    @classmethod
    def of_labelled(cls, array: Any) -> "Coding":
        """What is left to do on an array of xarray's."""
        encoding, is_netcdf = array.encoding, "source" in array.encoding and "chunks" not in array.encoding
        if "dtype" not in encoding:
            found = cls._of_attributes(array.attrs, array.dtype, False)
            # Arithmetic keeps the attributes, which then are no longer true.
            refusal = (
                "The labelled array has values outside its valid range, but is not as it was opened. Mask "
                "them, or else drop its attributes."
            )
            return cls({}, found.low, found.high, True, range_refusal=refusal) if found.has_range else cls({})
        stored = cls._of_attributes({**encoding, **array.attrs}, encoding["dtype"], is_netcdf)
        if any(key in array.attrs for key in stored.attrs):  # It was opened without decoding.
            return stored

        def unpack(value: Any) -> Any:
            scaling = {
                key: each for key, each in stored.attrs.items() if key in ("scale_factor", "add_offset")
            }
            kind = encoding["dtype"] if "_Unsigned" not in stored.attrs else np.result_type(value)
            return cls(scaling).decode(np.array([value]).astype(kind))[0].astype(array.dtype)

        low, high = (each if each is None or stored.unpacked else unpack(each) for each in stored[1:3])
        if stored.attrs.get("scale_factor", 1) < 0 and not stored.unpacked:
            low, high = high, low
        return cls(
            {}, low, high, True, None if stored.never_written is None else unpack(stored.never_written)
        )

    @classmethod
    def _of_attributes(cls, given: Mapping[str, Any], dtype: Any, is_netcdf: bool) -> "Coding":
        stored = np.dtype(dtype).newbyteorder("=")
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
        return not (self.attrs or self.has_range_or_sign) and self.never_written is self.zero_refusal is None

    @property
    def has_range(self) -> bool:
        return self.low is not None or self.high is not None

    @property
    def has_range_or_sign(self) -> bool:
        return "_Unsigned" in self.attrs or self.has_range

    def decode(self, stored: Batch) -> Batch:
        if self.zero_refusal and not stored.all():
            raise InputError(self.zero_refusal)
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
                if self.range_refusal:
                    raise InputError(self.range_refusal)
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
