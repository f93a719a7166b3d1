"""A Gaussian fitted to rows, from their summary."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np

from tallgrass.arguments import whole_number
from tallgrass.data.read import Data, read
from tallgrass.data.table import Table
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Cost, Plan, TallOptions
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.moments import estimate_moments_cost, moments
from tallgrass.linalg.core.rank import RANK_CUTOFF, find_cutoff_factors, is_plainly_regular
from tallgrass.linalg.core.small import Floats, column_norms, nonzero, norm, pad_rows, upper_factor
from tallgrass.linalg.core.summarize import estimate_summary_cost, require_rows, summarize
from tallgrass.linalg.core.summary import Summary
from tallgrass.stats.gaussian.diagonal import diagonal_gaussian
from tallgrass.stats.gaussian.distribution import Covariance, Gaussian, NormalInverseWishart, from_root
from tallgrass.stats.priors import positive_entry, read_prior, root_entry, vector_entry

_MOST_COLUMNS = 25_000


@operation
def fit_gaussian(
    data: Data,
    covariance: Covariance = "full",
    ddof: int = 0,
    prior: Mapping[str, Any] | None = None,
    **job: Unpack[TallOptions],
) -> Plan[Gaussian]:
    """Fit a Gaussian to the rows, in one pass.

    Args:
        data: One observation in each row.
        covariance: Its kind.
        ddof: 0 for maximum likelihood, 1 for the unbiased covariance.
        prior: A normal-inverse-Wishart prior, as a dict of mean, kappa, dof and scale, for the MAP fit.
    """
    table, given = read(data), read_prior(prior, required=("mean", "kappa", "dof", "scale"))
    if whole_number("ddof", ddof, 0) and given is not None:
        raise InputError("A fit with a prior is the posterior's mode, which has no ddof. Leave it out.")
    if given is not None and covariance != "full":
        raise InputError('The normal-inverse-Wishart prior is for covariance="full".')
    known = given and (
        vector_entry(given, "mean", table.columns),
        positive_entry(given, "kappa"),
        positive_entry(given, "dof", table.width - 1),
        root_entry(given, "scale", table.columns),
    )
    if covariance != "full":
        return Plan(partial(_independent, covariance, ddof), [table], cost=estimate_moments_cost)
    if table.width > _MOST_COLUMNS:
        raise InputError(
            f"{table.label} has {table.width:,} columns, whose covariance would take "
            f"{8 * table.width**2 / 2**30:,.1f} GiB; the limit is {_MOST_COLUMNS:,} columns. "
            'Pass covariance="diagonal", or use ppca.'
        )
    return Plan(partial(_fit, ddof, known), [table], cost=_estimate_cost)


def _estimate_cost(table: Table) -> Cost:
    """With few rows, the covariance is much larger than the factor."""
    cost, covariance = estimate_summary_cost(table), 8 * table.width**2
    return cost._replace(held=max(0, 3 * covariance - cost.memory), stored=max(cost.stored, covariance))


def _independent(covariance: str, ddof: int, run: Run, table: Table) -> Any:
    found = moments(run, table, with_gaps=False)
    rows, mean = found.rows, found.mean
    _require_enough(table, rows, ddof)
    # A spread this small beside the values is their rounding.
    spread = np.where(found.spread > RANK_CUTOFF / 100 * np.sqrt(rows) * np.abs(mean), found.spread, 0)
    spread = spread if covariance == "diagonal" else np.full(table.width, norm(spread) / np.sqrt(table.width))
    deviations = spread / np.sqrt(rows - ddof)
    used = deviations[deviations > 0]
    log_likelihood = -len(used) * (rows * np.log(2 * np.pi) + rows - ddof) / 2 - rows * np.log(used).sum()
    return diagonal_gaussian(
        mean,
        deviations,
        columns=table.given_names,
        rows=rows,
        dropped=table.rows - rows,
        log_likelihood=float(log_likelihood),
    )


def _require_enough(table: Table, rows: int, ddof: int) -> None:
    require_rows(table, rows)
    if rows <= ddof:
        raise InputError(f"{table.label} has {rows} rows, too few for ddof={ddof}.")


def _fit(ddof: int, known: Any, run: Run, table: Table) -> Gaussian:
    """With a `known` prior, the joint mode of the posterior (Murphy 2012, section 4.6.3)."""
    summary = summarize(run, table)
    rows, mean, root, parameters = summary.rows, summary.mean, _without_rounding(summary, table), None
    _require_enough(table, rows, ddof)
    if known:
        centre, kappa, dof, scale_root = known
        gap = np.sqrt(kappa * rows / (kappa + rows)) * (mean - centre)
        root, mean = (
            upper_factor(np.vstack([root, scale_root.T, gap])),
            mean + (centre - mean) * kappa / (kappa + rows),
        )
        parameters = NormalInverseWishart(mean, kappa + rows, dof + rows, root.T @ root)
        root = root / np.sqrt(dof + rows + table.width + 2)
    else:
        root = root / np.sqrt(rows - ddof)
    fitted = from_root(
        mean,
        root,
        columns=table.given_names,
        rows=rows,
        dropped=table.rows - rows,
        parameters=parameters,
        _rounding=RANK_CUTOFF * float(find_cutoff_factors(table).max()),
    )
    support = fitted._support
    squares = np.sum((summary.r @ support.whitening) ** 2) + rows * np.sum(
        ((summary.mean - mean) @ support.whitening) ** 2
    )
    return replace(fitted, log_likelihood=float(rows * support.logpdf(mean[None])[0] - squares / 2))


def _without_rounding(summary: Summary, table: Table) -> Floats:
    """R, less any direction that is small enough beside the uncentred columns to be their rounding."""
    scales = nonzero(summary.norms()) * find_cutoff_factors(table, RANK_CUTOFF / 100)
    if is_plainly_regular(summary.r / scales):
        return summary.r
    _, s, vt = np.linalg.svd(pad_rows(summary.r, 1) / scales, full_matrices=False)
    if s[-1] > RANK_CUTOFF / 100:
        return summary.r
    kept = s > RANK_CUTOFF / 100
    root = s[kept, None] * vt[kept]
    return np.asarray(np.where(column_norms(root) > RANK_CUTOFF / 100, root, 0) * scales)
