"""Drawing until an effective sample size is reached, or is seen to be out of reach.

The draws are judged at a few counts, which follow from the draws alone. So a run stops at the same place on
any cluster, and seldom on a lucky estimate.
"""

import math
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from tallgrass.arguments import whole_number
from tallgrass.errors import InputError
from tallgrass.mcmc.conclusion import Verdict
from tallgrass.mcmc.layout import STRIDE

_ESS_OF_A_CHAIN = 128
_USUAL_ESS, _LEAST_LIMIT = 400, 2000
# Between two tests the draws grow by a factor within these.
_LEAST_GROWTH, _MOST_GROWTH = 1.1, 1.6
# No run is given up before it is so many times its first length.
_PATIENCE = 12
# To see where a heavy tail ends, a run goes on to so many times its goal.
_FOR_TAILS = 10
# Our ranks have ties that ArviZ's lack, so R-hat is held a little under what was asked.
_RHAT_MARGIN = 0.95


class Goal(NamedTuple):
    """`most` is the user's limit on the draws of a chain, and `rhat` that on ArviZ's R-hat."""

    ess: float
    most: int | None
    rhat: float | None = None

    def choose_chains(self, least: int) -> int:
        """Each chain pays for a warm-up, so a small goal takes few."""
        return int(np.clip(2 ** round(math.log2(self.ess / _ESS_OF_A_CHAIN)), least, 1024))

    def limit(self, chains: int) -> int:
        return self.most or max(_LEAST_LIMIT, _whole_strides(100 * self.ess / chains))

    def first(self, chains: int) -> int:
        return min(_whole_strides(max(self.ess / chains, 50)), self.limit(chains))

    def find_next(self, verdict: Verdict) -> int | None:
        """The draws at which to judge next, or None to stop."""
        if verdict.of_warm_up:
            return None
        summary = verdict.summary
        chains, draws = len(summary.moves), summary.draws
        shortfall, limit = self._find_shortfalls(verdict).max(), self.limit(chains)
        # One long excursion also brings the ESS down, but only for a while.
        is_stuck = self.ess / shortfall < 3 * chains or draws > limit / 2
        is_lost = bool(verdict.lasting) or (draws * shortfall > 2 * limit and is_stuck)
        shortfall = max(shortfall, self._find_rhat_shortfalls(verdict).max())
        is_heavy = np.isinf(summary.columns["mcse_mean"])
        seeks_tail = (summary.columns["ess_bulk"][is_heavy] < _FOR_TAILS * self.ess).any()
        if shortfall <= 1 and (is_lost or not (verdict.passing or seeks_tail)):
            return None
        if draws >= limit or (is_lost and draws >= _PATIENCE * self.first(chains)):
            return None
        # The worst of many estimates from short chains is too low.
        growth = np.clip(shortfall**0.8, _LEAST_GROWTH, _MOST_GROWTH) if shortfall > 1 else 1.25
        return min(_whole_strides(draws * (_MOST_GROWTH if seeks_tail else growth)), limit)

    def explain_miss(self, verdict: Verdict) -> list[str]:
        shortfalls, summary = self._find_shortfalls(verdict), verdict.summary
        if shortfalls.max() <= 1:
            worst = int((by_rhat := self._find_rhat_shortfalls(verdict)).argmax())
            if by_rhat[worst] <= 1:
                return []
            return [
                f"An R-hat under {self.rhat:g} was not reached: after {summary.draws:,} draws of each chain, "
                f"{summary.names[worst]} has {summary.columns['split_rhat'][worst]:.4f}. "
                "Raise max_draws, on the same out to carry on."
            ]
        worst, chains = int(shortfalls.argmax()), len(summary.moves)
        bulk, tail = (summary.columns[name][worst] for name in ("ess_bulk", "ess_tail"))
        seen = (
            f"An ESS of {self.ess:,.0f} was not reached: after {summary.draws:,} draws of each chain, "
            f"{summary.names[worst]} has {bulk:,.0f}, and {tail:,.0f} in its tails."
        )
        if verdict.of_warm_up or verdict.lasting or min(bulk, tail) < 3 * chains < summary.draws / 10:
            return [f"{seen} More draws alone are unlikely to help."]
        needed = _whole_strides(summary.draws * shortfalls.max())
        return [
            f"{seen} At this rate it takes about {needed:,}: raise max_draws, on the same out to carry on."
        ]

    def _find_shortfalls(self, verdict: Verdict) -> np.ndarray:
        columns = verdict.summary.columns
        reached = np.nan_to_num(np.minimum(columns["ess_bulk"], 2 * columns["ess_tail"]), nan=np.inf)
        return np.asarray(self.ess / reached)

    def _find_rhat_shortfalls(self, verdict: Verdict) -> np.ndarray:
        """R-hat less 1 falls as one over the draws."""
        excess = np.nan_to_num(verdict.summary.columns["split_rhat"] - 1, posinf=np.inf)
        return np.zeros(len(excess)) if self.rhat is None else excess / (_RHAT_MARGIN * (self.rhat - 1))


def check_goal(ess: Any, rhat: Any, draws: Any, max_draws: Any) -> Goal | None:
    if ess is None and rhat is None:
        if max_draws is not None:
            raise InputError("max_draws limits a run that has ess. For a fixed length, give draws.")
        return None
    ess = _USUAL_ESS if ess is None else ess
    if isinstance(ess, bool) or not (isinstance(ess, Real) and 1 <= float(ess) < math.inf):
        raise InputError(f"ess must be a number, 1 or more, such as 1000, not {ess!r}.")
    if rhat is not None and not (isinstance(rhat, Real) and 1 < float(rhat) < math.inf):
        raise InputError(f"rhat must be a number above 1, such as 1.01, not {rhat!r}.")
    if draws is not None:
        raise InputError("Give ess or draws, not both. max_draws limits a run that has ess or rhat.")
    most = None if max_draws is None else whole_number("max_draws", max_draws, 4)
    return Goal(float(ess), most, None if rhat is None else float(rhat))


class Length(NamedTuple):
    """Of a run: so many `draws`, or else until the `goal`. `given` are the chains that the user asked for."""

    chains: int
    draws: int
    goal: Goal | None
    given: int | None

    @classmethod
    def of_call(cls, chains: Any, draws: Any, goal: Goal | None, least_chains: int = 8) -> "Length":
        given = None if chains is None else whole_number("chains", chains)
        if goal is not None:
            return cls(given or goal.choose_chains(least_chains), 0, goal, given)
        return cls(given or 1024, whole_number("draws", 500 if draws is None else draws), None, given or 1024)

    @property
    def likely_draws(self) -> int:
        return 2 * self.goal.first(self.chains) if self.goal else self.draws

    def describe(self) -> dict[str, Any]:
        """As arguments of a job."""
        return {
            "chains": self.given,
            "draws": self.draws or None,
            "ess": self.goal and self.goal.ess,
            # The default depends on the chains that the first call chose. It is this or more.
            "max_draws": self.goal and (self.goal.most or _LEAST_LIMIT),
        }

    def list_open(self) -> list[str]:
        """Those in which a stored run may differ. A goal carries on any run, and never shortens it."""
        return [] if self.goal is None else ["draws", "rhat", *([] if self.given else ["chains"])]


def _whole_strides(draws: float) -> int:
    return STRIDE * math.ceil(draws / STRIDE)
