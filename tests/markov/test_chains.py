import itertools

import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import tallgrass as tg
from tallgrass.cli.main import main
from tallgrass.markov import conductance, mixing, solve

INF = np.inf
GAMBLE = np.array([[2, 0, 0, 0, 0], [1, 0, 1, 0, 0], [0, 1, 0, 1, 0], [0, 0, 1, 0, 1], [0, 0, 0, 0, 2]]) / 2


def random_chain(seed, size):
    rng = np.random.default_rng(seed)
    moves = (
        rng.random((size, size)) ** 6 * (rng.random((size, size)) < 3 / size)
        + np.roll(np.eye(size), 1, 1) / 30
    )
    moves += moves.T * (seed % 2)
    return moves / moves.sum(axis=1, keepdims=True)


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_the_gamblers_ruin(layout):
    chain = tg.MarkovChain(layout(GAMBLE))
    assert [each.tolist() for each in chain.classes] == [[0], [1, 2, 3], [4]]
    assert chain.recurrent.tolist() == [True, False, False, False, True]
    assert_array_equal(chain.stationary_laws(), np.eye(5)[[0, 4]])
    assert_allclose(chain.absorption_probabilities()[:, 1], np.arange(5) / 4)
    assert_allclose(chain.hitting_times([0, 4]), [0, 3, 4, 3, 0])
    assert_array_equal(chain.hitting_times(4), [INF, INF, INF, INF, 0])
    assert_allclose(chain.return_probabilities(), [1, 1 / 3, 1 / 2, 1 / 3, 1])
    assert_array_equal(chain.return_times(), [1, INF, INF, INF, 1])
    assert_allclose(chain.expected_visits()[:2], [[INF, 0, 0, 0, 0], [INF, 1.5, 1, 0.5, INF]])
    with pytest.raises(tg.InputError, match="not unique"):
        chain.stationary()


def test_tiny_rates_keep_their_digits():
    chain = tg.MarkovChain([[1, 1e-17], [2e-17, 1]])
    assert_allclose(chain.stationary(), [2 / 3, 1 / 3], rtol=1e-15)
    assert_allclose(chain.hitting_times(1), [1e17, 0])
    assert_allclose(chain.conductance().upper, 2e-17)


@pytest.mark.slow
def test_a_million_states():
    states = np.arange(size := 1_000_000)
    targets = np.append(0 * states, np.minimum(states + 1, size - 1))
    law = tg.MarkovChain(
        sparse.coo_array((np.full(2 * size, 0.5), (np.tile(states, 2), targets)))
    ).stationary()
    assert_allclose(law[:800], 0.5 ** np.arange(1, 801), rtol=1e-12)


@pytest.mark.parametrize("seed", range(4))
def test_large_chains_solve_their_equations_by_every_route(seed, monkeypatch):
    moves = random_chain(seed, 600)
    if seed == 2:
        moves = (
            0.6 * np.roll(np.eye(600), 1, 1)
            + 0.3 * np.roll(np.eye(600), -1, 1)
            + 0.1 * np.roll(np.eye(600), 2, 1)
        )
        moves[:9] = np.roll(np.eye(600), 1, 1)[:9]
    for most in (2500, 10):
        monkeypatch.setattr(solve, "_MOST_DENSE", most)
        chain = tg.MarkovChain(sparse.csr_array(moves))
        law, times = chain.stationary(), chain.hitting_times(0)
        assert_allclose(law @ moves, law, rtol=1e-9)
        assert 1 + moves[0] @ times == pytest.approx(1 / law[0])
        assert chain.is_reversible == bool(seed % 2)


def test_distributions_periods_walks_and_metropolis():
    moves = random_chain(0, 6)
    steps = [np.linalg.matrix_power(moves, t)[2] for t in range(38)]
    chain = tg.MarkovChain(moves)
    assert_allclose(chain.distribution(2, 37), steps[-1])
    assert_allclose(chain.average_distribution(np.eye(6)[2], 37), np.mean(steps[:-1], axis=0))
    assert_allclose(chain.distribution(0, 10**15), chain.stationary())
    periods = [
        tg.MarkovChain.random_walk(each).period
        for each in (nx.cycle_graph(6), nx.cycle_graph(5), nx.cycle_graph(5, nx.DiGraph))
    ]
    assert periods == [2, 1, 5]
    assert_allclose(tg.MarkovChain.random_walk(nx.star_graph(3)).stationary(), np.array([3, 1, 1, 1]) / 6)
    chain = tg.MarkovChain.metropolis(nx.star_graph(3), [2, 1, 3, 4])
    assert_allclose(chain.P.toarray()[0], [1 / 6, 1 / 6, 1 / 3, 1 / 3])
    assert_allclose(chain.stationary(), [0.2, 0.1, 0.3, 0.4])


