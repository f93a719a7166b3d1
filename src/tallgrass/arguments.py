"""Checks of the numbers that many functions take."""

import math
import sys
from numbers import Integral, Real

from tallgrass.errors import InputError


def whole_number(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def check_not_negative(name: str, value: object) -> None:
    if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise InputError(f"{name} must be a number, 0 or more, not {value!r}.")


def check_alpha(alpha: float) -> float:
    if not 0 < alpha < 1:
        raise InputError(f"alpha must lie strictly between 0 and 1, not {alpha!r}.")
    return alpha


def require_function(name: str, function: object) -> None:
    if not callable(function):
        raise InputError(f"{name} must be a function, not {function!r:.60}.")


def is_a(value: object, module: str, *classes: str) -> bool:
    """Without importing the module: no instance can exist unless it is loaded."""
    names = getattr(sys.modules.get(module), "__dict__", {})
    return any(isinstance(value, names[name]) for name in classes if name in names)
