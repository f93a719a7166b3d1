"""A Gaussian fitted to rows, from their summary."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tallgrass.data.table import Table
from tallgrass.engine.cost import costs
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.arguments import given_names, whole_number
from tallgrass.linalg.core.rank import RANK_CUTOFF, plainly_regular
from tallgrass.linalg.core.small import Floats, column_norms, nonzero, pad_rows, upper_factor
from tallgrass.linalg.core.summarize import summarize, summary_cost
from tallgrass.linalg.core.summary import Summary
from tallgrass.stats.gaussian.distribution import Gaussian, NormalInverseWishart, from_root
from tallgrass.stats.priors import positive_entry, read_prior, root_entry, vector_entry


@costs(summary_cost)
def fit_gaussian(
    run: Run, table: Table, *, covariance: str, ddof: int, prior: Mapping[str, Any] | None
) -> Gaussian:
    """With a prior, the joint mode of the posterior (Murphy 2012, section 4.6.3)."""
    prior = read_prior(prior, required=("mean", "kappa", "dof", "scale"))
    if whole_number("ddof", ddof, 0) and prior is not None:
        raise InputError("A fit with a prior is the posterior's mode, which has no ddof. Leave it out.")
    if prior is not None and covariance != "full":
        raise InputError('The normal-inverse-Wishart prior is for covariance="full".')
    known = prior and (
        vector_entry(prior, "mean", table.columns),
        positive_entry(prior, "kappa"),
        positive_entry(prior, "dof", table.width - 1),
        root_entry(prior, "scale", table.columns),
    )
    summary = summarize(run, table)
    rows, mean, root, parameters = summary.rows, summary.mean, _without_rounding(summary), None
    if rows <= ddof:
        raise InputError(f"{table.label} has {rows} rows, too few for ddof={ddof}.")
    if known:
        centre, kappa, dof, scale_root = known
        gap = np.sqrt(kappa * rows / (kappa + rows)) * (mean - centre)
        root, mean = (
            upper_factor(np.vstack([root, scale_root.T, gap])),
            mean + (centre - mean) * kappa / (kappa + rows),
        )
        parameters = NormalInverseWishart(mean, kappa + rows, dof + rows, root.T @ root)
        root = root / np.sqrt(dof + rows + table.width + 2)
    elif covariance == "full":
        root = root / np.sqrt(rows - ddof)
    else:
        variances = column_norms(root) ** 2 / (rows - ddof)
        root = np.diag(
            np.sqrt(variances if covariance == "diagonal" else np.full(table.width, variances.mean()))
        )
    fitted = from_root(
        mean, root, columns=given_names(table), rows=rows, dropped=table.rows - rows, parameters=parameters
    )
    support = fitted._support
    squares = np.sum((summary.r @ support.whitening) ** 2) + rows * np.sum(
        ((summary.mean - mean) @ support.whitening) ** 2
    )
    return replace(fitted, log_likelihood=float(rows * support.logpdf(mean[None])[0] - squares / 2))


def _without_rounding(summary: Summary) -> Floats:
    """R, less any direction that is small enough beside the uncentred columns to be their rounding."""
    scales = nonzero(summary.norms())
    if plainly_regular(summary.r / scales):
        return summary.r
    _, s, vt = np.linalg.svd(pad_rows(summary.r, 1) / scales, full_matrices=False)
    if s[-1] > RANK_CUTOFF / 100:
        return summary.r
    kept = s > RANK_CUTOFF / 100
    root = s[kept, None] * vt[kept]
    return np.asarray(np.where(column_norms(root) > RANK_CUTOFF / 100, root, 0) * scales)
