"""A finite Markov chain."""

import math
import re
from functools import cached_property, partial
from numbers import Integral
from typing import Any, Self, Unpack

import numpy as np
from scipy import sparse

from tallgrass.arguments import whole_number
from tallgrass.data.read import Data, read
from tallgrass.engine.plan import JobOptions
from tallgrass.errors import InputError
from tallgrass.graphs.adjacency import HeldAdjacency
from tallgrass.graphs.graph import read_graph
from tallgrass.graphs.node_values import NodeValues
from tallgrass.graphs.square import match_rows_to_columns, read_whole_matrix, split_row_labels
from tallgrass.linalg.core.small import Floats, nonzero
from tallgrass.markov import mixing
from tallgrass.markov.analysis import analyse
from tallgrass.markov.conductance import Conductance, Flows
from tallgrass.markov.solve import solve_stationary, solve_within
from tallgrass.markov.structure import Structure, distances, find_classes, find_periods, off_diagonal
from tallgrass.mcmc.own_kernel import State, Step, UsersFunction, run_chains
from tallgrass.mcmc.samples import Samples

_MOST_ENTRIES = 1 << 27


class MarkovChain:
    """P[i, j] is the probability of moving from state i to state j. `states` has their names.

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
        """Follow an edge with a probability in proportion to its weight. A node without one is absorbing."""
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
        pi, (rows, columns) = (
            NodeValues(target, "target").shares(held.nodes),
            off_diagonal(held.transposed).nonzero(),
        )
        with np.errstate(all="ignore"):
            probabilities = np.fmin(1, pi[columns] / pi[rows]) / max(1, np.bincount(rows, minlength=1).max())
        moves = sparse.csr_array((probabilities, (rows, columns)), shape=held.transposed.shape)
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
        return math.lcm(
            *np.unique(find_periods(self._moves, self._structure)[self._structure.closed]).tolist()
        )

    @cached_property
    def is_reversible(self) -> bool:
        """Whether detailed balance holds, to nine digits, under every stationary distribution."""
        flows = sparse.diags_array(self._masses) @ self._rates
        return bool((abs(flows - flows.T) - 1e-9 * (flows + flows.T)).max() <= 1e-290)

    def stationary(self) -> Floats:
        if (count := int(self._structure.closed.sum())) > 1:
            raise InputError(
                f"The chain has {count:,} closed classes, so its stationary distribution is not unique. "
                "See stationary_laws()."
            )
        return self._masses.copy()

    def stationary_laws(self) -> Any:
        """A row for each closed class. It is sparse where it would be very large."""
        pis = self._membership().T @ sparse.diags_array(self._masses)
        return pis.toarray() if math.prod(pis.shape) <= _MOST_ENTRIES else pis

    def distribution(self, p0: Any, t: int) -> Floats:
        """After t steps from a state, or from a distribution."""
        return self._advance(self._check_distribution(p0), whole_number("t", t, 0))[0]

    def average_distribution(self, p0: Any, t: int) -> Floats:
        """(p(0) + ... + p(t - 1)) / t."""
        return self._advance(self._check_distribution(p0), whole_number("t", t))[1] / t

    def return_probabilities(self) -> Floats:
        """The probability that the chain, from each state, ever comes back to it."""
        probabilities = np.where(self.recurrent, 1.0, self._moves.diagonal())
        for label in np.flatnonzero(~self._structure.closed & (np.bincount(self._structure.labels) > 1)):
            probabilities[self.classes[label]] = 1 - 1 / np.diag(self._visits(self.classes[label]))
        return probabilities

    def return_times(self) -> Floats:
        """The mean number of steps until that: infinite for a transient state."""
        with np.errstate(divide="ignore", over="ignore"):
            return 1 / self._masses

    def expected_visits(self) -> Floats:
        """From state i to state j, the start included: infinite for a recurrent j that i can reach."""
        self._require_memory(len(self.states), len(self.states))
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
        outside = ~self._mark(targets)
        backward = (sparse.diags_array(1.0 * outside) @ self._rates).T.tocsr()
        backward.eliminate_zeros()
        lost = np.flatnonzero(np.isinf(distances(backward, np.flatnonzero(~outside))))
        times = np.where(np.isfinite(distances(backward, lost)), np.inf, 0.0)
        if len(sure := np.flatnonzero(outside & (times == 0))):
            times[sure] = solve_within(self._rates, sure, np.ones(len(sure)))
        return times

    def absorption_probabilities(self) -> Floats:
        """The probability of ending in each closed class, a column each, from each state."""
        membership, passing = self._membership(), np.flatnonzero(~self.recurrent)
        self._require_memory(*membership.shape)
        probabilities: Floats = membership.toarray()
        if len(passing):
            probabilities[passing] = solve_within(self._rates, passing, self._rates[passing] @ probabilities)
        return probabilities

    def conductance(self, subset: Any = None) -> Conductance:
        """Q(S) / min(π(S), 1 - π(S)), for the stationary flow Q(S) out of S: of a subset, or the least."""
        if subset is None:
            return self._least_cut[0]
        flows, marked = Flows(self._rates, self.stationary()), self._mark(subset)
        if marked[flows.states].all() or not marked[flows.states].any():
            raise InputError("A cut needs stationary mass on both sides. Choose another subset.")
        value = flows.of_cut(marked[flows.states])
        return Conductance(value, value, np.flatnonzero(marked))

    def mixing_time(self, eps: float = 0.25) -> mixing.MixingTime:
        """The least t at which the average distribution is within eps of π, in L1, from every start."""
        check_distance(eps)
        pi = self.stationary()
        cut, gap = self._least_cut if np.count_nonzero(pi) > 1 else (Conductance(0, 0, np.flatnonzero(pi)), 0)
        if len(pi) <= mixing.MOST_EXACT:
            bounds = mixing.by_all_starts(self._moves.toarray(), pi, eps)
        else:
            bounds = mixing.by_bounds(self._moves, pi, eps, cut.subset, cut.upper, gap)
        with np.errstate(all="ignore"):
            return mixing.MixingTime(
                *bounds, float(-np.log(pi.min()) / (np.float64(cut.upper) ** 2 * eps**3))
            )

    def simulate(
        self, chains: int, draws: int, start: Any = None, *, seed: int = 0, **job: Unpack[JobOptions]
    ) -> Samples:
        """Run many chains. `samples["state"]` has the state after each step.

        `start` is a state or a distribution. By default, the stationary one if unique, and else uniform.
        """
        if start is None:
            start = (
                self._masses
                if self._structure.closed.sum() == 1
                else np.full(len(self.states), 1 / len(self.states))
            )
        step, init = (
            make_step(self._moves),
            partial(draw_first_states, np.cumsum(self._check_distribution(start))),
        )
        return run_chains(
            UsersFunction(step, "step", self._description()),
            UsersFunction(init, "init", init.args[0]),
            chains,
            draws,
            seed=seed,
            **job,
        )

    def plot(self) -> Any:
        """The stationary distribution and the distance to it, as a Matplotlib figure."""
        return analyse(self, 0.25).plot()

    def _description(self) -> object:
        return [self._moves.data, self._moves.indices, self._moves.indptr]

    @cached_property
    def _structure(self) -> Structure:
        return find_classes(self._moves)

    @cached_property
    def _masses(self) -> Floats:
        """Each state's mass under the stationary distribution of its own class."""
        masses, sizes = 1.0 * self.recurrent, np.bincount(self._structure.labels)
        for label in np.flatnonzero(self._structure.closed & (sizes > 1)):
            states = self.classes[label]
            masses[states] = solve_stationary(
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
        self._require_memory(len(states), len(states))
        return solve_within(self._rates, states, np.eye(len(states)))

    def _advance(self, masses: Floats, steps: int) -> tuple[Floats, Floats]:
        """p(t), and the sum of those before it."""
        total, size = np.zeros_like(masses), len(masses)
        if (
            steps * (self._moves.nnz + 10_000) > steps.bit_length() * size**3 / 10
            and size**2 <= _MOST_ENTRIES
        ):
            for bit, (power, sums) in zip(
                range(steps.bit_length()), mixing.doublings(self._moves.toarray()), strict=False
            ):
                if steps >> bit & 1:
                    masses, total = masses @ power, total + masses @ sums
            return masses, total
        for _ in range(steps):
            masses, total = masses @ self._moves, total + masses
        return masses, total

    def _check_distribution(self, given: Any) -> Floats:
        if isinstance(given, Integral | str):
            return np.asarray(1.0 * self._mark(given))
        masses = np.array(given, float)
        if masses.shape != self.states.shape or not (masses >= 0).all() or not abs(masses.sum() - 1) < 1e-6:
            raise InputError(f"A start is a state, or {len(self.states):,} probabilities that sum to 1.")
        return masses

    def _mark(self, states: Any) -> Any:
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

    def _require_memory(self, rows: int, columns: int) -> None:
        if rows * columns > _MOST_ENTRIES:
            raise InputError(
                f"The answer needs {rows:,} x {columns:,} numbers; the limit is 1 GiB. Try hitting_times."
            )


def check_distance(eps: float) -> None:
    if not eps >= 1e-9:
        raise InputError(f"eps must be 1e-9 or more, not {eps!r}.")


def draw_first_states(totals: Any, rng: np.random.Generator, count: int) -> State:
    return {"state": np.searchsorted(totals, rng.random(count) * totals[-1], "right")}


def make_step(moves: Any) -> Step:
    return partial(_step, np.append(0, np.cumsum(moves.data)), moves.indptr, moves.indices.astype(np.int64))


def _step(totals: Any, starts: Any, targets: Any, state: State, rng: np.random.Generator) -> State:
    first, stop = starts[state["state"]], starts[state["state"] + 1]
    drawn = totals[first] + rng.random(len(first)) * (totals[stop] - totals[first])
    return {"state": targets[np.minimum(np.searchsorted(totals, drawn, "right"), stop) - 1]}


def read_transitions(given: Data) -> tuple[Any, list[str] | None]:
    """The matrix, dense or CSR as it was given, and the states' names if its columns have any."""
    table, labels = split_row_labels(read(given))
    if table.rows != table.width or table.cells or not table.rows:
        raise InputError(
            f"{table.label} has {table.rows:,} rows and {table.width:,} columns, but a transition matrix is "
            "square. For a walk on a list of edges, use MarkovChain.random_walk (--graph)."
        )
    matrix = read_whole_matrix(table, match_rows_to_columns(table, labels), table.sparse)
    rows, columns = (matrix < 0).nonzero()
    if len(rows):
        raise InputError(
            f"{table.label}, row {rows[0]}, column {columns[0]}: a probability can't be negative."
        )
    tolerance, sums = 1e-6 if table.dtype == np.float32 else 1e-9, matrix.sum(axis=1)
    for row in np.flatnonzero(np.abs(sums - 1) > tolerance)[:1]:
        transposed = np.abs(matrix.sum(axis=0) - 1).max() <= tolerance
        remedy = "Its columns do, so pass its transpose." if transposed else "Divide each row by its sum."
        raise InputError(
            f"{table.label}, row {row} (counting from 0) sums to {sums[row]:.12g}, not to 1. {remedy}"
        )
    names = table.given_names
    return matrix, None if names == [f"x{at}" for at in range(table.width)] else names
