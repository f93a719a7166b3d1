import gzip
import json
from itertools import pairwise

import igraph
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.io
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.metrics import normalized_mutual_info_score

import tallgrass as tg
from tallgrass.cli.main import main
from tallgrass.graphs import adjacency

EDGES = np.random.default_rng(0).integers(40, size=(300, 2))
WEIGHTS = np.random.default_rng(1).integers(1, 5, 300) / 2


def real_graph(reference_data, name):
    facts = json.loads((reference_data / "graphs/reference.json").read_text())[name]
    path = reference_data / "graphs" / facts["edges"]
    labels = facts.get("labels") and np.loadtxt(path.with_name(facts["labels"]), int)[:, 1]
    return tg.read_graph(path, facts["directed"]), np.loadtxt(path, int), labels


@pytest.mark.parametrize("name", ["karate", "dolphins", "football", "polblogs", "email-Eu-core", "wiki-Vote"])
def test_pagerank_is_within_its_bound_of_igraph(name, reference_data):
    graph, edges, _ = real_graph(reference_data, name)
    peer = igraph.Graph(np.searchsorted(graph.nodes, edges), directed=graph.directed).pagerank()
    for tol in (1e-3, 1e-10):
        ranks = tg.pagerank(graph, tol=tol)
        assert np.abs(ranks.scores - peer).sum() <= ranks.error_bound <= tol


@pytest.mark.parametrize(("name", "tolerance"), [("pr-directed", 1e-7), ("pr-undirected", 1e-4)])
def test_graphalytics(name, tolerance, reference_data):
    path = reference_data / "graphs/graphalytics" / name
    nodes, scores = np.loadtxt(f"{path}.pagerank").T
    ranks = tg.pagerank(tg.read_graph(f"{path}.edges", directed=name == "pr-directed"))
    assert_array_equal(ranks.nodes, np.sort(nodes))
    assert_allclose(ranks.scores, scores[np.argsort(nodes)], rtol=tolerance)


def test_closed_forms():
    path = tg.read_graph([[0, 1], [1, 2]], kind="edges")
    assert_allclose(tg.pagerank(path).scores, [0.1844, 0.3412, 0.4744], atol=1e-4)
    assert tg.pagerank([("a", "b")], personalization={"b": 1}).top() == [("b", 1), ("a", 0)]
    starts = (4 * np.arange(500_000)[:, None] + np.arange(3)).ravel()
    scores = tg.pagerank(np.column_stack([starts, starts + 1])).scores.reshape(-1, 4)
    assert_allclose(scores[[0, -1]] / scores[0, 0], [[1, 1.85, 2.5725, 3.186625]] * 2)


def test_every_kind_of_source_gives_networkxs_weighted_personalised_ranks(tmp_path):
    peer = nx.MultiDiGraph()
    peer.add_nodes_from(range(40))
    peer.add_weighted_edges_from(zip(*EDGES.T.tolist(), WEIGHTS, strict=True))
    wanted = list(nx.pagerank(peer, 0.7, {3: 1, 5: 2}, tol=1e-15, max_iter=999).values())
    frame = pd.DataFrame({"when": "noon", "to": EDGES[:, 1], "from": EDGES[:, 0], "weight": WEIGHTS})
    matrix = sparse.coo_array((WEIGHTS, EDGES.T))
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    scipy.io.mmwrite(tmp_path / "a.mtx", matrix)
    sparse.save_npz(tmp_path / "a.npz", matrix.tocsr())
    lines = [f"  {a}\t {b}  {weight}\n" for (a, b), weight in zip(EDGES, WEIGHTS, strict=True)]
    text = "".join(["# Nodes: 40 Edges: 300\n% 1 2\n", *lines[:250], "# a note\n\n", *lines[250:]])
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(text.encode()))
    for source in [
        peer,
        frame,
        matrix,
        matrix.toarray(),
        np.column_stack([EDGES, WEIGHTS]),
        *tmp_path.iterdir(),
    ]:
        assert_allclose(
            tg.pagerank(source, 0.7, {3: 1, 5: 2}).scores, wanted, atol=1e-10, err_msg=str(source)
        )


def test_ids_come_back_as_given(tmp_path, capsys):
    ids = ["7", str(2**53 + 1), "1" * 22, "007", "NA", "=1+1"]
    (tmp_path / "a.txt").write_text("".join(f"{a} {b}\n" for a, b in pairwise(ids)))
    assert sorted(tg.read_graph(tmp_path / "a.txt").nodes) == sorted(ids)
    assert main(["pagerank", str(tmp_path / "a.txt"), "--top", "2", "--out", str(tmp_path / "job")]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[-2:]] == ["=1+1", "NA"]
    assert sorted(tg.load(tmp_path / "job").nodes) == sorted(ids)
    assert tg.pagerank(np.array([[2**53, 2**53 + 1]])).nodes.tolist() == [2**53, 2**53 + 1]
    assert tg.pagerank(nx.grid_2d_graph(3, 3)).top(1)[0][0] == (1, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2 1\n2 3 1\n3 4 -2\n", "line 3.*0 or more"),
        ("1 2\n2 3\n3\n4 5\n", "line 3"),
        ("1\n2 3\n3 4\n4 5\n", "line 2"),
        ("1,2\n2,\n", "line 2.*missing"),
        ("1 2 1\n2 3 x\n", "line 2.*weights"),
        ("a,b,time\n1,2,3\n", "--columns"),
    ],
)
def test_a_bad_line_is_named(text, message, tmp_path):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(tg.InputError, match=message):
        tg.pagerank(tmp_path / "a.txt")


