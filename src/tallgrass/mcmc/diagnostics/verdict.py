"""Whether to believe the draws: each sign of trouble as a sentence that says what to try."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics.summary import LEAST_DRAWS, LEAST_NESTED_CHAINS, DrawSummary
from tallgrass.mcmc.layout import SUPERCHAINS

# The limit on R-hat lies between these, at what chance would pass in one run of a hundred.
_RHAT_LIMITS, _FALSE_ALARMS = (1.01, 1.05), 0.01
# The ESS that goes into that limit is itself an estimate, which short chains put too high.
_ESS_MARGIN = 1.5
# Split R-hat grows as chains get shorter, however many there are. This goes with the least ESS a chain.
_MOST_SPLIT_RHAT_OF_MANY = 1.1
_LEAST_ESS, _LEAST_ESS_OF_A_GOAL = 400, 50
# Chains that each see only a few independent draws can agree with one another and all miss a funnel's neck.
_LEAST_ESS_PER_CHAIN = 10
_MOST_DRIFT = 0.02
_MOST_DIVERGING = 1e-3

_REPARAMETERISE = (
    "reparameterise (a hierarchy needs its non-centred form where the data say little of each group, "
    "and its centred one where they say much)"
)


class Circumstances(NamedTuple):
    """What the advice has to fit. `acceptance` is the target of a kernel that follows the gradient.

    `peak` is a level of the log density, and the share of the posterior that the search found above it.
    `problems` are those of the warm-up, and `trapped` the discrete unknowns that it could not move.
    """

    kernel: str
    modes: int = 1
    goal: float | None = None
    acceptance: float | None = None
    peak: tuple[float, float] | None = None
    problems: Sequence[str] = ()
    trapped: Sequence[str] = ()


def passing_problems(
    summary: DrawSummary,
    round_trips: int,
    seen: Circumstances,
    on_peak: float | None,
    of_lp: Callable[[], DrawSummary] | None,
) -> list[str]:
    """Those that more draws may cure. `on_peak` is the share of the draws above the peak's level."""
    problems = [*problems_in_draws(summary, seen), *_still_trapped(summary, seen.trapped)]
    if seen.peak is not None and on_peak is not None:
        problems += _missed_peak(on_peak, seen.peak[1], seen.kernel)
    if of_lp is not None and not problems:
        problems = problems_in_draws(of_lp()._replace(moves=summary.moves), seen._replace(goal=200))
    if seen.kernel == "tempering":
        problems = [*_problems_in_ladders(round_trips, len(summary.moves)), *problems]
    return problems


def problems_in_draws(summary: DrawSummary, seen: Circumstances) -> list[str]:
    if summary.draws < LEAST_DRAWS:
        return [f"Convergence can't be judged from fewer than {LEAST_DRAWS} draws a chain. Ask for more."]
    return [*_frozen_chains(summary), *_poor_mixing(summary, seen)]


def problems_in_steps(
    diverging: int, nan_density: int, steps: int, seen: Circumstances, sighting: str | None = None
) -> list[str]:
    """A rare divergence is only counted: among millions of steps, nearly every model has some.

    `sighting` says where the density or its gradient was NaN.
    """
    problems = []
    if nan_density > _MOST_DIVERGING * steps:
        problems.append(
            f"The density was NaN at {nan_density:,} proposals{f', as {sighting}' if sighting else ''}. They "
            "were rejected, so the draws cover only the region where it is defined. If that is meant, "
            "declare the constraint or return -inf there."
        )
    if diverging - nan_density > _MOST_DIVERGING * steps:
        count = f"{diverging:,} of {steps:,} steps diverged"
        if sighting:
            return problems or [
                f"{count}, and the density or its gradient was NaN {sighting}. Declare the constraint that "
                "keeps the chains from there, or return -inf."
            ]
        smaller = "Pass target_accept=0.95, and init=samples to keep the tuning. If they stay, "
        problems.append(
            f"{count}, so the chains may be missing a region of high curvature, such as a funnel's neck. "
            f"{smaller if seen.acceptance and seen.acceptance < 0.95 else 'Try to '}{_REPARAMETERISE}."
        )
    return problems


def _problems_in_ladders(round_trips: int, chains: int) -> list[str]:
    if round_trips >= 2 * chains:
        return []
    return [
        f"Tempering made {round_trips / chains:.1f} round trips a chain, too few to weigh the modes. "
        "Raise draws or thin."
    ]


def _missed_peak(found: float, expected: float, kernel: str) -> list[str]:
    """The expected share is rough, so only a far smaller one counts."""
    if found > expected / 8:
        return []
    tempering = 'Pass kernel="tempering", or widen' if kernel != "tempering" else "Widen"
    return [
        f"The search found a narrow peak that holds roughly {expected:.0%} of the posterior, but "
        f"{found:.1%} of the draws are on it. {tempering} the peak by a change of variables."
    ]


def unmixed_burn_in(steps: int, modes: int, kernel: str) -> str:
    seen = f"After {steps:,} steps of burn-in, the superchains still showed where they had started."
    if kernel == "gibbs":
        return f"{seen} Changes of one site can't cross between their states. Lower beta."
    if modes > 1:
        return f"{seen} {unweighed_modes(modes, kernel)}"
    return f"{seen} Check that the posterior is proper, or {_REPARAMETERISE}."


