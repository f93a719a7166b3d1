"""Where a density is NaN: found by walking a troubled block of chains again, under watch."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tallgrass.engine.results import ChunkedArray
from tallgrass.engine.run import Run
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.kernels.base import EagerDensity
from tallgrass.mcmc.kernels.integers import add_sweep
from tallgrass.mcmc.layout import STATS
from tallgrass.mcmc.runner import Runner, stream_of_interval
from tallgrass.mcmc.targets.base import Target, make_target
from tallgrass.streams import stream

# In standard deviations. Farther out, a NaN is only the overflow of a trajectory that has diverged.
_NEAR = 30.0
_MOST_DRAWS = 1000


def find_nan(
    run: Run, runner: Runner, kernel: Any, blocks: Sequence[Any], arrays: Mapping[str, ChunkedArray]
) -> str | None:
    """Such as "in chain 3, at mu = 1.2, sigma = 0.4"."""
    layout = runner.layout
    box = slice(max(_MOST_DRAWS, layout.block)), slice(max(layout.interval, 4 * _MOST_DRAWS // layout.chains))
    flags = [arrays[f"{STATS}/{name}"].region(box).read() for name in ("nan_density", "diverging")]
    troubled = np.argwhere((flags[0] if flags[0].any() else flags[1]).T)
    if not len(troubled):
        return None
    draw, chain = troubled[0].tolist()
    block_number = chain // layout.block
    return run.map(
        "sighting", partial(_walk_again, runner, kernel, block_number, draw + 1), [blocks[block_number]]
    )[0]


@np.errstate(all="ignore")
def _walk_again(runner: Runner, kernel: Any, block_number: int, draws: int, chains: Any) -> str | None:
    layout, count = runner.layout, len(chains.logp)
    target = make_target(runner.model, count)
    watched = _Watched(target, kernel.metric, chains.position)
    for draw in range(draws):
        segment, within = divmod(draw, layout.segment)
        if not within % layout.interval:
            rng = stream(
                runner.seed, *stream_of_interval(layout, block_number, segment, within // layout.interval)
            )
        chains, _ = watched.walk(add_sweep(kernel, runner.model.integers), chains, rng, 1, runner.thin, 1)
        if watched.found is not None:
            column, point = watched.found
            names = runner.model.latent
            shown = map(_shown, names[:8], target.values(point, names, np.zeros(1, int)))
            return f"in chain {block_number * layout.block + column}, at {', '.join(shown)}"
        watched.here = chains.position
    return None


def _shown(name: str, values: Array) -> str:
    return " ".join(
        [name, "=", *np.array2string(values[0], precision=4, separator=", ", threshold=8).split()]
    )


class _Watched(EagerDensity):
    def __init__(self, target: Target, metric: Any, here: Array) -> None:
        self._target, self._metric, self.here = target, metric, here
        self.found: tuple[int, Array] | None = None

    def logp(self, position: Array) -> Array:
        return self._seen(position, self._target.logp(position))

    def gradient(self, position: Array) -> tuple[Array, Array]:
        grad, memo = self._target.gradient(position)
        return self._seen(position, grad), memo if memo is None else self._seen(position, memo)

    def logp_after(self, position: Array, memo: Array) -> Array:
        return self._seen(position, self._target.logp_after(position, memo))

    def logp_where(self, wanted: Array, position: Array) -> Array:
        return self._seen(position, self._target.logp_where(wanted, position))

    def _seen(self, position: Array, values: Array) -> Array:
        # Of a ladder, the last columns are the posterior's.
        own = slice(-self.here.shape[1], None)
        is_nan = np.isnan(np.atleast_2d(values)[:, own]).any(axis=0)
        offsets = (position[:, own] - self.here)[: len(self._metric.scales())]
        is_nan &= np.abs(self._metric.whiten(offsets)).max(axis=0) < _NEAR
        if self.found is None and is_nan.any():
            self.found = int(is_nan.argmax()), position[:, own][:, [is_nan.argmax()]]
        return values
