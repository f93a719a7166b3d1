"""Dates and times, as days since 1970."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import numpy as np

_EPOCH = datetime(1970, 1, 1)
_MICROSECONDS = 86_400e6
_AMBIGUOUS = re.compile(r"\d\d?[/-]\d\d?[/-]\d")


def moment_of(text: str, form: str | None = None) -> datetime:
    """Raises `ValueError`, with the rest of a sentence about the text."""
    text = text.strip()
    if form is None and _AMBIGUOUS.match(text):
        raise ValueError(
            "could have the day or the month first. Name the format, as in date(x, '%d/%m/%Y') or "
            "datetime(x, '%d/%m/%Y %H:%M'), or write the year first."
        )
    try:
        return datetime.strptime(text, form) if form else _as_written(text)
    except (ValueError, OverflowError):
        wanted = f"a date like {form}" if form else "a date. Write it as in 2013-06-30 or 2013-06-30 14:00"
        raise ValueError(f"is not {wanted}.") from None


def days_of(moment: datetime, utc: bool) -> float:
    """By its own clock, unless `utc` asks for that one."""
    moment = moment.astimezone(UTC) if utc and moment.tzinfo else moment
    return (moment.replace(tzinfo=None) - _EPOCH) // timedelta(microseconds=1) / _MICROSECONDS


def days_of_stored(values: Any, utc: bool) -> Any:
    """Of Arrow's dates or timestamps."""
    import pyarrow as pa
    import pyarrow.compute as pc

    values = pc.local_timestamp(values) if getattr(values.type, "tz", None) and not utc else values
    whole = values.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
    return whole.to_numpy(zero_copy_only=False) / _MICROSECONDS


def _as_written(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        from dateutil import parser

        if not re.search(r"\d{4}", text) or re.fullmatch(r"\d*[.,]\d*", text):
            raise
        moment: datetime = parser.parse(text, default=_EPOCH, dayfirst=bool(re.match(r"\d\d?\.", text)))
        return moment


def _calendar(unit: str, within: str | None, first: int) -> Callable[[Any], Any]:
    def part(days: Any) -> Any:
        whole = np.round(np.nan_to_num(days) * _MICROSECONDS).astype(np.int64).astype("M8[us]")
        counted = whole.astype(f"M8[{unit}]")
        counted = counted - whole.astype(f"M8[{within}]") if within else counted
        return counted.astype(np.int64) + first + 0 * days

    return part


def duration(microseconds: float, days: Any) -> Any:
    """In a unit of that length, less the rounding of a date in days."""
    return np.round(days * _MICROSECONDS) / microseconds


def _weekday(days: Any) -> Any:
    """Monday is 0."""
    return (np.floor(days) + 3) % 7


CALENDAR = {
    "year": _calendar("Y", None, 1970),
    "month": _calendar("M", "Y", 1),
    "day": _calendar("D", "M", 1),
    "hour": _calendar("h", "D", 0),
    "weekday": _weekday,
}
DURATIONS = {
    name: partial(duration, size)
    for name, size in {"days": _MICROSECONDS, "hours": 3600e6, "minutes": 60e6, "seconds": 1e6}.items()
}
