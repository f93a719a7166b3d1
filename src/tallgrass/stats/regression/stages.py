"""Least squares in one stage or two, from the summary of all the columns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from tallgrass.errors import InputError
from tallgrass.linalg.core.rank import find_independent_columns
from tallgrass.linalg.core.small import Floats, upper_factor
from tallgrass.linalg.core.summary import Summary
from tallgrass.stats.formula.parts import CONTROL, ENDOGENOUS, INSTRUMENT, RESPONSE
from tallgrass.stats.regression.linear_fit import LinearFit, choose_factor, solve


class Stages(NamedTuple):
    """The `fit` is of the `regressors` among the columns. The rest are maps of the centred columns.

    `white` gives the regressors as the instruments predict them, where XᵀX is the identity, and `excluded`
    the same of what the instruments add to the controls. `to_residuals` gives those of each response, and
    then of each first stage. `strengths` has those stages' coefficients on `excluded`.
    """

    fit: LinearFit
    regressors: list[int]
    white: Floats
    excluded: Floats
    to_residuals: Floats
    strengths: Floats
    first_rank: int = 0

    @classmethod
    def of_fit(cls, fit: LinearFit) -> "Stages":
        """Without instruments."""
        width, responses = fit.slopes.shape
        white = np.vstack([fit.whitening, np.zeros((responses, len(fit.kept)))])
        return cls(fit, list(range(width)), white, white[:, :0], fit.to_residuals, np.zeros((0, 0)))

    @property
    def sizes(self) -> list[int]:
        """How many coefficients are tested, for each response and then for each first stage."""
        excluded, endogenous = self.strengths.shape
        return [self.fit.rank] * self.fit.slopes.shape[1] + [excluded] * endogenous


def solve_stages(
    summary: Summary,
    intercept: bool,
    norms: Floats,
    sort_keys: Any,
    kinds: Sequence[str],
    names: Sequence[str],
    ridge: float,
) -> Stages:
    """`kinds` says what each column is."""
    controls, endogenous, instruments, responses = (
        [at for at, each in enumerate(kinds) if each == kind]
        for kind in (CONTROL, ENDOGENOUS, INSTRUMENT, RESPONSE)
    )
    if not (endogenous or instruments):
        return Stages.of_fit(solve(summary, intercept, ridge, norms, sort_keys, len(responses)))
    r, identity, regressors = choose_factor(summary, intercept), np.eye(len(norms)), controls + endogenous

    def find_independent(columns: list[int]) -> list[int]:
        return [
            columns[at] for at in find_independent_columns(r[:, columns], norms[columns], sort_keys[columns])
        ]

    used, wanted = find_independent(controls + instruments), find_independent(regressors)
    exogenous, count = sum(at in controls for at in used), len(wanted)
    q, triangle = np.linalg.qr(r[:, used])
    basis = identity[:, used] @ solve_triangular(triangle, np.eye(len(used)))
    predicted = identity.copy()
    predicted[:, endogenous] = basis @ (q.T @ r[:, endogenous]) * np.isin(endogenous, wanted)
    own = regressors + responses
    origin, offset = (each[own] * intercept for each in (summary.origin, summary.offset))
    second = Summary(summary.rows, origin, offset, upper_factor(r @ predicted[:, own]))
    fit = solve(second, intercept, 0.0, norms[own], sort_keys[regressors], len(responses))
    if len(fit.kept) < count:
        raise InputError(
            f"{', '.join(names[at] for at in endogenous)} can't be told from "
            f"{', '.join(names[at] for at in instruments)}: beside the controls and the effects, there are "
            f"{len(used) - exogenous} independent instruments for {count - exogenous} regressors, or they "
            "don't move them apart. Add instruments."
        )
    return Stages(
        fit,
        regressors,
        predicted[:, regressors] @ fit.whitening,
        basis[:, exogenous:],
        np.hstack([identity[:, own] @ fit.to_residuals, (identity - predicted)[:, endogenous]]),
        q[:, exogenous:].T @ r[:, endogenous],
        len(used) + intercept,
    )
