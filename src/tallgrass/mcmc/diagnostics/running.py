"""R-hat, ESS and divergences while the chains draw, from a few of them. No verdict uses these."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial

import numpy as np

from tallgrass.engine.run import Run, report_at
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics import mixing
from tallgrass.mcmc.layout import POSTERIOR, STATS, Layout

_CHAINS, _QUANTITIES, _DRAWS = 16, 16, 2000
_LEAST_DRAWS = 8
# The figures are worked out anew once the draws have grown by this factor.
_GROWTH = 1.05


class RunningFigures:
    """The ESS is that of the latest draws of the watched chains, scaled up to all the draws so far."""

    def __init__(self, run: Run, layout: Layout) -> None:
        self._run, self._layout = run, layout
        self.glance = partial(_glance, layout.block)
        self._waiting = defaultdict[int, dict[int, Array]](dict)
        self._lanes, self._divergences = Counter[int](), Counter[int]()
        self._latest: list[Array] = []
        self._reported = 0

    def see(self, lane: int, segment: int, glance: tuple[Array | None, int]) -> None:
        layout, (values, divergences) = self._layout, glance
        self._lanes[segment] += 1
        self._divergences[segment] += divergences
        if values is not None:
            self._waiting[segment][lane] = values
        if self._lanes[segment] < layout.lanes:
            return
        by_lane = self._waiting.pop(segment)
        self._latest.append(np.concatenate([by_lane[each] for each in sorted(by_lane)], axis=1))
        del self._latest[: -max(1, _DRAWS // layout.segment)]
        draws = segment * layout.segment + self._latest[-1].shape[2]
        if draws >= _GROWTH * self._reported and sum(each.shape[2] for each in self._latest) >= _LEAST_DRAWS:
            self._reported = draws
            figures = _figures(np.concatenate(self._latest, axis=2), layout.chains * draws)
            if self._lanes[0] == layout.lanes:  # Else the run was resumed, and the count is unknown.
                figures["divergences"] = sum(self._divergences[each] for each in range(segment + 1))
            report_at(self._run, "draw", draws, **figures)


def _glance(block: int, lane: int, chunks: Mapping[str, Array]) -> tuple[Array | None, int]:
    """(quantities, chains, draws), if the lane has watched chains; and the lane's divergences."""
    divergences = int(np.sum(chunks.get(f"{STATS}/diverging", 0)))
    if (count := _CHAINS - lane * block) <= 0:
        return None, divergences
    arrays = [each[:count] for path, each in chunks.items() if path.startswith(f"{POSTERIOR}/")]
    values = np.concatenate(
        [each.reshape(*each.shape[:2], each[0, 0].size) for each in arrays], axis=2, dtype=float
    )
    spread = np.linspace(0, values.shape[2] - 1, min(values.shape[2], _QUANTITIES)).round().astype(int)
    return values[..., spread].transpose(2, 0, 1), divergences


@np.errstate(all="ignore")
def _figures(series: Array, all_draws: int) -> dict[str, float]:
    low, median, high = np.quantile(series, [0.1, 0.5, 0.9], axis=(1, 2), keepdims=True)
    # Bounded, so that heavy tails don't decide.
    sums = mixing.half_sums(np.tanh((series - median) / np.where(high > low, high - low, 1)), 0)
    rhat, ess = mixing.split_rhat(sums, series.shape[2] // 2), mixing.effective_size(sums)
    return {
        "rhat": np.fmax.reduce(rhat, initial=np.nan),
        "ess": np.fmin.reduce(ess, initial=np.nan) * all_draws / series[0].size,
    }
