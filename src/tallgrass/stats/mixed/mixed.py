"""The operation `mixed`."""

from functools import partial
from typing import Any, Literal, Unpack

import numpy as np
from scipy import special

from tallgrass.data.read import Data, Missing, read
from tallgrass.data.table import Table
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Cost, Plan, TallOptionsBesideMissing
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.summarize import estimate_summary_cost
from tallgrass.stats.mixed import inference
from tallgrass.stats.mixed.formula import MixedFormula, RandomTerms, find_layout, parse_mixed
from tallgrass.stats.mixed.inference import Uncertainty, VarianceComponents
from tallgrass.stats.mixed.likelihood import ProfiledLikelihood
from tallgrass.stats.mixed.result import Mixed, MixedModel
from tallgrass.stats.mixed.search import State, search
from tallgrass.stats.mixed.sums import CrossProducts, sum_levels
from tallgrass.stats.regression.groups import GroupSums
from tallgrass.stats.regression.inference import find_criteria
from tallgrass.stats.regression.model import Effect
from tallgrass.stats.regression.observations import check_columns
from tallgrass.stats.regression.roles import Roles, assign_parts

# Of the effects beside the main grouping's, whose square an exact fit factors.
_USUAL_MOST, _MOST = 2000, 8000
# Each pair of them that a main level has is a product.
_MOST_PRODUCTS = 1e9
_FIRST_PROBES, _MOST_PROBES, _MOST_PROBE_SHARE = 16, 2048, 0.1


@operation
def mixed(
    data: Data,
    formula: str,
    reml: bool = True,
    weights: str | Data = None,
    *,
    missing: Missing = "error",
    method: Literal["auto", "exact", "iterative"] = "auto",
    family: str = "gaussian",
    seed: int = 0,
    **job: Unpack[TallOptionsBesideMissing],
) -> Plan[Mixed]:
    """Fit a linear mixed model, with random intercepts and slopes that are nested or crossed.

    Args:
        data: The table.
        formula: As in lme4, such as "y ~ x + (1 + x | worker) + (1 | firm/plant)". With || in place of the
            bar, a term's effects are independent.
        reml: Maximise the restricted likelihood. To compare fixed effects by their likelihoods, turn it off.
        weights: Inverse variances of the noise: a column's name, or data.
        missing: Whether a missing or infinite value in a column used is an error, or drops its row.
        method: "exact" factors the equations of all but the largest grouping. "iterative" solves them by
            conjugate gradients, with random probes. "auto" is exact where that is cheap.
        family: The distribution of the response. Only "gaussian" is fitted.
        seed: The seed of the probes.
    """
    if str(family).lower() != "gaussian":
        raise InputError(
            f"mixed fits only a Gaussian response, not {family!r:.40}. Use glm with the groups after a bar, "
            "as fixed effects, or sample a Bambi model."
        )
    source = read(data)
    parsed = parse_mixed(formula, source, weights)
    table, roles, _ = assign_parts(source, parsed.to_parts(), True, missing, None, weights)
    check_columns(table, roles)
    arguments = {"formula": parsed, "roles": roles, "family": "gaussian"}
    return Plan(partial(_fit, parsed, roles, reml, method), [table], cost=_estimate_cost, arguments=arguments)


