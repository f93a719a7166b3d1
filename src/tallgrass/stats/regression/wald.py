"""Wald's test of linear constraints on the coefficients."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tallgrass.data.expressions.parsing import parse_expression
from tallgrass.errors import InputError
from tallgrass.linalg.core.small import Floats, nonzero
from tallgrass.stats.regression.inference import f_pvalue, f_statistic
from tallgrass.streams import stream

_MOST_CHARACTERS = 100_000


@dataclass(frozen=True)
class WaldTest:
    """`statistic` is F on `df` and `df_denom` degrees of freedom or, where that is None, chi-squared on
    `df`."""

    statistic: float
    df: int
    df_denom: float | None
    pvalue: float


def wald_test(
    text: str,
    names: list[str],
    coef: Floats,
    covariance: Floats,
    find_df: Callable[[Floats], float],
    rounding: Floats,
) -> WaldTest:
    """A constraint's variance is 0 if it is under that by the covariance `rounding`.

    `find_df` gives the denominator's degrees of freedom for a matrix of constraints.
    """
    whole, values = _constraints(text, names)
    used = whole.any(axis=0)
    for at in np.flatnonzero(used & np.isnan(coef))[:1]:
        raise InputError(f"{names[at]} is aliased, so it has no coefficient to test.")
    matrix = whole[:, used]
    rank = np.linalg.matrix_rank(matrix) if used.any() else 0
    if (
        not rank
        or np.linalg.matrix_rank(np.column_stack([matrix, values / (np.abs(values).max() or 1)])) > rank
    ):
        raise InputError(f"The constraints {text!r:.200} contradict one another, or name no coefficient.")
    spread = matrix @ covariance[np.ix_(used, used)] @ matrix.T
    if (np.diag(spread) < np.diag(matrix @ rounding[np.ix_(used, used)] @ matrix.T)).any():
        raise InputError(
            f"{text!r:.200} has a robust variance of 0, so it can't be tested. Choose another cov."
        )
    sizes = nonzero(np.sqrt(np.abs(np.diag(spread))))
    statistic, df = f_statistic((matrix @ coef[used] - values) / sizes, spread / np.outer(sizes, sizes))
    if df < rank:
        raise InputError(
            f"The covariance can test only {df} of these {rank} constraints together, most often for want of "
            "clusters. Test fewer."
        )
    pvalue = f_pvalue(statistic, df, tested := find_df(whole))
    return (
        WaldTest(statistic * df, df, None, pvalue)
        if tested == np.inf
        else WaldTest(statistic, df, tested, pvalue)
    )


def _constraints(text: str, names: list[str]) -> tuple[Floats, Floats]:
    """Each side is an expression of stand-ins, since names such as C(a)[T.b] are no words in one."""
    if not isinstance(text, str) or len(text) > _MOST_CHARACTERS:
        raise InputError(
            f'Give the constraints as text of up to {_MOST_CHARACTERS:,} characters: "a = b, c = 0".'
        )
    spelled = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    plain = re.sub(
        rf"(?<![\w.])`?({spelled})`?(?![\w.(\[:])", lambda found: f"term_{names.index(found[1])}_", text
    )
    # At 0, at each unit vector, and at a point that shows whether it is linear.
    some = stream(0, "linear").standard_normal(len(names))
    points = {
        f"term_{at}_": np.r_[0, np.arange(len(names)) == at, some[at]]
        for at in range(len(names))
        if f"term_{at}_" in plain
    }
    rows = []
    with suppress(InputError, KeyError), np.errstate(all="ignore"):
        for sides in (re.split("==?", each) for each in plain.split(",")):
            values = [
                parse_expression(side).evaluate(points.__getitem__, {})
                for side in (*sides, "0")[: max(2, len(sides))]
            ]
            rows += [[np.zeros(len(names) + 2) + side for side in pair] for pair in pairwise(values)]
        # Each side by itself, or a large constant would swallow the other's factors.
        left, right = np.array(rows).swapaxes(0, 1)
        constants, changes = (
            left[:, 0] - right[:, 0],
            (left[:, 1:] - left[:, :1]) - (right[:, 1:] - right[:, :1]),
        )
        matrix, elsewhere = np.hsplit(changes, [-1])
        if np.allclose(matrix @ some, elsewhere[:, 0]):
            return matrix, -constants
    raise InputError(
        f'The constraints {text!r:.200} can\'t be read. Write linear ones, as in "a = b, 2 * c = 1", '
        f"of these terms: {', '.join(names[:30])}{', ...' * (len(names) > 30)}."
    )