@pytest.mark.parametrize("seed", range(24))
def test_exact_values_equal_brute_force_and_intervals_hold_them(seed, monkeypatch):
    size, eps = 3 + seed // 2, [0.5, 0.2, 0.05][seed % 3]
    moves = random_chain(seed, size)
    chain = tg.MarkovChain(moves)
    law = chain.stationary()
    cuts = np.array(list(itertools.product([0.0, 1.0], repeat=size))[1:-1])
    least = ((cuts * law @ moves * (1 - cuts)).sum(axis=1) / np.minimum(cuts @ law, (1 - cuts) @ law)).min()
    power, total, time = np.eye(size), np.eye(size), 1
    while np.abs(total / time - law).sum(axis=1).max() > eps:
        power = power @ moves
        total, time = total + power, time + 1
    cut, mixed = chain.conductance(), chain.mixing_time(eps)
    assert_allclose([cut.lower, cut.upper, chain.conductance(cut.subset).upper], least)
    assert (mixed.lower, mixed.upper) == (time, time)

    monkeypatch.setattr(conductance, "MOST_EXACT", 0)
    monkeypatch.setattr(mixing, "MOST_EXACT", 0)
    for gap in (conductance.Flows._gap, lambda flows: (0.0, np.zeros((size, 0)))):
        monkeypatch.setattr(conductance.Flows, "_gap", gap)
        chain = tg.MarkovChain(moves)
        assert 0 < chain.conductance().lower <= least * (1 + 1e-12) <= chain.conductance().upper * (1 + 2e-12)
        assert chain.mixing_time(eps).lower <= time <= chain.mixing_time(eps).upper < INF


@pytest.mark.parametrize(
    ("graph", "known"),
    [
        (nx.cycle_graph(16), 2 / 16),
        (nx.cycle_graph(3000), 2 / 3000),
        (nx.complete_graph(10), 5 / 9),
        (nx.complete_graph(40), 20 / 39),
        (nx.grid_2d_graph(4, 4), 4 / 24),
        (nx.grid_2d_graph(50, 50), 50 / 4900),
    ],
)
def test_the_ring_the_clique_and_the_grid(graph, known):
    found = tg.MarkovChain.random_walk(graph).conductance()
    assert found.upper == pytest.approx(known)
    assert 0 < found.lower <= found.upper


def test_simulation_follows_the_matrix():
    moves = np.array([[0.5, 0.5, 0], [0.1, 0.2, 0.7], [0.6, 0, 0.4]])
    states = tg.MarkovChain(moves).simulate(1000, 100, start=0)["state"].compute()
    counts = np.bincount((3 * states[:, :-1] + states[:, 1:]).ravel(), minlength=9).reshape(3, 3)
    assert_allclose(counts / counts.sum(axis=1, keepdims=True), moves, atol=0.01)
    assert set(states[:, 0]) == {0, 1}


@pytest.mark.parametrize(
    ("moves", "message"),
    [
        ([[0.9, 0.5], [0.1, 0.5]], "transpose"),
        ([[1, 0], [0.3, 0.6]], "row 1 .*sums to 0.9"),
        ([[1.5, -0.5], [0, 1]], "row 0, column 1"),
        ([[1, 0], [np.nan, 1]], "row 1, column 0"),
        ([[1, 0, 0], [0, 1, 0]], "square"),
    ],
)
def test_a_faulty_matrix_is_explained(moves, message):
    with pytest.raises(tg.InputError, match=message):
        tg.MarkovChain(moves)


@pytest.mark.parametrize(
    "text", [",sun,rain\nsun,0.9,0.1\nrain,0.5,0.5\n", "from;sun;rain\nsun;0,9;0,1\nrain;0,5;0,5\n"]
)
def test_the_command_prints_the_whole_analysis(text, tmp_path, capsys):
    (tmp_path / "weather.csv").write_text(text)
    assert main(["markov", str(tmp_path / "weather.csv"), "--out", str(tmp_path / "job")]) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ["sun", "0.833333", "mixing time", "conductance", "no guarantee"])
    assert tg.load(tmp_path / "job").conductance == [pytest.approx(0.5)] * 2
