"""Independence Metropolis-Hastings. Proposals don't depend on the chains, so one pass scores thousands."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, Unpack

import numpy as np
from scipy.special import gammaln, softmax

from tallgrass.arguments import whole_number
from tallgrass.data.read import Data, Missing
from tallgrass.data.table import Table
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Cost, Plan, TallOptionsBesideMissing
from tallgrass.engine.run import Run
from tallgrass.linalg.core.summarize import estimate_summary_cost
from tallgrass.mcmc.conclusion import conclude, judge
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics.verdict import Circumstances
from tallgrass.mcmc.drawing import draw
from tallgrass.mcmc.glm.posterior import Posterior, posterior_of
from tallgrass.mcmc.goal import Length
from tallgrass.mcmc.layout import POSTERIOR, Layout, Variable, draws_cost
from tallgrass.mcmc.samples import Samples
from tallgrass.stats.priors import read_prior
from tallgrass.stats.regression.observations import check_columns
from tallgrass.stats.regression.roles import Roles, assign_roles
from tallgrass.streams import stream

_STUDENT_DF = 4
_SEGMENT = 25
_WARMUP = 12
_LONGEST_STRIDE = 32
_PILOT_ROUNDS = (512, 4096, 16384, 16384)


class _Proposal(NamedTuple):
    """A normal, and with probability `heavy` a Student t, whose tails outweigh any posterior's here."""

    centre: Array
    root: Array
    heavy: float

    def draw(self, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Points and their log densities."""
        size = len(self.centre)
        spread = np.where(
            rng.random(count) < self.heavy, np.sqrt(_STUDENT_DF / rng.chisquare(_STUDENT_DF, count)), 1
        )
        white = rng.standard_normal((size, count)) * spread
        squares, power = (white**2).sum(axis=0), (_STUDENT_DF + size) / 2
        constant = gammaln(power) - gammaln(_STUDENT_DF / 2) - size / 2 * np.log(_STUDENT_DF / 2)
        student = np.log(self.heavy) + constant - power * np.log1p(squares / _STUDENT_DF)
        return self.centre[:, None] + self.root @ white, np.logaddexp(
            np.log1p(-self.heavy) - squares / 2, student
        )


def _cost(family: str, chains: int, draws: int, table: Table) -> Cost:
    drawn, summary = (
        draws_cost({"coef": Variable((table.width,))}, chains, draws),
        estimate_summary_cost(table),
    )
    scoring = 0 if family == "gaussian" else 3 + math.ceil(draws / _SEGMENT)
    return summary._replace(
        memory=summary.memory + drawn.memory, stored=drawn.stored, files=drawn.files
    ).more(scoring, 1 + scoring + 50 * bool(scoring))


@operation(grows=("draws",))
def sample_glm(
    data: Data,
    formula: Data,
    family: Literal["logistic", "poisson", "gaussian"] = "logistic",
    prior: Mapping[str, Any] | None = None,
    chains: int = 64,
    draws: int = 100,
    *,
    missing: Missing = "error",
    intercept: bool = True,
    seed: int = 0,
    **job: Unpack[TallOptionsBesideMissing],
) -> Plan[Samples]:
    """Draw from the exact posterior of a generalised linear model on tall data.

    Args:
        data: The table, or the predictors alone.
        formula: A formula of the table's columns, or the response as data.
        family: The distribution of the response.
        prior: A normal prior on the coefficients, as a dict of mean and cov. By default a weak one, scaled
            to the columns.
        chains: How many chains to run. Each draw of each costs a product with all the rows.
        draws: The draws kept from each chain. A larger number on the same out extends the run.
        missing: Whether a missing or infinite value in a column used is an error, or drops its row.
        intercept: Whether to fit one.
        seed: Fixes all random numbers.
    """
    whole_number("chains", chains)
    whole_number("draws", draws)
    given = read_prior(prior, required=("cov",), optional=("mean",))
    table, roles = assign_roles(data, formula, intercept, missing)
    check_columns(table, roles)
    return Plan(
        lambda run, table: _sample(run, table, roles, family, given, chains, draws, seed),
        [table],
        cost=partial(_cost, family, chains, draws),
        arguments={"roles": roles, "intercept": roles.intercept},
    )


def _sample(
    run: Run,
    table: Table,
    roles: Roles,
    family: str,
    given: Mapping[str, Array] | None,
    chains: int,
    draws: int,
    seed: int,
) -> Samples:
    with np.errstate(all="ignore"):
        posterior = posterior_of(run, table, roles, family, given)
        proposal, stride = _tune(posterior, seed)
        # A short last segment is scored whole, so that a longer run has the same bits.
        steps = [_WARMUP, *[_SEGMENT] * math.ceil(draws / _SEGMENT)]
        weights = []
        for stage, count in enumerate(steps):
            points, log_densities = proposal.draw(count * stride * chains, stream(seed, "proposals", stage))
            weights.append((posterior.logps(points) - log_densities).reshape(count, stride, chains))

    walk = _Walk(proposal, weights, posterior.turn, posterior.shift, posterior.noise, seed)
    start, _ = walk.through(0, (np.zeros((len(proposal.centre), chains)), np.full(chains, -np.inf)))
    variables = {"coef": Variable((len(posterior.names),), dims=("term",))}
    variables |= {} if posterior.noise is None else {"sigma": Variable()}
    names, seen = [*posterior.names, *list(variables)[1:]], Circumstances("independence")
    found = draw(
        run,
        partial(_segment, walk),
        [start],
        Layout(chains, chains, _SEGMENT),
        {POSTERIOR: variables},
        Length(chains, draws, None, chains),
        lambda arrays: judge(run, arrays, seen, superchains=False, names=names),
    )
    coords = {"term": np.array(posterior.names)}
    return conclude(run, *found, seen.kernel, _WARMUP, coords=coords, names=names, prior=posterior.prior)


def _tune(posterior: Posterior, seed: int) -> tuple[_Proposal, int]:
    """Laplace's fit, or where that is poor the importance-weighted moments; and the proposals in a step."""
    proposal = _Proposal(*posterior.laplace(), heavy=0.1)
    for number, count in enumerate(_PILOT_ROUNDS, 1):
        points, log_densities = proposal.draw(count, stream(seed, "pilot", number))
        weights = softmax(posterior.logps(points) - log_densities)
        effective = 1 / np.sum(weights**2)
        if effective > 0.85 * count or number == len(_PILOT_ROUNDS):
            break
        trust = effective / (effective + 5 * len(points))
        white = np.linalg.solve(proposal.root, points - proposal.centre[:, None])
        covariance = trust * np.atleast_2d(np.cov(white, aweights=weights, ddof=0)) + (1 - trust) * np.eye(
            len(white)
        )
        centre = proposal.centre + trust * proposal.root @ (white @ weights)
        proposal = _Proposal(centre, proposal.root @ np.linalg.cholesky(covariance), heavy=0.25)
    # A chain at the heaviest point stays for about weight x count proposals.
    return proposal, int(
        np.clip(round(max(count / effective, weights.max() * count / 2)), 1, _LONGEST_STRIDE)
    )


class _Walk(NamedTuple):
    """`weights` are each stage's log ratios of posterior to proposal, by step, proposal and chain."""

    proposal: _Proposal
    weights: list[Array]
    turn: Array
    shift: Array
    noise: float | None
    seed: int

    @np.errstate(all="ignore")
    def through(self, stage: int, state: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        """The last state, and the points kept: chains by steps by coordinates."""
        weights, (position, weight) = self.weights[stage], state
        points, _ = self.proposal.draw(weights.size, stream(self.seed, "proposals", stage))
        points = points.reshape(-1, *weights.shape)
        bars = stream(self.seed, "accept", stage).standard_exponential(weights.shape)
        kept = []
        for step, turn in np.ndindex(weights.shape[:2]):
            taken = weights[step, turn] + bars[step, turn] > weight
            position, weight = (
                np.where(taken, points[:, step, turn], position),
                np.where(taken, weights[step, turn], weight),
            )
            kept += [position.T] * (turn + 1 == weights.shape[1])
        return (position, weight), np.stack(kept, axis=1)


def _segment(
    walk: _Walk, state: Any, block_number: int, segment: int, length: int
) -> tuple[Any, dict[str, Array]]:
    state, points = walk.through(1 + segment, state)
    chunks = {f"{POSTERIOR}/coef": (points[..., : len(walk.shift)] @ walk.turn.T + walk.shift)[:, :length]}
    if walk.noise is not None:
        chunks[f"{POSTERIOR}/sigma"] = walk.noise * np.exp(points[:, :length, -1])
    return state, chunks
