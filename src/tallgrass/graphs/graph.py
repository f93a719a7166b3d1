"""From whatever the user passes as a graph to a table of edges."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from tallgrass.data.formats import format_of
from tallgrass.data.lazy_rows import of_blocks
from tallgrass.data.options import Options
from tallgrass.data.read import Data, open_source, paths_of, read
from tallgrass.data.table import Part, Table
from tallgrass.errors import InputError
from tallgrass.graphs.edges import EdgeReading, find_nodes

_ROLES = (r"(source|src|from|tail|start)", r"(target|dst|dest\w*|to|head|end)", r"(weights?|w|value|count)")
_HEADING = re.compile(
    r"(?i)(\w*[_ ])?(id|node|vertex|user|follow\w+|cit\w+|origin|parent|child)s?(_?(id|[12ab]))?"
)


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Edges that are read when they are used. Its public face is `nodes` and `directed`."""

    edges: Table
    reading: EdgeReading
    directed: bool

    @cached_property
    def nodes(self) -> Any:
        """The ids as they were given: sorted, unless the source lists its nodes."""
        return find_nodes(self.edges.parsed(), self.reading)

    def undirected(self) -> EdgeReading:
        return self.reading._replace(mirror=self.reading.mirror or self.directed)

    def __repr__(self) -> str:
        return f"{'Directed' if self.directed else 'Undirected'} graph of {self.edges.label}"


def read_graph(
    source: Data,
    directed: bool | None = None,
    *,
    columns: Sequence[str] | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    skip_rows: int | None = None,
    header: bool | None = None,
) -> Graph:
    """Open a graph. Repeated edges add up.

    Args:
        source: Files of edges, an array or data frame of them, a square matrix, or a NetworkX graph.
        directed: By default, as the source says, and else true.
        columns: Those of the source, the target and any weight.
        delimiter: In a text file, the character between cells.
        encoding: That of a text file that is not UTF-8.
        skip_rows: The lines above the header or the edges.
        header: Whether the first row has the columns' names.
    """
    if isinstance(source, Graph):
        edges = source.edges.current()
        graph = source if edges is source.edges else replace(source, edges=edges)
        return replace(graph, reading=graph.undirected(), directed=False) if directed is False else graph
    if "networkx" in sys.modules and isinstance(source, sys.modules["networkx"].Graph):
        return _of_networkx(source, directed)
    paths = paths_of(source)
    kind = format_of(paths[0]) if paths and paths[0].is_file() else None
    if kind == "Matrix Market" and len(paths) == 1:
        from tallgrass.data.sources.sparse_files import read_matrix_market

        matrix, symmetric = read_matrix_market(paths[0])
        return _of_matrix(matrix, str(paths[0]), not symmetric if directed is None else directed)
    if isinstance(source, list | tuple | np.ndarray) and not paths and np.asarray(source).dtype.kind in "OUT":
        import pandas as pd

        source = pd.DataFrame(source).infer_objects()
    options = Options(delimiter, None, encoding, skip_rows, header).checked()
    if kind == "text" and header is None:
        options = options._replace(header=_has_header(paths[0], options))
    table = source.current() if isinstance(source, Table) else Table((Part(open_source(source, options)),))
    if table.sparse or (not table.parts[0].source.names and table.width > 3 and table.rows == table.width):
        blocks = of_blocks(table.parsed(), lambda block: sparse.csr_array(block.read()))
        return _of_matrix(sparse.vstack(blocks), table.label, directed is not False)
    table = table[columns] if columns else _by_role(table)
    if table.width not in (2, 3):
        raise InputError(
            f"An edge has a source, a target and perhaps a weight, but {table.label} has "
            f"{table.width} columns."
        )
    if table.pending:
        (text, places), *_ = table.parts
        ends = tuple(places or (0, 1))[:2]
        table = Table((Part(open_source(text.locator, text.options._replace(as_text=ends)), places),))
    return Graph(replace(table, text=True), EdgeReading(None, directed is False), directed is not False)


def _by_role(table: Table) -> Table:
    names = table.columns
    roles = [
        [name for name in names if re.fullmatch(rf"(?i){role}_?(node)?_?(id)?", name)] for role in _ROLES
    ]
    if [len(each) for each in roles[:2]] == [1, 1]:
        return table[[*roles[0], *roles[1], *roles[2][:1]]]
    if table.width <= 2 or (table.width == 3 and names[2] in ("x2", "2", *roles[2])):
        return table
    raise InputError(
        f"{table.label} has the columns {', '.join(names[:10])}. Name the source, the target and any weight "
        "with columns (--columns)."
    )


def _has_header(path: Any, options: Options) -> bool:
    """Ids may be any text, so a first row is an edge unless something shows that it is not."""
    from tallgrass.data.text.layout import find_layout, is_number

    layout = find_layout(path, options._replace(header=False))
    top, *below = layout.sample
    ids = [cell for row in below for cell in row[:2]]
    if set(top[:2]) & set(ids):
        return False
    if len(top) > 2 and not is_number(top[2]):
        return not is_number(top[0])
    named = all(
        _HEADING.fullmatch(cell) or re.fullmatch(rf"(?i){role}_?(node)?_?(id)?", cell)
        for cell, role in zip(top, _ROLES[:2], strict=False)
    )
    if named or (ids and all(map(is_number, ids)) and not any(map(is_number, top))):
        return True
    if len(top) == 2 and len(ids) >= 4 * len(set(ids)) > 0 and not is_number(top[0]):
        raise InputError(
            f"{path}, line {layout.line}: the row could be the header or an edge. "
            "Say which, with header=True or False (--header, --no-header)."
        )
    return False


def _of_matrix(matrix: Any, label: str, directed: bool) -> Graph:
    if matrix.shape[0] != matrix.shape[1]:
        raise InputError(f"{label} has shape {matrix.shape}, but an adjacency matrix is square.")
    entries = sparse.coo_array(matrix)
    for at in np.flatnonzero(~(entries.data >= 0))[:1]:
        raise InputError(
            f"{label}, row {entries.row[at]}, column {entries.col[at]}: a weight can't be {entries.data[at]}."
        )
    edges = read(np.column_stack([entries.row, entries.col, entries.data.astype(float)]))
    mirror = not directed and bool((entries != entries.T).nnz)
    return Graph(edges, EdgeReading(np.arange(matrix.shape[0]), mirror), directed)


def _of_networkx(graph: Any, directed: bool | None) -> Graph:
    places = {node: place for place, node in enumerate(graph)}
    edges = np.array(
        [(places[a], places[b], weight) for a, b, weight in graph.edges(data="weight", default=1)], float
    )
    labels = np.fromiter(places, object, len(places))
    if all(isinstance(node, int | np.integer) and abs(int(node)) < 2**63 for node in places):
        labels = labels.astype(np.int64)
    directed = graph.is_directed() if directed is None else directed
    return Graph(
        read(edges.reshape(-1, 3)), EdgeReading(labels, not (directed and graph.is_directed())), directed
    )
