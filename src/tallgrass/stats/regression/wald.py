"""Wald's test of linear constraints on the coefficients."""

import re
from dataclasses import dataclass

import numpy as np

from tallgrass.errors import InputError
from tallgrass.linalg.core.small import Floats, nonzero
from tallgrass.stats.regression.inference import f_pvalue, f_statistic

_MOST_CHARACTERS = 100_000


@dataclass(frozen=True)
class WaldTest:
    """`statistic` is F on `df` and `df_denom` degrees of freedom or, where that is None, chi-squared on
    `df`."""

    statistic: float
    df: int
    df_denom: float | None
    pvalue: float


def wald_test(text: str, names: list[str], coef: Floats, covariance: Floats, tested: float) -> WaldTest:
    matrix, values = _constraints(text, names)
    used = matrix.any(axis=0)
    for at in np.flatnonzero(used & np.isnan(coef))[:1]:
        raise InputError(f"{names[at]} is aliased, so it has no coefficient to test.")
    matrix = matrix[:, used]
    if (
        np.linalg.matrix_rank(np.column_stack([matrix, values])) > np.linalg.matrix_rank(matrix)
        or not used.any()
    ):
        raise InputError(f"The constraints {text!r:.200} contradict one another, or name no coefficient.")
    spread = matrix @ covariance[np.ix_(used, used)] @ matrix.T
    sizes = nonzero(np.sqrt(np.abs(np.diag(spread))))
    statistic, df = f_statistic((matrix @ coef[used] - values) / sizes, spread / np.outer(sizes, sizes))
    pvalue = f_pvalue(statistic, df, tested)
    return (
        WaldTest(statistic * df, df, None, pvalue)
        if tested == np.inf
        else WaldTest(statistic, df, tested, pvalue)
    )


def _constraints(text: str, names: list[str]) -> tuple[Floats, Floats]:
    """formulaic sees stand-ins, since names such as C(a)[T.b] are no words to it."""
    from formulaic.utils.constraints import LinearConstraints

    if not isinstance(text, str) or len(text) > _MOST_CHARACTERS:
        raise InputError(
            f'Give the constraints as text of up to {_MOST_CHARACTERS:,} characters: "a = b, c = 0".'
        )
    stand_ins = {name: f"term_{at}_" for at, name in enumerate(names)}
    spelled = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    plain = re.sub(rf"(?<![\w.])`?({spelled})`?(?![\w.(\[:])", lambda found: stand_ins[found[1]], text)
    try:
        found = LinearConstraints.from_spec(plain.replace("==", "="), list(stand_ins.values()))
    except Exception:  # Each kind of mistake has its own.
        raise InputError(
            f'The constraints {text!r:.200} can\'t be read. Write them as in "a = b, 2 * c = 1", of these '
            f"terms: {', '.join(names[:30])}{', ...' * (len(names) > 30)}."
        ) from None
    return np.asarray(found.constraint_matrix, float), np.asarray(found.constraint_values, float)
