"""What is kept of a fit, and the verdict on its draws. Many fits of one layout are summarised at once."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from tallgrass.engine.results import ArraySpec, ChunkedArray, record
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.mcmc.conclusion import Verdict
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics import psis, verdict
from tallgrass.mcmc.diagnostics.summary import COLUMNS, FURTHER_COLUMNS, DrawSummary, summarize_draws
from tallgrass.mcmc.each.binding import Variant
from tallgrass.mcmc.goal import Goal
from tallgrass.mcmc.kernels.base import EVENTS, FIGURES, SUMMED, Trace
from tallgrass.mcmc.layout import DRAW_DIMS, Variable
from tallgrass.mcmc.likelihood import count_terms, evaluate_terms, find_shapes, require_terms
from tallgrass.mcmc.space import scalar_names

ESTIMATES = (*COLUMNS, *FURTHER_COLUMNS)
COUNTS = ("thin", "warmup", "divergences", "nan_rejections", "padded")
LOO_COLUMNS = ("elpd", "se", "p", "pareto_k", "unreliable")
KEPT_STATS = {"lp": "float64", "diverging": "bool"}


@record("mcmc.Brief")
class Brief(NamedTuple):
    """`estimates` has a row for each of `ESTIMATES`. The `layout` is JSON, or for a fit that failed empty."""

    layout: str
    estimates: Array
    counts: Array
    problems: str
    loo: Array = None

    @classmethod
    def of_failure(cls, problem: str) -> "Brief":
        return cls(
            "", np.zeros((len(ESTIMATES), 0)), np.zeros(len(COUNTS), np.int64), " ".join(problem.split())
        )


@record("mcmc.Fit")
class Fit(NamedTuple):
    """`draws` is (chains, draws, all the scalars and then the `KEPT_STATS`)."""

    brief: Brief
    draws: Array = None


def layout_of(variant: Variant) -> str:
    """The stored variables, and the labels along their dimensions."""
    variables = {name: variant.model.variables[name] for name in variant.names}
    used = {dim for each in variables.values() for dim in each.dims}
    coords = {dim: each.tolist() for dim, each in variant.model.coords.items() if dim in used}
    return json.dumps([variables, coords])


@lru_cache(1024)
def variables_in(layout: str) -> dict[str, Variable]:
    found = json.loads(layout)[0] if layout else {}
    return {name: Variable(tuple(shape), dtype, tuple(dims)) for name, (shape, dtype, dims) in found.items()}


def coords_in(layout: str) -> dict[str, Array]:
    return {dim: np.array(labels) for dim, labels in json.loads(layout)[1].items()} if layout else {}


def layout_around(layouts: Sequence[str]) -> str:
    """The least that holds them all."""
    variables: dict[str, Variable] = {}
    for name, each in (pair for layout in layouts for pair in variables_in(layout).items()):
        known = variables.get(name, each).shape
        if len(known) != len(each.shape):
            raise InputError(
                f'"{name}" has shape {known} for one data set and {each.shape} for another. Leave it out, '
                "with var_names."
            )
        variables[name] = variables.get(name, each)._replace(shape=tuple(map(max, known, each.shape)))
    labels = sorted(
        (pair for layout in layouts if layout for pair in json.loads(layout)[1].items()),
        key=lambda pair: len(pair[1]),
    )
    return json.dumps([variables, dict(labels)])


@lru_cache(1024)
def places_within(whole: str, layout: str) -> Array:
    """Where the scalars of a layout lie among those of one that holds it."""
    places, first = {}, 0
    for name, each in variables_in(whole).items():
        places[name] = np.arange(first, first := first + math.prod(each.shape)).reshape(each.shape)
    own = (places[name][tuple(map(slice, each.shape))].ravel() for name, each in variables_in(layout).items())
    return np.concatenate([np.zeros(0, int), *own])


def scalars_of(variables: Mapping[str, Variable]) -> list[str]:
    return [label for name, each in variables.items() for label in scalar_names(name, each.shape)]


def thin_and_join(earlier: Trace, later: Trace) -> Trace:
    """Of many fits: every other one of the earlier draws, with the events of both, and then the later
    ones."""
    is_summed = np.isin(FIGURES, SUMMED)[:, None]
    figures = earlier.figures[:, 1::2] + np.where(is_summed, earlier.figures[:, ::2], 0)
    kept = earlier.position[:, 1::2], earlier.logp[:, 1::2], figures
    return Trace(*(np.concatenate(each, axis=1) for each in zip(kept, later, strict=True)))


class Assessment(NamedTuple):
    """`draws` are as a `Fit` has them. The summary that is `judged` counts all the steps, kept or not."""

    draws: Array
    judged: Verdict
    thin: int

    def goes_on(self, goal: Goal) -> bool:
        return (
            2 * self.judged.summary.draws <= goal.limit(len(self.draws))
            and goal.find_next(self.judged) is not None
        )

    def fit(self, variant: Variant, goal: Goal, warmup: int) -> Fit:
        summary, events = self.judged.summary, self.judged.events
        problems = [*self.judged.problems, *goal.explain_miss(self.judged)]
        counts = self.thin, warmup, events["diverging"], events["nan_density"], variant.is_padded
        estimates = np.array([summary.columns[name] for name in ESTIMATES])
        loo = self._leave_out(variant) if variant.loo else None
        return Fit(
            Brief(layout_of(variant), estimates, np.array(counts, np.int64), "\n".join(problems), loo),
            self.draws,
        )

    def _leave_out(self, variant: Variant) -> Array:
        """The figures of `LOO_COLUMNS`."""
        model, rows = variant.model, self.draws.reshape(-1, self.draws.shape[2])
        require_terms(model, "loo")
        if lacking := set(model.latent) - set(variant.names):
            raise InputError(f"loo needs every unknown. Add {min(lacking)} to var_names.")
        draws, first = {}, 0
        for name in variant.names:
            shape, dtype, _ = model.variables[name]
            draws[name] = (
                rows[:, first : (first := first + math.prod(shape))].reshape(-1, *shape).astype(dtype)
            )
        terms = evaluate_terms(model, draws, count_terms(find_shapes(model, draws)))
        # Masked terms, such as those of the padding, are no observations.
        terms, ess = terms[:, terms.any(axis=0)], float(np.nanmean(self.judged.summary.mean_ess))
        elpd, shapes, lpd = psis.leave_out([terms], terms.shape[1], psis.count_kept(len(rows), ess))
        unreliable = (shapes > psis.find_reliable_shape(len(rows))).sum()
        return np.array([*psis.add_up(elpd), (lpd - elpd).sum(), shapes.max(), unreliable])


def assess(
    variant: Variant, kept: Trace, scalars: Array, thin: int, seen: verdict.Circumstances
) -> list[Assessment]:
    """`kept` has a leading axis for the fits, and `scalars` is (fits, scalars, draws, chains)."""
    names = scalars_of({name: variant.model.variables[name] for name in variant.names})
    figures = dict(zip(FIGURES, np.moveaxis(kept.figures, 2, 0), strict=True))
    draws = np.hstack([scalars, kept.logp[:, None], figures["diverging"][:, None] > 0]).transpose(0, 3, 2, 1)
    moves = (np.diff(kept.position, axis=1) != 0).any(axis=2).sum(axis=1)
    # The log density speaks for the unknowns that are not stored.
    with_lp = seen.peak or set(variant.model.latent) - set(variant.names)
    found = []
    for at, summary in enumerate(_summaries(scalars, names, moves)):
        events = Counter({name: int(figures[name][at].sum()) for name in EVENTS})
        above = None if seen.peak is None else float(np.mean(kept.logp[at] >= seen.peak[0]))
        of_lp = partial(_summary_of_lp, kept.logp[at], moves[at])
        passing = verdict.passing_problems(
            summary, events["round_trips"], seen, above, of_lp if with_lp else None
        )
        judged = Verdict(summary._replace(draws=thin * summary.draws), events, [], passing, seen.problems)
        found.append(Assessment(np.ascontiguousarray(draws[at]), judged.with_nan_place(None, seen), thin))
    return found


def _summary_of_lp(logp: Array, moves: Array) -> DrawSummary:
    return _summaries(logp[None, None], ["lp"], moves[None])[0]


def _summaries(scalars: Array, names: list[str], moves: Array) -> list[DrawSummary]:
    count, size, draws, chains = scalars.shape
    values = scalars.reshape(-1, draws, chains).T
    everything = ChunkedArray(
        ArraySpec("all", values.shape, values.shape, "float64", DRAW_DIMS), {(0, 0, 0): values}
    )
    whole = summarize_draws(Run.inline(), {"all": everything}, False, of_fits=True)
    return [
        DrawSummary(
            names,
            {name: each[own] for name, each in whole.columns.items()},
            whole.drift[own],
            whole.ranks_ess[own],
            whole.mean_ess[own],
            moves[at],
            draws,
            False,
        )
        for at in range(count)
        for own in [slice(at * size, (at + 1) * size)]
    ]
