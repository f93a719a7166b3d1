"""The result of `calibrate`, and its verdict."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import ndtri
from scipy.stats import binom, poisson

from tallgrass.display.charts import Chart, Envelope, label
from tallgrass.engine.results import Result, array, hidden, result
from tallgrass.mcmc.constraints import Array

if TYPE_CHECKING:
    import pandas as pd

FALSE_ALARMS = 0.01
_PICTURED = 9


@result("mcmc.Calibration")
class Calibration(Result):
    """Whether the true values fall evenly among the posterior's draws.

    A rank counts the draws below the true value, of `draws`. For each scalar, `bias` is how far the
    posteriors lie above the truth in their own standard deviations, and `width` is theirs over what it should
    be. `contraction` is the share of the prior's variance that the data remove: near 0, a model may pass by
    ignoring its data.
    """

    passed: bool
    problems: list[str]
    simulations: int
    draws: int
    not_converged: int
    failed: int
    names: Array = array("scalar", shown=False)
    calibrated: Array = array("scalar")
    bias: Array = array("scalar")
    width: Array = array("scalar")
    contraction: Array = array("scalar")
    _simulated: Array = hidden()
    _ranks: Array = hidden()

    @property
    def ranks(self) -> pd.DataFrame:
        """A row for each simulation that could be fitted, and a column for each scalar."""
        import pandas as pd

        return pd.DataFrame(self._ranks, pd.Index(self._simulated, name="simulation"), self.names)

    def _warning(self) -> str | None:
        return "\n".join(self.problems) or None

    def _verdict(self) -> str:
        return "passed" if self.passed else f"failed. {self.problems[0]}"

    def _labels(self) -> dict[str, Any]:
        return {"scalar": self.names}

    def _columns(self) -> dict[str, Any]:
        return {"simulation": self._simulated, **dict(zip(self.names.tolist(), self._ranks.T, strict=True))}

    def _charts(self) -> list[Chart]:
        """Those that failed come first."""
        count, shares = len(self._ranks), np.arange(1, self.draws + 2) / (self.draws + 1)
        below, low, high = (each / count - shares for each in _distribution(self._ranks, self.draws))
        return [
            Envelope(
                label(self.names[at]),
                "rank, as a share of the draws",
                "distribution function - uniform",
                shares,
                below[at],
                low,
                high,
            )
            for at in np.argsort(self.calibrated, kind="stable")[:_PICTURED]
        ]


def judge_ranks(names: list[str], ranks: Array, draws: int) -> tuple[dict[str, Array], list[str]]:
    """Some fields of the result, and a sentence for each scalar that fails."""
    below, low, high = _distribution(ranks, draws)
    calibrated = ((below >= low) & (below <= high)).all(axis=1)
    even = ndtri((np.arange(draws + 1) + 0.5) / (draws + 1))
    scores = even[ranks] / even.std()
    bias, spread = -scores.mean(axis=0), np.maximum(scores.std(axis=0), 1e-3)
    problems = [
        f"The posterior of {names[at]} is {' and '.join(_faults(bias[at], spread[at], len(ranks)))}. Check "
        "its prior, its Jacobian and the likelihood against simulate."
        for at in np.flatnonzero(~calibrated)
    ]
    return {"calibrated": calibrated, "bias": bias, "width": 1 / spread}, problems


def _distribution(ranks: Array, draws: int) -> tuple[Array, Array, Array]:
    """For each scalar, how many ranks are at or below each level; and the band that all the scalars share."""
    below = np.cumsum([np.bincount(each, minlength=draws + 1) for each in ranks.T], axis=1)
    return below, *bands(len(ranks), draws + 1, 1 - (1 - FALSE_ALARMS) ** (1 / len(below)))


def _faults(bias: float, spread: float, count: int) -> Iterator[str]:
    """The clearer of the two, and the other if it is clear too. A large bias squeezes the ranks by itself."""
    shifted, scaled = abs(bias) / spread * count**0.5, abs(np.log(spread)) * (2 * count) ** 0.5
    if max(shifted, scaled) < 2.5:
        yield "of the wrong shape, though its centre and its width seem right"
        return
    if shifted >= min(scaled, max(4, scaled / 2)):
        size = "more than 2" if abs(bias) > 2 else f"about {abs(bias):.2f}"
        yield f"biased: it lies {'above' if bias > 0 else 'below'} the truth by {size} standard deviations"
    if scaled >= min(shifted, max(4, shifted / 2)) and (spread > 1 or abs(bias) < 1.5):
        yield f"too {'narrow' if spread > 1 else 'wide'}, with about {1 / spread:.2f} times its due width"


@lru_cache(16)
def bands(count: int, levels: int, false_alarms: float) -> tuple[Array, Array]:
    """The fewest and the most of `count` ranks, on so many `levels`, that may be at or below each.

    Uniform ranks leave them anywhere with at most that chance.
    """
    shares = np.arange(1, levels + 1) / levels

    def pointwise(probability: float) -> tuple[Array, Array]:
        return binom.ppf(probability / 2, count, shares).astype(int), binom.isf(
            probability / 2, count, shares
        ).astype(int)

    safe, unsafe = false_alarms / levels, 2 * false_alarms
    for _ in range(12):
        middle = (safe * unsafe) ** 0.5
        safe, unsafe = (
            (middle, unsafe)
            if 1 - _chance_inside(count, *pointwise(middle)) <= false_alarms
            else (safe, middle)
        )
    return pointwise(safe)


def _chance_inside(count: int, low: Array, high: Array) -> float:
    """Exact: the counts at the levels are independent Poisson ones, given their total."""
    mean = count / len(low)
    least, most = (int(each) for each in poisson.interval(1 - 1e-14, mean))
    steps, probabilities, first = poisson.pmf(np.arange(least, most + 1), mean), np.ones(1), 0
    for bottom, top in zip(low, high, strict=True):
        probabilities, first = np.convolve(probabilities, steps), first + least
        probabilities, first = (
            probabilities[max(bottom - first, 0) : max(top + 1 - first, 0)],
            max(first, bottom),
        )
        if not len(probabilities):
            return 0.0
    return float(probabilities.sum() / poisson.pmf(count, count))
