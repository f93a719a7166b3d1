"""From stored draws, however they were made, to their summary and verdict."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tallgrass.engine.arrays import write_small
from tallgrass.engine.chunked import ChunkedArray
from tallgrass.engine.run import Run
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics import verdict
from tallgrass.mcmc.diagnostics.flags import count_events
from tallgrass.mcmc.diagnostics.summary import summarise
from tallgrass.mcmc.layout import DRAW_DIMS, POSTERIOR, STATS
from tallgrass.mcmc.samples import Samples, in_group


def conclude(
    run: Run,
    arrays: dict[str, ChunkedArray],
    kernel: str,
    warmup: int,
    problems: Sequence[str],
    *,
    superchains: bool = True,
    witness: tuple[Array, Array] | None = None,
    coords: Mapping[str, Array] = {},
    names: list[str] | None = None,
    prior: str | None = None,
    further: Callable[[], dict[str, ChunkedArray]] | None = None,
) -> Samples:
    """`superchains` says that the chains began in groups that shared a start. `names` label the scalars."""
    posterior = in_group(arrays, POSTERIOR)
    chains, draws = next(iter(posterior.values())).spec.shape[:2]
    events = count_events(run, in_group(arrays, STATS))
    run.report(divergences=events["diverging"])
    summary = summarise(run, posterior, superchains)
    summary = summary._replace(names=names or summary.names)
    problems = [
        *problems,
        *verdict.problems_in_steps(events["diverging"], events["nan_density"], chains * draws),
        *(verdict.problems_in_ladders(events["round_trips"], chains) if kernel == "tempering" else ()),
        *verdict.problems_in_draws(summary),
    ]
    if further is not None:
        arrays = arrays | further()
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
        names=np.array(summary.names),
        **summary.columns,
        _arrays=arrays | _coordinates(run, arrays, coords),
        _witness=witness,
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
    return write_small(run, {path: each for path, each in labels.items() if path not in arrays})