@pytest.mark.parametrize(
    "ids", [lambda ends: ends, lambda ends: ends * 10**15, lambda ends: ends.astype(str)]
)
def test_stored_blocks_agree_with_a_graph_in_memory_and_resume(ids, monkeypatch, two_workers, tmp_path):
    pd.DataFrame({"source": ids(EDGES[:, 0]), "target": ids(EDGES[:, 1]), "weight": WEIGHTS}).to_parquet(
        path := tmp_path / "a.parquet", row_group_size=50
    )
    graph = tg.read_graph(tg.read(path).replanned(50))
    held = [tg.pagerank(graph), tg.hits(graph, tol=1e-5), tg.communities(graph)]
    monkeypatch.setattr(adjacency, "MOST_HELD_EDGES", 10)
    monkeypatch.setattr(adjacency, "BLOCK_EDGES", 100)
    stored = [tg.pagerank(graph), tg.hits(graph, tol=1e-5), tg.communities(graph)]
    for ours, theirs, field in zip(stored, held, ["scores", "hubs", "labels"], strict=True):
        assert_array_equal(ours.nodes, theirs.nodes)
        assert_allclose(getattr(ours, field), getattr(theirs, field), atol=1e-14)
    with pytest.warns(tg.ConvergenceWarning, match="Raise max_iter"):
        tg.pagerank(graph, max_iter=4, out=tmp_path / "job", client=two_workers)
    assert tg.pagerank(graph, out=tmp_path / "job").to_dict() == stored[0].to_dict()


def test_hits_matches_the_svd_and_knows_when_it_is_not_unique():
    u, s, vt = np.linalg.svd(sparse.coo_array((WEIGHTS, EDGES.T)).toarray())
    found = tg.hits(np.column_stack([EDGES, WEIGHTS]))
    assert_allclose(
        [found.hubs, found.authorities], [u[:, 0] / u[:, 0].sum(), vt[0] / vt[0].sum()], atol=1e-10
    )
    assert (found.unique, found.singular_value) == (True, pytest.approx(s[0]))
    path = tg.hits(nx.path_graph(3))
    assert not path.unique
    assert min(path.hubs.min(), path.authorities.min()) >= 0


@pytest.mark.parametrize("ratio", [1, 0.993, 1e-3])
def test_hits_takes_few_passes_whatever_the_gap(ratio):
    edges = np.random.default_rng(0).integers(300, size=(1500, 2))
    weights = np.repeat([1e200, 1e200 * ratio], len(edges))
    found = tg.hits(np.column_stack([np.vstack([edges, edges + 300]), weights]))
    top = np.abs(np.linalg.svd(sparse.coo_array((np.ones(len(edges)), edges.T)).toarray())[2][0])
    expected = np.append(top, top * (ratio == 1))
    assert np.abs(found.authorities - expected / expected.sum()).sum() < 1e-10
    assert (found.unique, found.converged) == (ratio < 1, True)
    assert found.iterations <= 50


@pytest.mark.parametrize(
    ("parts", "unique"),
    [
        ([nx.cycle_graph(40)], False),
        ([nx.cycle_graph(41)], True),
        ([nx.random_regular_graph(5, 200, seed=1)], True),
        ([nx.random_regular_graph(5, 2000, seed=1), nx.complete_graph(6)], False),
    ],
)
def test_hits_looks_for_a_repeated_value_though_equal_hubs_are_exact(parts, unique):
    found = tg.hits(nx.disjoint_union_all(parts))
    assert (found.unique, found.converged) == (unique, True)
    assert_allclose(found.authorities, 1 / len(found.nodes), rtol=1e-8)


def misplaced(found, truth):
    return min(np.sum(found != truth), np.sum(found == truth))


def test_communities_of_real_graphs(reference_data):
    graph, edges, truth = real_graph(reference_data, "karate")
    found, peer = tg.communities(graph), nx.Graph(edges.tolist())
    assert misplaced(found.labels, truth) <= 1
    parts = [set(found.nodes[found.labels == label]) for label in (0, 1)]
    assert_allclose(
        [found.modularity, found.conductance],
        [nx.community.modularity(peer, parts), nx.conductance(peer, *parts)],
    )

    graph, edges, truth = real_graph(reference_data, "polblogs")
    largest = list(max(nx.connected_components(nx.Graph(edges.tolist())), key=len))
    for source in (graph, edges[np.isin(edges[:, 0], largest)]):
        found = tg.communities(source)
        assert misplaced(found.labels[np.isin(found.nodes, largest)], truth[sorted(largest)]) <= 80

    graph, _, truth = real_graph(reference_data, "football")
    assert normalized_mutual_info_score(truth, tg.communities(graph, 12).labels) >= 0.9


def test_disconnected_parts_fall_apart():
    graph = nx.disjoint_union_all([nx.complete_graph(3), nx.complete_graph(3), nx.empty_graph(1)])
    found = tg.communities(graph)
    assert len(set(found.labels[:3])) == len(set(found.labels[3:6])) == 1
    assert (found.modularity, found.conductance) == (pytest.approx(0.5), 0)
    copies = tg.communities(nx.disjoint_union_all([nx.random_regular_graph(4, 200, seed=0)] * 4), 4)
    assert (copies.sizes.tolist(), copies.conductance) == ([200] * 4, 0)
