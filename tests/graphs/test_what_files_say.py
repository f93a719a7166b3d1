"""A graph's file or table is read as it was meant, or with a warning."""

from itertools import pairwise

import networkx
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import tallgrass as tg
from tallgrass.graphs import adjacency

MATRIX = np.array([[0, 1, 1], [1, 0, 0], [0, 1, 0]])


@pytest.fixture
def saved(tmp_path):
    def save(lines):
        (tmp_path / "g.txt").write_text(lines.replace(" / ", "\n") + "\n")
        return tmp_path / "g.txt"

    return save


def assert_ranks_as(source, graph):
    ranking = tg.pagerank(source)
    found = dict(zip(ranking.nodes.tolist(), ranking.scores, strict=True))
    assert found == pytest.approx(networkx.pagerank(graph, tol=1e-13, max_iter=999), abs=1e-7)


@pytest.mark.parametrize(
    "lines",
    [
        "ann #ai / #ai bob / bob ann / #ml ann",
        "#ai bob / ann #ai / bob ann",
        "#a,#b / #b,#c",
        "%20 ann / ann %20",
    ],
)
def test_an_id_may_begin_like_a_comment(saved, lines):
    edges = [each.replace(",", " ").split() for each in lines.split(" / ")]
    assert_ranks_as(saved(f"# a note on these / {lines}"), networkx.DiGraph(edges))


@pytest.mark.parametrize(
    "header", ["sender,receiver", "Caller,Callee", "#source,target", "# from,to", "protein1,protein2"]
)
def test_a_header_of_known_words_is_no_edge(saved, header):
    assert tg.read_graph(saved(f"{header} / ann,bob / bob,cy / cy,ann")).nodes.tolist() == [
        "ann",
        "bob",
        "cy",
    ]


def test_a_first_row_of_words_that_occur_nowhere_else_is_refused(saved):
    path = saved("wer,wen / ann,bob / bob,cy / cy,ann")
    with pytest.raises(tg.InputError, match=r"line 1.*header=True"):
        tg.read_graph(path)
    assert len(tg.read_graph(path, header=False).nodes) == 5
    assert len(tg.read_graph(path, header=True).nodes) == 3
    assert (
        len(
            tg.read_graph(
                saved("ann,bob / " + "".join(f"a{at},b{at} / " for at in range(500)) + "cy,ann")
            ).nodes
        )
        == 1003
    )


@pytest.mark.parametrize(
    "lines",
    [
        "# Undirected graph: path.txt / # Nodes: 3 Edges: 2 / # FromNodeId\tToNodeId / 1\t2 / 2\t3",
        "% sym unweighted / % 2 3 3 / 1 2 / 2 3",
        "Source,Target,Type,Id,Weight / 1,2,Undirected,0,1 / 2,3,Undirected,1,1",
    ],
)
def test_a_file_that_says_it_is_undirected_is_believed_unless_the_caller_says_otherwise(saved, lines):
    assert_allclose(tg.pagerank(saved(lines)).scores, [0.257, 0.486, 0.257], atol=5e-4)
    assert_ranks_as(tg.read_graph(saved(lines), directed=True), networkx.DiGraph([(1, 2), (2, 3)]))
    assert tg.read_graph(saved(lines.replace("Undirected", "Directed").replace("sym", "asym"))).directed


@pytest.mark.parametrize(
    "lines",
    [
        "ann 1 / bo ann / 1.0 bo / cy bo",
        "1 2 / 2 3 / 3 4 / none 1",
        "ann bo / bo Ann",
        "1 2 / 2 3 / 3 4 / #REF! 1",
    ],
)
def test_an_id_that_looks_like_a_typo_is_refused(saved, lines):
    with pytest.raises(tg.InputError, match=r"is a word, though|could be one node or two"):
        tg.pagerank(saved(lines))
    assert set(tg.read_graph(saved(lines), text_ids=True).nodes) == set(lines.split()) - {"/"}