def unweighed_modes(modes: int, kernel: str) -> str:
    tempering = ', or pass kernel="tempering", and init=samples to keep the tuning' * (kernel != "tempering")
    return (
        f"The search found {modes} modes; if the chains can't cross between them, their weights in the draws "
        f"mean nothing. Rule out all but one with a constraint{tempering}."
    )


def uncrossed_funnel(name: str) -> str:
    return (
        f"The posterior widens along {name}, as a funnel does, and no move was found that follows it. The "
        "chains may miss that tail without any other sign. Write what widens as a multiple of its scale, "
        "leave out unknowns that only matter in their sum, or narrow the scale's prior."
    )


def _still_trapped(summary: DrawSummary, trapped: Sequence[str]) -> Iterator[str]:
    moved = {
        name for name, sd in zip(summary.names, summary.columns["sd"], strict=True) if trapped and sd > 0
    }
    if names := [name for name in trapped if name not in moved]:
        yield (
            f"{_listed(names)} kept one value in every chain, though others are likely too. They can only be "
            "reached by changing several unknowns together, and discrete ones are updated one at a time. "
            "Sum them out, compute one from the others, or write a kernel for tg.run_chains."
        )


def _frozen_chains(summary: DrawSummary) -> Iterator[str]:
    frozen = np.flatnonzero(summary.moves == 0)
    rate = summary.moves.mean() / (summary.draws - 1)
    # The chance that some chain stays put by luck, even if it moves half as often as the others.
    by_luck = len(summary.moves) * (1 - rate / 2) ** (summary.draws - 1)
    if len(frozen) and (by_luck < 1e-3 or rate == 0):
        yield (
            f"{'Chain' if len(frozen) == 1 else 'Chains'} {_listed([str(chain) for chain in frozen])} never "
            f"moved. Look for a spike or a gradient that is not finite there, or {_REPARAMETERISE}."
        )


def _poor_mixing(summary: DrawSummary, seen: Circumstances) -> Iterator[str]:
    def worst(badness: Array, bad: Array) -> str:
        return _listed([summary.names[row] for row in np.argsort(-badness, kind="stable") if bad[row]])

    columns, chains = summary.columns, len(summary.moves)
    broken = ~np.isfinite(columns["mean"] + columns["sd"])
    if broken.any() and chains * summary.draws > 1:
        yield f"The draws of {worst(1.0 * broken, broken)} overflow. Check that the posterior is proper."
    rhat = np.nan_to_num(columns["rhat"], nan=1.0, posinf=np.inf)
    ess = np.nan_to_num(np.minimum(columns["ess_bulk"], columns["ess_tail"]), nan=np.inf)
    least = _LEAST_ESS if seen.goal is None else np.clip(seen.goal / 2, _LEAST_ESS_OF_A_GOAL, _LEAST_ESS)
    longer = "draws" if seen.goal is None else "max_draws"
    if (high := rhat > _rhat_limits(summary, np.fmax(summary.ranks_ess, least))).any():
        advice = f"Raise {longer}; if it stays, look for separate modes, and check that the posterior is "
        advice = unweighed_modes(seen.modes, seen.kernel) if seen.modes > 1 else f"{advice}proper."
        yield (
            f"R-hat is beyond chance for {worst(rhat, high)} (at worst {rhat.max():.3f}): chains from "
            f"different starts disagree. {advice}"
        )
    per_chain = min(_LEAST_ESS_PER_CHAIN, summary.draws / 10)
    if seen.modes > 1 and high.any():
        pass  # The low ESS only says the same again.
    elif ess.min() < per_chain * chains:
        yield (
            f"The chains move slowly in {worst(-ess, ess < per_chain * chains)}: each is worth only "
            f"{ess.min() / chains:.1f} independent draws. Raise {longer} or thin, or {_REPARAMETERISE}."
        )
    elif ess.min() < least and (seen.goal is None or ess.min() >= seen.goal / 2):
        yield (
            f"The effective sample size is under {least:.0f} for {worst(-ess, ess < least)} (at worst "
            f"{ess.min():.0f}), too few to trust the errors. Ask for more chains or {longer}."
        )
    if summary.drift.max() > _MOST_DRIFT:
        yield (
            f"The chains are still drifting in {worst(summary.drift, summary.drift > _MOST_DRIFT)}: their "
            f"halves differ by {summary.drift.max():.2f} standard deviations. Check that the posterior is "
            "proper, or raise thin."
        )


def _rhat_limits(summary: DrawSummary, ess: Array) -> Array:
    """Of g groups of converged chains, (R-hat² - 1) x ESS is about chi-squared on g - 1 degrees of freedom.

    Each scalar is tested twice: by its ranks, and by those of its distance from the median.
    """
    chains = len(summary.moves)
    if not summary.nested and chains >= LEAST_NESTED_CHAINS:
        return _MOST_SPLIT_RHAT_OF_MANY
    groups = SUPERCHAINS if summary.nested else 2 * chains
    by_chance = chdtri(groups - 1, _FALSE_ALARMS / (2 * len(ess))) * groups / (groups - 1)
    return np.clip(np.sqrt(1 + _ESS_MARGIN * by_chance / ess), *_RHAT_LIMITS)


def _listed(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