def _estimate_cost(table: Table) -> Cost:
    """As if the groupings had a level for every twenty rows."""
    cost, levels = estimate_summary_cost(table), 8 * min(table.rows // 20, 2 * 10**6) * (table.width + 2)
    return cost.more(2, 4)._replace(
        memory=cost.memory + 4 * levels,
        held=8 * levels + 14 * min(2 * table.rows, 1 << 25),
        stored=cost.stored + levels,
        row=8,
        libraries=130_000_000,
        files=30,
    )


def _fit(formula: MixedFormula, roles: Roles, reml: bool, method: str, run: Run, table: Table) -> Mixed:
    with sum_levels(run, table, find_layout(run, table, roles, formula)) as sums:
        likelihood, probes = ProfiledLikelihood(run, sums, reml), _count_first_probes(sums, method)
        starts, iterations = likelihood.list_starts(), 0
        while True:
            end = search(run, likelihood, starts, probes)
            known = inference.find_uncertainty(run, likelihood, end)
            components = inference.find_components(likelihood, end, known)
            share, iterations = inference.find_probe_share(components), iterations + end.iterations
            if not (share > _MOST_PROBE_SHARE and probes < _MOST_PROBES and end.has_converged):
                break
            needed = 1.5 * probes * (share / _MOST_PROBE_SHARE) ** 2
            starts, probes = [end.point.theta], int(min(_MOST_PROBES, 16 * np.ceil(needed / 16)))
    white, problems = sums.whitening, _find_problems(end, known, share)
    log_likelihood = -(end.point.deviances.mean() + likelihood.find_constant()) / 2
    criteria = find_criteria(log_likelihood, white.fixed.rank + len(end.point.theta) + 1, white.rows)
    model = _make_model(likelihood, end)
    return Mixed(
        **_test_terms(model, inference.find_satterthwaite(likelihood, end, known)),
        sigma=float(np.sqrt(components[-1].covariance[0, 0])),
        nobs=white.rows,
        dropped=table.rows - white.rows,
        levels=dict(zip(white.layout.names, map(len, sums.levels.counts), strict=True)),
        reml=reml,
        log_likelihood=float(log_likelihood),
        aic=float(criteria["aic"]),
        bic=float(criteria["bic"]),
        singular=bool(known.singular_blocks),
        method="iterative" if probes else "exact",
        iterations=iterations,
        converged=not problems,
        model=model,
        _components=components,
        probes=probes,
        log_likelihood_error=known.deviance_error / 2,
        notes=_name_singular(white.layout, sums.levels.order, known, components),
        problems=problems,
    )


def _count_first_probes(sums: CrossProducts, method: str) -> int:
    size = sum(each.shape[0] * each.shape[1] for each in sums.grams[1:])
    if method == "exact" and size > _MOST:
        raise InputError(
            f"Beside the largest grouping there are {size:,} random effects; the exact method's limit is "
            f'{_MOST:,}. Pass method="iterative".'
        )
    shared = sums.levels.counts[sums.levels.order[0]] * sum(each.shape[1] for each in sums.grams[1:])
    products = np.sum(np.minimum(shared, size) ** 2.0)
    is_cheap = size <= _USUAL_MOST and products <= max(_MOST_PRODUCTS, 100 * sums.whitening.rows)
    return 0 if not size or method == "exact" or (method == "auto" and is_cheap) else _FIRST_PROBES


def _make_model(likelihood: ProfiledLikelihood, end: State) -> MixedModel:
    white, levels, point = likelihood.sums.whitening, likelihood.sums.levels, end.point
    fit = white.fixed.select(0)
    level, along = np.split(white.unit * point.coef, [len(fit.level)])
    offset = np.append(fit.offset[:-1], fit.offset[-1] + fit.level @ level)
    effects = {
        at: Effect(
            white.layout.groupings[at],
            GroupSums(levels.tallies[at].keys, own @ white.find_loadings(at).T),
            levels.tallies[at].labels,
        )
        for at, own in zip(levels.order, point.effects, strict=True)
    }
    fit = fit._replace(offset=offset, slopes=fit.slopes + fit.whitening @ along)
    return MixedModel(white.layout, fit, [effects[at] for at in sorted(effects)])


def _test_terms(model: MixedModel, errors: inference.Satterthwaite) -> dict[str, Any]:
    fit, names = model.fit, model.layout.fixed.name(model.layout.observations.design)
    is_kept = np.isin(np.arange(-len(fit.level), len(fit.slopes)), [-1, *fit.kept])
    coef, df = np.where(is_kept, fit.coefficients, np.nan), errors.find_df(np.eye(len(names)))
    stderr = np.sqrt(((errors.loadings @ errors.covariance) * errors.loadings).sum(axis=1)) + 0 * coef
    return {
        "names": names,
        "coef": coef,
        "stderr": stderr,
        "df": df,
        "tvalues": coef / stderr,
        "pvalues": 2 * special.stdtr(df, -np.abs(coef / stderr)),
        "aliased": [name for name, kept in zip(names, is_kept, strict=True) if not kept],
        "_errors": errors,
    }


def _find_problems(end: State, known: Uncertainty, probe_share: float) -> list[str]:
    checks = {
        f"The search ended while the deviance could still fall by {end.gain:.1e}. Fit fewer random terms.": (
            end.has_converged
        ),
        "Conjugate gradients did not reach the levels' effects. Fit fewer groupings.": end.point.is_solved,
        "The data don't determine every variance, as when two groupings are the same, or one is among the "
        "fixed effects too. Leave out a random term.": known.is_identified,
        f"The probes still add {probe_share:.2f} of a variance's standard error. Fit fewer random terms, or "
        'pass method="exact".': probe_share <= _MOST_PROBE_SHARE,
    }
    return [problem for problem, holds in checks.items() if not holds]


def _name_singular(
    layout: RandomTerms, order: list[int], known: Uncertainty, components: list[VarianceComponents]
) -> list[str]:
    notes, blocks = [], [(at, block) for at in order for block in layout.blocks[at]]
    for at, block in (blocks[each] for each in known.singular_blocks):
        terms, group = block.name(layout.observations.design), layout.names[at]
        places = list(map(layout.name_terms(at).index, terms))
        if not components[at].covariance[places, places].any():
            notes.append(f"The variance of {' and '.join(terms)} by {group} is 0.")
        elif len(terms) == 2 and np.isfinite(sign := components[at].find_correlations()[*places]):
            notes.append(f"The correlation of {' and '.join(terms)} by {group} is {sign:.0f}.")
        else:
            notes.append(f"Some combination of {', '.join(terms)} has no variance by {group}.")
    return notes
