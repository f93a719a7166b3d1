"""R-hat, ESS and divergences while the chains draw, from a few of them. No verdict uses these."""

from collections import defaultdict, deque
from collections.abc import Mapping
from functools import partial

import numpy as np

from tallgrass.engine.run import Run
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics import mixing
from tallgrass.mcmc.layout import POSTERIOR, STATS, Layout

_CHAINS, _QUANTITIES, _DRAWS = 16, 16, 2000
_LEAST_DRAWS = 8
# Of the windows of so many draws, the first few are all watched, and then ever fewer.
_FIRST_WINDOWS = 8


class RunningFigures:
    """The ESS is that of the latest draws of the watched chains, scaled up to all the draws so far."""

    def __init__(self, run: Run, layout: Layout) -> None:
        self._run, self._layout, self.summarize = run, layout, partial(_summarize, layout)
        self._seen = defaultdict[int, dict[int, tuple[Array | None, int]]](dict)
        self.begin(0)

    def begin(self, segment: int) -> None:
        self._next, self._reported = segment, 0
        self._latest = deque[Array](maxlen=_window(self._layout))
        # Unknown in a run that is resumed.
        self._divergences = None if segment else 0

    def update(self, block: int, segment: int, summary: tuple[Array | None, int]) -> None:
        self._seen[segment][block] = summary
        while len(self._seen.get(self._next, ())) == self._layout.blocks:
            values, counts = zip(
                *(each for _, each in sorted(self._seen.pop(self._next).items())), strict=True
            )
            self._divergences = None if self._divergences is None else self._divergences + sum(counts)
            if watched := [each for each in values if each is not None]:
                self._latest.append(np.concatenate(watched, axis=1))
                self._report(self._next * self._layout.segment + watched[0].shape[2])
            else:
                self._latest.clear()
            self._next += 1

    def _report(self, draws: int) -> None:
        held = sum(each.shape[2] for each in self._latest)
        is_due = (
            held >= _LEAST_DRAWS
            if draws <= _FIRST_WINDOWS * _DRAWS
            else len(self._latest) == self._latest.maxlen
        )
        if is_due and draws >= 1.05 * self._reported:
            figures = _figures(np.concatenate(self._latest, axis=2), self._layout.chains * draws)
            figures |= {} if self._divergences is None else {"divergences": self._divergences}
            self._run.report(("draw", draws), **figures)
            self._reported = draws


def _window(layout: Layout) -> int:
    """In segments."""
    return max(1, _DRAWS // layout.segment)


def _summarize(
    layout: Layout, block_number: int, segment: int, chunks: Mapping[str, Array]
) -> tuple[Array | None, int]:
    """(quantities, chains, draws), where these are watched; and the block's divergences."""
    divergences, window = int(np.sum(chunks.get(f"{STATS}/diverging", 0))), segment // _window(layout)
    if (count := _CHAINS - block_number * layout.block) <= 0 or window % (
        1 << (window // _FIRST_WINDOWS).bit_length()
    ):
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
