"""Drawing until an effective sample size is reached, or is seen to be out of reach.

The draws are judged at a few counts, which follow from the draws alone. So a run stops at the same place on
any cluster, and seldom on a lucky estimate.
"""

import math
from typing import NamedTuple

import numpy as np

from tallgrass.mcmc.conclusion import Judged
from tallgrass.mcmc.layout import STRIDE
from tallgrass.mcmc.model import Model

_ESS_OF_A_CHAIN = 128
LEAST_LIMIT = 2000
# Between two tests the draws grow by a factor within these.
_LEAST_GROWTH, _MOST_GROWTH = 1.1, 1.6
# No run is given up before it is so many times its first length.
_PATIENCE = 12


def chains_for(ess: float, model: Model) -> int:
    """Each chain pays for a warm-up, so a small goal takes few. A black box takes more, for more workers."""
    least = 8 if model._has_grad or model._is_batched else 16
    return int(np.clip(2 ** round(math.log2(ess / _ESS_OF_A_CHAIN)), least, 1024))


class Goal(NamedTuple):
    """`most` is the user's limit on the draws of a chain."""

    ess: float
    most: int | None

    def limit(self, chains: int) -> int:
        return self.most or max(LEAST_LIMIT, _whole_strides(100 * self.ess / chains))

    def first(self, chains: int) -> int:
        return min(_whole_strides(max(self.ess / chains, 50)), self.limit(chains))

    def after(self, judged: Judged) -> int | None:
        """The draws at which to judge next, or None to stop."""
        chains, draws, shortfall = (
            len(judged.summary.moves),
            judged.summary.draws,
            self._shortfall(judged).max(),
        )
        limit = self.limit(chains)
        # One long excursion also brings the ESS down, but only for a while.
        is_stuck = self.ess / shortfall < 3 * chains or draws > limit / 2
        is_lost = bool(judged.lasting) or (draws * shortfall > 2 * limit and is_stuck)
        if shortfall <= 1 and (is_lost or not judged.passing):
            return None
        if draws >= limit or (is_lost and draws >= _PATIENCE * self.first(chains)):
            return None
        # The worst of many estimates from short chains is too low.
        growth = np.clip(shortfall**0.8, _LEAST_GROWTH, _MOST_GROWTH) if shortfall > 1 else 1.25
        return min(_whole_strides(draws * growth), limit)

    def missed(self, judged: Judged) -> list[str]:
        shortfall, summary = self._shortfall(judged), judged.summary
        if shortfall.max() <= 1:
            return []
        worst, chains = int(shortfall.argmax()), len(summary.moves)
        bulk, tail = (summary.columns[name][worst] for name in ("ess_bulk", "ess_tail"))
        seen = (
            f"An ESS of {self.ess:,.0f} was not reached: after {summary.draws:,} draws of each chain, "
            f"{summary.names[worst]} has {bulk:,.0f}, and {tail:,.0f} in its tails."
        )
        if judged.lasting or min(bulk, tail) < 3 * chains < summary.draws / 10:
            return [f"{seen} More draws alone are unlikely to help."]
        needed = _whole_strides(summary.draws * shortfall.max())
        return [
            f"{seen} At this rate it takes about {needed:,}: raise max_draws, on the same out to carry on."
        ]

    def _shortfall(self, judged: Judged) -> np.ndarray:
        columns = judged.summary.columns
        reached = np.nan_to_num(np.minimum(columns["ess_bulk"], 2 * columns["ess_tail"]), nan=np.inf)
        return np.asarray(self.ess / reached)


def _whole_strides(draws: float) -> int:
    return STRIDE * math.ceil(draws / STRIDE)
