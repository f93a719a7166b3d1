"""Dates and times, in text or as Arrow stores them, as days since 1970."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone
from functools import partial
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

MICROSECONDS_A_DAY = 86_400e6
EPOCH = datetime(1970, 1, 1)
TICKS_A_DAY = {"D": 1, "s": 86_400, "ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday".split()  # noqa: SIM905
_TIME = re.compile(
    r"(?ix) (?:(?<=\d)T|\b) (?P<hour>\d\d?) (?=:|\s*[ap]\.?m\b)"
    r"(?: :(?P<minute>\d\d) (?: :(?P<second>\d\d) (?:[.,](?P<fraction>\d+))? )? )?"
    r"(?: \s*(?P<half>[ap])\.?m\b\.? )?"
    r"(?: \s*(?P<utc>Z|UTC|GMT) )?"
    r"(?: \s*(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?\b (?:\s*\(.*\))? )?"
)
_WORDS = re.compile(r"(?i)(\d+)(?:st|nd|rd|th)?|([^\W\d年月日]+)")
# Arrow knows of no daylight saving from here on.
_END_OF_RULES = (datetime(2037, 12, 1) - EPOCH) // timedelta(microseconds=1)
_QUARTER_HOUR = 900_000_000


class DateFormat(NamedTuple):
    """How a column is read as dates: by a `pattern` of strptime's, or else with the day or the month first.

    Times go by their own clock, unless by `utc`.
    """

    pattern: str | None = None
    day_first: bool | None = None
    utc: bool = False


def parse_date(text: str, form: DateFormat) -> datetime:
    """Raises `ValueError`, with the rest of a sentence about the text."""
    if form.pattern:
        try:
            return datetime.strptime(text.strip(), form.pattern)
        except (ValueError, OverflowError, re.error):
            raise ValueError(f"is not a date like {form.pattern}.") from None
    readings = _find_readings(text)
    if not readings:
        raise ValueError("is not a date. Write it as in 2013-06-30 or 2013-06-30 14:00, or name its format.")
    if form.day_first is not None and form.day_first not in readings:
        first = "day" if form.day_first else "month"
        raise ValueError(f"does not have the {first} first, as the others in its column do. Correct it.")
    if form.day_first is None and len(set(readings.values())) > 1:
        raise ValueError(
            "could have the day or the month first. Name the format, as in date(x, '%d/%m/%Y') or "
            "datetime(x, '%d/%m/%Y %H:%M'), or write the year first."
        )
    return next(each for order, each in readings.items() if form.day_first in (None, order))


def survey_dates(texts: Iterable[str]) -> tuple[bool | None, bool]:
    """Whether the day comes first, if one of them shows it, and whether that matters to any."""
    matters = False
    for readings in map(_find_readings, texts):
        if len(readings) == 1:
            return next(iter(readings)), True
        matters |= len(set(readings.values())) > 1
    return None, matters


def days_of(moment: datetime, utc: bool) -> float:
    """By its own clock, unless `utc` asks for that one."""
    since = moment.replace(tzinfo=None) - EPOCH - ((utc and moment.utcoffset()) or timedelta())
    return since // timedelta(microseconds=1) / MICROSECONDS_A_DAY


def days_of_stored(values: Any, utc: bool) -> Any:
    """Of Arrow's dates or timestamps. Those of a database's infinity are later than any other."""
    import pyarrow as pa

    is_date32 = pa.types.is_date32(values.type)
    ticks = values.cast(pa.int32() if is_date32 else pa.int64()).fill_null(0).to_numpy()
    unit = "D" if is_date32 else getattr(values.type, "unit", "ms")
    ticks, unit = (ticks // 1000, "us") if unit == "ns" else (ticks, unit)
    microseconds = ticks * (MICROSECONDS_A_DAY / TICKS_A_DAY[unit])
    if getattr(values.type, "tz", None) and not utc:
        microseconds = microseconds + 1e6 * utc_offsets(values)
    return np.where(values.is_valid(), microseconds / MICROSECONDS_A_DAY, np.nan)


def utc_offsets(values: Any) -> Any:
    """In seconds, of Arrow's timestamps in a zone."""
    import pyarrow as pa
    import pyarrow.compute as pc

    instants = values.cast(pa.int64()).fill_null(0).to_numpy()
    a_second = TICKS_A_DAY[values.type.unit] // TICKS_A_DAY["s"]
    offsets = (pc.local_timestamp(values).cast(pa.int64()).fill_null(0).to_numpy() - instants) // a_second
    seconds = instants // a_second
    is_late = (seconds > _END_OF_RULES // 10**6) & (seconds < (datetime.max - EPOCH).total_seconds() - 1e5)
    if is_late.any() and values.type.tz[0] not in "+-":
        zone = ZoneInfo(values.type.tz)
        quarters, places = np.unique(seconds[is_late] * 10**6 // _QUARTER_HOUR, return_inverse=True)
        moments = (EPOCH.replace(tzinfo=UTC) + timedelta(minutes=15 * each) for each in quarters.tolist())
        found = [each.astimezone(zone).utcoffset() or timedelta() for each in moments]
        offsets[is_late] = np.array([each.total_seconds() for each in found])[places]
    return offsets


def _find_readings(text: str) -> dict[bool, datetime]:
    """What it means with the day first, under True, and with the month first, where it is a date so."""
    with suppress(ValueError):
        return dict.fromkeys((True, False), datetime.fromisoformat(text.strip()))
    time = _TIME.search(text)
    rest = f"{text[: time.start()]} {text[time.end() :]}" if time else text
    numbers, months, weekdays = list[str](), list[int](), list[int]()
    for number, word in _WORDS.findall(rest.lower()):
        if number:
            numbers.append(number)
        elif month := _find_name(word, _MONTHS):
            months.append(month)
        elif weekday := _find_name(word, _WEEKDAYS):
            weekdays.append(weekday)
        elif word not in ("at", "of"):
            return {}
    readings = {}
    for day_first, date in _arrange(numbers, months, rest).items():
        with suppress(ValueError, OverflowError):
            moment = _add_time(datetime(*date), time) if time else datetime(*date)
            if weekdays in ([], [moment.isoweekday()]):
                readings[day_first] = moment
    return readings


def _find_name(word: str, names: list[str]) -> int | None:
    return next((at for at, name in enumerate(names, 1) if len(word) > 2 and name.startswith(word)), None)


def _arrange(numbers: list[str], months: list[int], text: str) -> dict[bool, tuple[int, int, int]]:
    """The year, the month and the day, with the day first and with the month first."""
    sizes = "".join("y" if len(each) == 4 else "n" if len(each) < 3 else "?" for each in numbers)
    if sizes.count("y") != 1 or "?" in sizes or months[1:] or re.fullmatch(r"\s*[-+]?\d*[.,]\d*\s*", text):
        return {}
    year = int(numbers[sizes.index("y")])
    others = [*months, *(int(each) for each in numbers if len(each) < 3)]
    if months or sizes in ("y", "yn", "ny", "ynn"):
        month, day = [*others, 1, 1][:2]
        return {} if others[2:] else dict.fromkeys((True, False), (year, month, day))
    if sizes != "nny":
        return {}
    day_first = (year, others[1], others[0])
    # Nobody puts the month first between points.
    return {True: day_first, False: day_first if re.search(r"\d\.", text) else (year, others[0], others[1])}


def _add_time(day: datetime, time: re.Match[str]) -> datetime:
    hour = int(time["hour"])
    if time["half"]:
        if hour > 12:
            raise ValueError
        hour = hour % 12 + 12 * (time["half"].lower() == "p")
    zone = UTC if time["utc"] else None
    if time["sign"]:
        offset = timedelta(hours=int(time["hours"]), minutes=int(time["minutes"] or 0))
        zone = timezone(-offset if time["sign"] == "-" else offset)
    return day.replace(
        hour=hour,
        minute=int(time["minute"] or 0),
        second=int(time["second"] or 0),
        microsecond=int((time["fraction"] or "").ljust(6, "0")[:6]),
        tzinfo=zone,
    )


def _calendar(unit: str, within: str | None, first: int) -> Callable[[Any], Any]:
    def part(days: Any) -> Any:
        whole = np.floor(np.nan_to_num(days)).astype(np.int64).astype("M8[D]")
        counted = whole.astype(f"M8[{unit}]")
        counted = counted - whole.astype(f"M8[{within}]") if within else counted
        return counted.astype(np.int64) + first + 0 * days

    return part


def _duration(microseconds: float, days: Any) -> Any:
    """In a unit of that length, less the rounding of a date in days."""
    return np.round(days * MICROSECONDS_A_DAY) / microseconds


def _hour(days: Any) -> Any:
    # Centuries from 1970, a date in days is rounded by more than a microsecond.
    return np.floor(24 * (days % 1 + np.spacing(abs(days)))).clip(max=23)


def _weekday(days: Any) -> Any:
    """Monday is 0."""
    return (np.floor(days) + 3) % 7


CALENDAR = {
    "year": _calendar("Y", None, 1970),
    "month": _calendar("M", "Y", 1),
    "day": _calendar("D", "M", 1),
    "hour": _hour,
    "weekday": _weekday,
}
DURATIONS = {
    name: partial(_duration, size)
    for name, size in {"days": MICROSECONDS_A_DAY, "hours": 3600e6, "minutes": 60e6, "seconds": 1e6}.items()
}