def test_a_name_is_one_node_in_either_form_of_its_accents(saved):
    ranks = tg.pagerank(saved("zo\u00eb bo / bo zoe\u0308"), personalization={"zoe\u0308": 1})
    assert dict(ranks.top()) == pytest.approx({"zo\u00eb": 1 / 1.85, "bo": 0.85 / 1.85}, abs=1e-6)


def test_a_whole_number_is_one_node_however_it_is_written(saved):
    assert tg.read_graph(saved("1 2 / 2 3 / 3 1.0")).nodes.tolist() == [1, 2, 3]
    assert tg.read_graph(saved("1 2 / 2 007 / 7 1")).nodes.tolist() == ["007", "1", "2", "7"]


def test_complex_weights_and_edges_of_both_types_are_refused(saved):
    with pytest.raises(tg.InputError, match="complex"):
        tg.read_graph(saved("%%MatrixMarket matrix coordinate complex general / 2 2 1 / 1 2 1 1"))
    with pytest.raises(tg.InputError, match="some edges are directed"):
        tg.read_graph(saved("Source,Target,Type / " + "1,2,Directed / " * 300 + "2,3,Undirected"))


@pytest.mark.parametrize("delimiter", " ,")
def test_networkx_edge_lists_keep_their_weights(tmp_path, delimiter):
    graph = networkx.DiGraph(
        [
            (0, 1),
            (1, 2, {"weight": 2.5, "c": "a b"}),
            (1, 0, {"c": 4}),
            (2, 0),
            (2, 1, {"weight": np.float64(3)}),
        ]
    )
    networkx.write_edgelist(graph, tmp_path / "g", delimiter=delimiter)
    assert_ranks_as(tmp_path / "g", graph)


def test_a_small_square_is_refused_until_its_kind_is_given(saved):
    for source in (MATRIX, pd.DataFrame(MATRIX), saved("0,1,1 / 1,0,0 / 0,1,0")):
        with pytest.raises(tg.InputError, match='kind="matrix"'):
            tg.pagerank(source)
        assert_allclose(
            tg.pagerank(tg.read_graph(source, kind="matrix")).scores, [0.388, 0.397, 0.215], atol=5e-4
        )
        assert len(tg.read_graph(source, kind="edges").nodes) == 2
    assert_allclose(tg.pagerank(MATRIX / 2).scores, [0.388, 0.397, 0.215], atol=5e-4)
    assert len(tg.read_graph([(0, 1), (1, 2)]).nodes) == 3


@pytest.mark.parametrize("names", [list("abc"), [5, 7, 6], list("abcde")])
def test_an_adjacency_frame_goes_by_its_labels(tmp_path, names):
    graph = networkx.DiGraph([*pairwise(names), (names[-1], names[1])])
    frame = networkx.to_pandas_adjacency(graph).iloc[::-1]
    frame.to_csv(tmp_path / "a.csv")
    frame.rename_axis("from").to_csv(tmp_path / "b.csv")
    sources = [frame, tmp_path / "a.csv", tg.read_graph(tmp_path / "b.csv", kind="matrix", header=True)]
    for source in sources:
        assert_ranks_as(source, graph)
    assert_allclose(tg.MarkovChain(frame).P, frame.loc[frame.columns])


@pytest.mark.parametrize("stored", [False, True])
def test_communities_count_the_components(monkeypatch, stored):
    graph = networkx.disjoint_union_all(
        [networkx.karate_club_graph(), networkx.path_graph(40), networkx.path_graph(3)]
    )
    order = np.random.default_rng(0).permutation(77)
    if stored:
        monkeypatch.setattr(adjacency, "MOST_HELD_EDGES", 0)
        monkeypatch.setattr(adjacency, "BLOCK_EDGES", 50)
    found = tg.communities(sparse.triu(networkx.to_scipy_sparse_array(graph)[order][:, order]))
    assert (found.components, found.largest_component) == (3, 40)
    assert "components" in repr(found)
