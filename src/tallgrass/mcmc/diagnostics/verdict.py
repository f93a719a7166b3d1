"""Whether to believe the draws: each sign of trouble as a sentence that says what to try."""

from collections.abc import Iterator, Sequence

import numpy as np

from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics.summary import LEAST_DRAWS, LEAST_NESTED_CHAINS, DrawSummary

_MOST_RHAT = 1.01
# Split R-hat grows as chains get shorter, however many there are. This goes with the least ESS a chain.
_MOST_SPLIT_RHAT_OF_MANY = 1.1
_LEAST_ESS = 400
# Chains that each see only a few independent draws can agree with one another and all miss a funnel's neck.
_LEAST_ESS_PER_CHAIN = 10
_MOST_DRIFT = 0.02
_MOST_DIVERGING = 1e-3

_REPARAMETERISE = "reparameterise (a hierarchical model usually needs its non-centred form)"


def problems_in_draws(summary: DrawSummary) -> list[str]:
    if summary.draws < LEAST_DRAWS:
        return [f"Convergence can't be judged from fewer than {LEAST_DRAWS} draws a chain. Ask for more."]
    return [*_frozen_chains(summary), *_poor_mixing(summary)]


def problems_in_steps(diverging: int, nan_density: int, steps: int) -> list[str]:
    """A rare divergence is only counted: among millions of steps, nearly every model has some."""
    problems = []
    if nan_density > _MOST_DIVERGING * steps:
        problems.append(
            f"The density was NaN at {nan_density:,} proposals, which were rejected, so the draws cover only "
            "the region where it is defined. If that is meant, declare the constraint or return -inf there."
        )
    if diverging - nan_density > _MOST_DIVERGING * steps:
        problems.append(
            f"{diverging:,} of {steps:,} steps diverged, so the chains may be missing a region of high "
            f"curvature, such as a funnel's neck. Check that the gradient is finite, or {_REPARAMETERISE}."
        )
    return problems


def problems_in_ladders(round_trips: int, chains: int) -> list[str]:
    if round_trips >= 2 * chains:
        return []
    return [
        f"Tempering made {round_trips / chains:.1f} round trips a chain, too few to weigh the modes. "
        "Raise draws or thin."
    ]


def unmixed_burn_in(steps: int, modes: int, kernel: str) -> str:
    seen = f"After {steps:,} steps of burn-in, the superchains still showed where they had started."
    if kernel == "gibbs":
        return f"{seen} Changes of one site can't cross between their states. Lower beta."
    if modes > 1:
        remedy = "Rule out all but one with a constraint" + ', or pass kernel="tempering"' * (
            kernel != "tempering"
        )
        return (
            f"{seen} The search found {modes} modes; if the chains can't cross between them, their weights "
            f"in the draws mean nothing. {remedy}."
        )
    return f"{seen} Check that the posterior is proper, or {_REPARAMETERISE}."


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


def _poor_mixing(summary: DrawSummary) -> Iterator[str]:
    def worst(badness: Array, bad: Array) -> str:
        return _listed([summary.names[row] for row in np.argsort(-badness, kind="stable") if bad[row]])

    columns, chains = summary.columns, len(summary.moves)
    broken = ~np.isfinite(columns["mean"] + columns["sd"])
    if broken.any() and chains * summary.draws > 1:
        yield f"The draws of {worst(1.0 * broken, broken)} overflow. Check that the posterior is proper."
    rhat = np.nan_to_num(columns["rhat"], nan=1.0, posinf=np.inf)
    most = _MOST_RHAT if summary.nested or chains < LEAST_NESTED_CHAINS else _MOST_SPLIT_RHAT_OF_MANY
    if rhat.max() > most:
        yield (
            f"R-hat is above {most} for {worst(rhat, rhat > most)} (at worst {rhat.max():.3f}): "
            "chains from different starts disagree. Ask for more draws; if it stays, look for separate "
            "modes, and check that the posterior is proper."
        )
    ess = np.nan_to_num(np.minimum(columns["ess_bulk"], columns["ess_tail"]), nan=np.inf)
    per_chain = min(_LEAST_ESS_PER_CHAIN, summary.draws / 10)
    if ess.min() < per_chain * chains:
        yield (
            f"The chains move slowly in {worst(-ess, ess < per_chain * chains)}: each is worth only "
            f"{ess.min() / chains:.1f} independent draws. Raise draws or thin, or {_REPARAMETERISE}."
        )
    elif ess.min() < _LEAST_ESS:
        yield (
            f"The effective sample size is under {_LEAST_ESS} for {worst(-ess, ess < _LEAST_ESS)} (at worst "
            f"{ess.min():.0f}), too few to trust the errors. Ask for more chains or draws."
        )
    if summary.drift.max() > _MOST_DRIFT:
        yield (
            f"The chains are still drifting in {worst(summary.drift, summary.drift > _MOST_DRIFT)}: their "
            f"halves differ by {summary.drift.max():.2f} standard deviations. Check that the posterior is "
            "proper, or raise thin."
        )


def _listed(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
