"""Text as the level of a category. Its code is a hash of it, which needs no pass to learn a dictionary.

A code has 61 bits, so that among a million values two are the same with a chance of 2e-7.
"""

import re
import unicodedata
from collections.abc import Iterable
from datetime import UTC, datetime

import numpy as np
import xxhash
from numpy.typing import NDArray

_ISO_TIME = re.compile(r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d)?)(\.\d+)?(Z|[+-]\d\d(?::?\d\d)?)?", re.ASCII)


def spell_level(text: str) -> str:
    """The one spelling of all that stand for the same value. A time in a zone is spelled in UTC."""
    text = unicodedata.normalize("NFC", text.strip(" \t\r\n"))
    if not (match := _ISO_TIME.fullmatch(text)):
        return text
    try:
        moment = datetime.fromisoformat(match[1] + (match[3] or ""))
        clock = (moment.astimezone(UTC) if match[3] else moment).replace(tzinfo=None).isoformat(" ")
    except (ValueError, OverflowError):
        return text
    clock += (match[2] or "").rstrip("0").rstrip(".")
    return f"{clock}+00:00" if match[3] else clock.removesuffix(" 00:00:00")


def codes_of(texts: Iterable[str]) -> NDArray[np.float64]:
    """Floats from 2^-255 to 2^257, whose squares are finite."""
    hashes = np.array([xxhash.xxh3_64_intdigest(text.encode()) for text in texts], np.uint64)
    return ((hashes >> np.uint64(3)) + np.uint64(768 << 52)).view(np.float64)


def fold_case(text: str) -> str:
    """Without what differs between typists: the case and the width of letters."""
    return unicodedata.normalize("NFKC", text).casefold()
