"""A finite Markov chain."""

import math
import re
from functools import cached_property, partial
from numbers import Integral
from typing import Any, Self, Unpack

import numpy as np
from scipy import sparse

from tallgrass.arguments import whole_number
from tallgrass.data.read import Data
from tallgrass.engine.plan import JobOptions
from tallgrass.errors import InputError
from tallgrass.graphs.adjacency import HeldAdjacency
from tallgrass.graphs.graph import read_graph
from tallgrass.graphs.node_values import NodeValues
from tallgrass.linalg.core.small import Floats, nonzero
from tallgrass.markov import mixing
from tallgrass.markov.analysis import analysis_of
from tallgrass.markov.conductance import Conductance, Flows
from tallgrass.markov.simulation import first_states, next_states
from tallgrass.markov.solve import solve_within, stationary_law
from tallgrass.markov.structure import Structure, distances, off_diagonal, periods_of, structure_of
from tallgrass.markov.transitions import read_transitions
from tallgrass.mcmc.own_kernel import UsersFunction, run_chains
from tallgrass.mcmc.samples import Samples

_MOST_ENTRIES = 1 << 27


class MarkovChain:
    """P[i, j] is the chance of moving from state i to state j. `states` has their names.

    Args:
        P: A dense or sparse square matrix whose rows sum to 1, or its file.
    """

    def __init__(self, P: Data) -> None:
        self.P, names = read_transitions(P)
        self.states: Any = np.arange(self.P.shape[0]) if names is None else np.array(names)
        self._moves = sparse.csr_array(self.P, copy=True)
        self._moves.sum_duplicates()
        self._moves.eliminate_zeros()
        self._rates = off_diagonal(self._moves)

    @classmethod
    def random_walk(cls, graph: Data) -> Self:
        """Follow an edge with a chance in step with its weight. A node without one keeps the walker."""
        graph = read_graph(graph)
        held = HeldAdjacency(graph.edges.parsed(), graph.reading)
        weights = held.degrees()[0]
        moves = sparse.diags_array(1 / nonzero(weights)) @ held.transposed.T + sparse.diags_array(
            1.0 * (weights == 0)
        )
        return cls._named(moves, held.nodes)

    @classmethod
    def metropolis(cls, graph: Data, target: Any) -> Self:
        """P[i, j] = min(1, target[j] / target[i]) / r for neighbours, where r is the largest degree."""
        graph = read_graph(graph)
        held = HeldAdjacency(graph.edges.parsed(), graph.undirected())
        law, (rows, columns) = (
            NodeValues(target, "target").shares(held.nodes),
            off_diagonal(held.transposed).nonzero(),
        )
        with np.errstate(all="ignore"):
            chances = np.fmin(1, law[columns] / law[rows]) / max(1, np.bincount(rows, minlength=1).max())
        moves = sparse.csr_array((chances, (rows, columns)), shape=held.transposed.shape)
        staying = 1 - moves.sum(axis=1)
        return cls._named(moves + sparse.diags_array(np.where(staying > 1e-14, staying, 0)), held.nodes)

    @classmethod
    def _named(cls, moves: Any, states: Any) -> Self:
        chain = cls(moves)
        chain.states = states
        return chain

    def __repr__(self) -> str:
        return f"MarkovChain of {len(self.states):,} states in {len(self._structure.closed):,} classes"

    @cached_property
    def classes(self) -> list[Any]:
        """The sets of states that reach one another, in the order of their first states."""
        return self._structure.members()

    @property
    def recurrent(self) -> Any:
        """Whether each state's class is closed."""
        return self._structure.closed[self._structure.labels]

    @cached_property
    def period(self) -> int:
        """Of several closed classes, the least common multiple of theirs."""
        return math.lcm(*np.unique(periods_of(self._moves, self._structure)[self._structure.closed]).tolist())

    @cached_property
    def is_reversible(self) -> bool:
        """Whether detailed balance holds, to nine digits, under every stationary law."""
        flows = sparse.diags_array(self._masses) @ self._rates
        return bool((abs(flows - flows.T) - 1e-9 * (flows + flows.T)).max() <= 1e-290)

    def stationary(self) -> Floats:
        if (count := int(self._structure.closed.sum())) > 1:
            raise InputError(
                f"The chain has {count:,} closed classes, so its stationary law is not unique. "
                "See stationary_laws()."
            )
        return self._masses.copy()

    def stationary_laws(self) -> Any:
        """A row for each closed class. It is sparse where it would be very large."""
        laws = self._membership().T @ sparse.diags_array(self._masses)
        return laws.toarray() if math.prod(laws.shape) <= _MOST_ENTRIES else laws

    def distribution(self, p0: Any, t: int) -> Floats:
        """After t steps from a state, or from a distribution."""
        return self._after(self._law(p0), whole_number("t", t, 0))[0]

    def average_distribution(self, p0: Any, t: int) -> Floats:
        """(p(0) + ... + p(t - 1)) / t."""
        return self._after(self._law(p0), whole_number("t", t))[1] / t

    def return_probabilities(self) -> Floats:
        """The chance that the chain, from each state, ever comes back to it."""
        chances = np.where(self.recurrent, 1.0, self._moves.diagonal())
        for label in np.flatnonzero(~self._structure.closed & (np.bincount(self._structure.labels) > 1)):
            chances[self.classes[label]] = 1 - 1 / np.diag(self._visits(self.classes[label]))
        return chances

    def return_times(self) -> Floats:
        """The mean number of steps until that: infinite for a transient state."""
        with np.errstate(divide="ignore", over="ignore"):
            return 1 / self._masses

    def expected_visits(self) -> Floats:
        """From state i to state j, the start included: infinite for a recurrent j that i can reach."""
        self._require_room(len(self.states), len(self.states))
        passing, visits = np.flatnonzero(~self.recurrent), np.zeros(self._moves.shape)
        for label in np.flatnonzero(self._structure.closed):
            visits[
                np.ix_(np.isfinite(distances(self._moves.T, self.classes[label])), self.classes[label])
            ] = np.inf
        if len(passing):
            visits[np.ix_(passing, passing)] = self._visits(passing)
        return visits

    def hitting_times(self, targets: Any) -> Floats:
        """The mean steps from each state to any of the targets: infinite if they might be missed."""
        outside = ~self._marked(targets)
        backward = (sparse.diags_array(1.0 * outside) @ self._rates).T.tocsr()
        backward.eliminate_zeros()
        lost = np.flatnonzero(np.isinf(distances(backward, np.flatnonzero(~outside))))
        times = np.where(np.isfinite(distances(backward, lost)), np.inf, 0.0)
        if len(sure := np.flatnonzero(outside & (times == 0))):
            times[sure] = solve_within(self._rates, sure, np.ones(len(sure)))
        return times

    def absorption_probabilities(self) -> Floats:
        """The chance of ending in each closed class, a column each, from each state."""
        membership, passing = self._membership(), np.flatnonzero(~self.recurrent)
        self._require_room(*membership.shape)
        chances: Floats = membership.toarray()
        if len(passing):
            chances[passing] = solve_within(self._rates, passing, self._rates[passing] @ chances)
        return chances

    def conductance(self, subset: Any = None) -> Conductance:
        """Q(S) / min(π(S), 1 - π(S)), for the stationary flow Q(S) out of S: of a subset, or the least."""
        if subset is None:
            return self._least_cut[0]
        flows, marked = Flows(self._rates, self.stationary()), self._marked(subset)
        if marked[flows.states].all() or not marked[flows.states].any():
            raise InputError("A cut needs stationary mass on both sides. Choose another subset.")
        value = flows.of_cut(marked[flows.states])
        return Conductance(value, value, np.flatnonzero(marked))

    def mixing_time(self, eps: float = 0.25) -> mixing.MixingTime:
        """The least t at which the average distribution is within eps of π, in L1, from every start."""
        check_distance(eps)
        law = self.stationary()
        cut, gap = (
            self._least_cut if np.count_nonzero(law) > 1 else (Conductance(0, 0, np.flatnonzero(law)), 0)
        )
        if len(law) <= mixing.MOST_EXACT:
            bounds = mixing.by_all_starts(self._moves.toarray(), law, eps)
        else:
            bounds = mixing.by_bounds(self._moves, law, eps, cut.subset, cut.upper, gap)
        with np.errstate(all="ignore"):
            return mixing.MixingTime(
                *bounds, float(-np.log(law.min()) / (np.float64(cut.upper) ** 2 * eps**3))
            )

    def simulate(
        self, chains: int, draws: int, start: Any = None, *, seed: int = 0, **job: Unpack[JobOptions]
    ) -> Samples:
        """Run many chains. `samples["state"]` has the state after each step.

        `start` is a state or a distribution. By default, the stationary law if unique, and else uniform.
        """
        if start is None:
            start = (
                self._masses
                if self._structure.closed.sum() == 1
                else np.full(len(self.states), 1 / len(self.states))
            )
        step, init = next_states(self._moves), partial(first_states, np.cumsum(self._law(start)))
        return run_chains(
            UsersFunction(step, "step", self._description()),
            UsersFunction(init, "init", init.args[0]),
            chains,
            draws,
            seed=seed,
            **job,
        )

    def plot(self) -> Any:
        """The stationary law and the distance to it, as a Matplotlib figure."""
        return analysis_of(self, 0.25).plot()

    def _description(self) -> object:
        return [self._moves.data, self._moves.indices, self._moves.indptr]

    @cached_property
    def _structure(self) -> Structure:
        return structure_of(self._moves)

    @cached_property
    def _masses(self) -> Floats:
        """Each state's mass under the stationary law of its own class."""
        masses, sizes = 1.0 * self.recurrent, np.bincount(self._structure.labels)
        for label in np.flatnonzero(self._structure.closed & (sizes > 1)):
            states = self.classes[label]
            masses[states] = stationary_law(
                self._rates if len(sizes) == 1 else self._rates[states][:, states]
            )
        return np.asarray(masses)

    @cached_property
    def _least_cut(self) -> tuple[Conductance, float]:
        if self._structure.closed.sum() > 1:
            return Conductance(0.0, 0.0, self.classes[int(np.argmax(self._structure.closed))]), 0.0
        flows = Flows(self._rates, self._masses)
        if len(flows.states) < 2:
            raise InputError("All the stationary mass is on one state, so there is no cut to measure.")
        cut, gap = flows.conductance()
        # Nothing is known of cuts among states whose mass is too small for floats.
        return (
            (cut, gap)
            if len(flows.states) == self.recurrent.sum()
            else (Conductance(0.0, cut.upper, cut.subset), 0.0)
        )

    def _membership(self) -> Any:
        states, closed = np.flatnonzero(self.recurrent), self._structure.closed
        columns = (np.cumsum(closed) - 1)[self._structure.labels[states]]
        return sparse.csr_array(
            (np.ones(len(states)), (states, columns)), shape=(len(self.states), closed.sum())
        )

    def _visits(self, states: Any) -> Floats:
        self._require_room(len(states), len(states))
        return solve_within(self._rates, states, np.eye(len(states)))

    def _after(self, law: Floats, steps: int) -> tuple[Floats, Floats]:
        """p(t), and the sum of those before it."""
        total, size = np.zeros_like(law), len(law)
        if (
            steps * (self._moves.nnz + 10_000) > steps.bit_length() * size**3 / 10
            and size**2 <= _MOST_ENTRIES
        ):
            for bit, (power, sums) in zip(
                range(steps.bit_length()), mixing.doublings(self._moves.toarray()), strict=False
            ):
                if steps >> bit & 1:
                    law, total = law @ power, total + law @ sums
            return law, total
        for _ in range(steps):
            law, total = law @ self._moves, total + law
        return law, total

    def _law(self, given: Any) -> Floats:
        if isinstance(given, Integral | str):
            return np.asarray(1.0 * self._marked(given))
        law = np.array(given, float)
        if law.shape != self.states.shape or not (law >= 0).all() or not abs(law.sum() - 1) < 1e-6:
            raise InputError(f"A start is a state, or {len(self.states):,} probabilities that sum to 1.")
        return law

    def _marked(self, states: Any) -> Any:
        """From positions, names or flags."""
        given, size = (
            np.atleast_1d(list(states) if isinstance(states, set | frozenset) else states),
            len(self.states),
        )
        if given.dtype == bool and given.shape == (size,):
            return given
        names = self.states.astype(str)
        # Where the states are whole numbers, a number is a name.
        are_numbers = given.dtype.kind not in "UO" and all(re.fullmatch(r"-?\d+", each) for each in names)
        known = (
            names.astype(float)
            if are_numbers
            else self.states
            if given.dtype.kind in "UO"
            else np.arange(size)
        )
        if not len(given) or not np.isin(given, known).all():
            ways = (
                f"their numbers, such as {names[0]}"
                if are_numbers
                else f"name, or by position from 0 to {size - 1}"
            )
            raise InputError(f"States are given by {ways}, not as {states!r:.60}.")
        return np.isin(known, given)

    def _require_room(self, rows: int, columns: int) -> None:
        if rows * columns > _MOST_ENTRIES:
            raise InputError(
                f"The answer needs {rows:,} x {columns:,} numbers; the limit is 1 GiB. Try hitting_times."
            )


def check_distance(eps: float) -> None:
    if not eps >= 1e-9:
        raise InputError(f"eps must be 1e-9 or more, not {eps!r}.")
