"""Closed-form inequalities of high-dimensional probability."""

import math

from tallgrass.errors import InputError

__all__ = ["jl_dimension"]


def jl_dimension(n: int, eps: float) -> int:
    """The dimension to which n points can be projected with every squared distance kept within 1 ± eps.

    k = ⌈4 ln n / (eps²/2 - eps³/3)⌉. Under a Gaussian projection to k dimensions, each pair leaves
    that range with probability at most 2 / n². (Dasgupta and Gupta, "An elementary proof of a theorem
    of Johnson and Lindenstrauss", 2003.)
    """
    if not n >= 1:
        raise InputError(f"n is the number of points and must be at least 1, not {n!r}.")
    if not 0 < eps < 1:
        raise InputError(f"eps must lie strictly between 0 and 1, not {eps!r}.")
    return max(1, math.ceil(4 * math.log(n) / (eps**2 / 2 - eps**3 / 3)))
