"""Arrow's types and arrays, as numbers and as text."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tallgrass.data.dates import utc_offsets
from tallgrass.data.source import Column, find_epsilon

_UNITS = ["s", "ms", "us", "ns"]


def is_number(kind: Any) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    return any(test(kind) for test in tests)


def is_list(kind: Any) -> bool:
    """Of numbers."""
    listed = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return bool(listed and is_number(kind.value_type))


def is_date(kind: Any) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def describe_column(kind: Any, fault: str | None) -> Column:
    if fault is None:
        is_whole = pa.types.is_integer(kind) or pa.types.is_decimal(kind)
        epsilon = find_epsilon(np.dtype(kind.to_pandas_dtype())) if pa.types.is_floating(kind) else 0.0
        return Column(is_single=epsilon > 0, epsilon=epsilon, is_whole=is_whole)
    if is_date(kind):
        return Column("date", fault, has_time=pa.types.is_timestamp(kind), zone=getattr(kind, "tz", None))
    return Column("text", fault)


def to_floats(array: Any) -> Any:
    """Nulls become NaN."""
    if isinstance(array, np.ndarray):
        return array
    if pa.types.is_decimal(array.type):
        array = pc.cast(array, pa.string())  # Arrow's direct cast is not correctly rounded.
    if not pa.types.is_floating(array.type):
        array = pc.cast(array, pa.float64(), safe=False)
    return array.to_numpy(zero_copy_only=False)


def to_text(array: Any) -> Any:
    """Nulls become empty. Times are spelled alike in any unit, by their own clock."""
    if isinstance(array, pa.ChunkedArray):
        return pa.chunked_array(map(to_text, array.chunks), pa.large_string())
    array = decode_dictionary(array)
    if not pa.types.is_timestamp(array.type):
        return cast_to_text(array)
    clock, zones = array.cast(pa.timestamp(array.type.unit)), pa.scalar("", pa.large_string())
    if array.type.tz:
        offsets = utc_offsets(array)
        clock = pc.add(clock, pa.array(offsets, pa.duration("s")))
        minutes, places = np.unique(offsets // 60, return_inverse=True)
        names = [f"{'-' if each < 0 else '+'}{abs(each) // 60:02}:{abs(each) % 60:02}" for each in minutes]
        zones = pa.array(names, pa.large_string()).take(places)
    text = pc.replace_substring_regex(clock.cast(pa.large_string()), r"(?:\.0+|(\.\d*[1-9])0+)$", r"\1")
    return pc.binary_join_element_wise(text, zones, pa.scalar("", pa.large_string())).fill_null("")


def cast_to_text(array: Any) -> Any:
    """As Arrow spells it, or else as Python does."""
    try:
        return pc.cast(array, pa.large_string()).fill_null("")
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        values = ["" if value is None else str(value) for value in array.to_pylist()]
        return pa.array(values, pa.large_string())


def trim_text(cells: Any) -> Any:
    """Without a typist's spaces around a value, and with a null for nothing."""
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.equal(cells, ""), None, cells)


def compose_accents(text: Any) -> Any:
    """In Unicode's form NFC, by Python, since Arrow 18's kernel does not compose."""
    if not pc.string_is_ascii(text).false_count:
        return text
    distinct, places = find_distinct(text)
    composed = [each and unicodedata.normalize("NFC", each) for each in distinct.to_pylist()]
    return pa.array(composed, text.type).take(places)


def decode_dictionary(array: Any) -> Any:
    return array.cast(array.type.value_type) if pa.types.is_dictionary(array.type) else array


def find_distinct(array: Any) -> tuple[Any, Any]:
    """The distinct values, a null among them, and the place of each row's among those."""
    if not pa.types.is_dictionary(array.type):
        try:
            array = array.dictionary_encode()
        except pa.ArrowNotImplementedError:
            array = to_text(array).dictionary_encode()
    places = array.indices.cast(pa.int32()).fill_null(len(array.dictionary)).to_numpy()
    used = np.zeros(len(array.dictionary) + 1, bool)
    used[places] = True
    distinct = pa.concat_arrays([array.dictionary, pa.nulls(1, array.dictionary.type)])
    return distinct.filter(used), (np.cumsum(used) - 1)[places]


def common_type(kinds: Sequence[Any]) -> Any:
    """That holds the values of a column whose parts differ in type."""
    known = [kind for kind in dict.fromkeys(kinds) if not pa.types.is_null(kind)] or list(kinds)
    if len(known) == 1:
        return known[0]
    if all(map(is_date, known)):
        times = [kind for kind in known if pa.types.is_timestamp(kind)] or [pa.timestamp("ms")]
        return pa.timestamp(max((kind.unit for kind in times), key=_UNITS.index), times[0].tz)
    if all(map(is_number, known)):
        return pa.int64() if all(map(pa.types.is_integer, known)) else pa.float64()
    return pa.large_list(pa.float64()) if all(map(is_list, known)) else pa.large_string()


def concatenate(chunks: Sequence[Any]) -> Any:
    kind = common_type([chunk.type for chunk in chunks] or [pa.null()])
    try:
        return pa.chunked_array([each if each.type == kind else each.cast(kind) for each in chunks], kind)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return pa.chunked_array(map(to_text, chunks))
