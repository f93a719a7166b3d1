"""Moments and lengths of time, as people read them."""

from datetime import datetime


def clock(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def roughly(seconds: float) -> str:
    """For an estimate."""
    if seconds < 90:
        return f"about {max(5, 5 * round(seconds / 5))} s"
    return f"about {seconds / 60:.0f} min" if seconds < 5400 else f"about {seconds / 3600:.1f} h"


def moment(since_1970: float) -> str:
    """In this machine's time zone."""
    return datetime.fromtimestamp(since_1970).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
