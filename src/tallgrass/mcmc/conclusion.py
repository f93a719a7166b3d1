"""From stored draws, however they were made, to their summary and verdict."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tallgrass.engine.results import ChunkedArray
from tallgrass.engine.run import Run
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics.summary import DrawSummary, summarize_draws
from tallgrass.mcmc.diagnostics.tiles import count_above, count_events
from tallgrass.mcmc.diagnostics.verdict import Circumstances, passing_problems, problems_in_steps
from tallgrass.mcmc.layout import DRAW_DIMS, POSTERIOR, STATS
from tallgrass.mcmc.samples import Samples, in_group, labels_of


class Verdict(NamedTuple):
    """More draws may cure the `passing` problems, seldom the `lasting` ones, and never the warm-up's."""

    summary: DrawSummary
    events: Counter[str]
    lasting: list[str]
    passing: list[str]
    of_warm_up: Sequence[str] = ()

    @property
    def problems(self) -> list[str]:
        return [*self.of_warm_up, *self.lasting, *self.passing]

    def with_nan_place(self, sighting: str | None, seen: Circumstances) -> "Verdict":
        counts = (
            self.events["diverging"],
            self.events["nan_density"],
            len(self.summary.moves) * self.summary.draws,
        )
        return self._replace(lasting=problems_in_steps(*counts, seen, sighting))


def judge(
    run: Run,
    arrays: Mapping[str, ChunkedArray],
    seen: Circumstances,
    superchains: bool,
    coords: Mapping[str, Array] = {},
    names: list[str] | None = None,
    with_lp: bool = False,
) -> Verdict:
    """`superchains` says that the chains began in groups that shared a start.

    `with_lp` judges the log density too, which speaks for the unknowns that were not stored.
    """
    posterior, stats = in_group(arrays, POSTERIOR), in_group(arrays, STATS)
    events = count_events(run, stats)
    summary = summarize_draws(run, posterior, superchains)._replace(
        names=names or labels_of(posterior, coords)
    )
    rhat, ess = (np.nan_to_num(summary.columns[name]) for name in ("rhat", "ess_bulk"))
    run.report(("draw", summary.draws), rhat=rhat.max(), ess=ess.min(), divergences=events["diverging"])
    above = seen.peak and count_above(run, stats["lp"], seen.peak[0]) / math.prod(stats["lp"].spec.shape)
    of_lp = partial(summarize_draws, run, {"lp": stats["lp"]}, superchains) if with_lp or seen.peak else None
    passing = passing_problems(summary, events["round_trips"], seen, above, of_lp)
    return Verdict(summary, events, [], passing, seen.problems).with_nan_place(None, seen)


def conclude(
    run: Run,
    arrays: dict[str, ChunkedArray],
    verdict: Verdict,
    kernel: str,
    warmup: int,
    *,
    coords: Mapping[str, Array] = {},
    names: list[str] | None = None,
    prior: str | None = None,
    gradients: int | None = None,
    tuning: Any = None,
) -> Samples:
    """`names` label the scalars."""
    posterior = in_group(arrays, POSTERIOR)
    chains, draws = next(iter(posterior.values())).spec.shape[:2]
    summary, events, problems = verdict.summary, verdict.events, verdict.problems
    return Samples(
        kernel=kernel,
        chains=chains,
        draws=draws,
        warmup=warmup,
        divergences=events["diverging"],
        nan_rejections=events["nan_density"],
        round_trips=events["round_trips"] if kernel == "tempering" else None,
        prior=prior,
        converged=not problems,
        problems=problems,
        names=np.array(names or labels_of(posterior, {})),
        **summary.columns,
        _arrays=arrays | _coordinates(run, arrays, coords),
        gradients=gradients,
        _tuning=tuning,
    )


def _coordinates(
    run: Run, arrays: Mapping[str, ChunkedArray], coords: Mapping[str, Array]
) -> dict[str, ChunkedArray]:
    """In each group, an array of labels for each dimension that has them."""
    labels = {
        f"{path.partition('/')[0]}/{dim}": ((dim,), np.arange(size) if dim in DRAW_DIMS else coords[dim])
        for path, each in arrays.items()
        for dim, size in zip(each.spec.dims, each.spec.shape, strict=True)
        if dim in coords or dim in DRAW_DIMS
    }
    return run.write_arrays({path: each for path, each in labels.items() if path not in arrays})
