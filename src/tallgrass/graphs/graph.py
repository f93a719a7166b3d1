"""From whatever the user passes as a graph to a table of edges."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from scipy import sparse

from tallgrass.data.block import Block
from tallgrass.data.folders import find_files
from tallgrass.data.formats import format_of
from tallgrass.data.lazy import compute_blocks
from tallgrass.data.opening import list_paths, open_source
from tallgrass.data.options import Options
from tallgrass.data.read import Data, read
from tallgrass.data.source import is_pending
from tallgrass.data.table import Table
from tallgrass.data.text.header import ROLES, is_header
from tallgrass.data.text.layout import TextLayout, find_layout
from tallgrass.data.text.parsing import find_line, parse_head
from tallgrass.data.text.parts import read_runs
from tallgrass.data.text.records import read_at
from tallgrass.errors import InputError
from tallgrass.graphs.edges import EdgeReading, find_nodes
from tallgrass.graphs.square import match_rows_to_columns, read_whole_matrix, split_row_labels
from tallgrass.store.remote import AnyPath

_HEAD_BYTES = 1 << 14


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
    comment: str | Sequence[str] | None = None,
    kind: Literal["edges", "matrix"] | None = None,
    text_ids: bool = False,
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
        comment: What begins a line that is no edge; "" for nothing. By default # and %, with care.
        kind: What a small square array holds.
        text_ids: Take the ids in a text file just as they are spelled, and as text.
    """
    if kind not in (None, "edges", "matrix"):
        raise InputError(f'kind must be "edges" or "matrix", not {kind!r}.')
    if isinstance(source, Graph):
        edges = source.edges.current()
        graph = source if edges is source.edges else replace(source, edges=edges)
        return replace(graph, reading=graph.undirected(), directed=False) if directed is False else graph
    if "networkx" in sys.modules and isinstance(source, sys.modules["networkx"].Graph):
        return _of_networkx(source, directed)
    options = Options(delimiter, None, encoding, skip_rows, header, comment=comment).checked()
    paths = find_files(given, options).paths if (given := list_paths(source)) else ()
    form = format_of(paths[0]) if paths else None
    if form == "Matrix Market" and len(paths) == 1:
        from tallgrass.data.sources.matrix_market import read_matrix_market

        matrix, symmetric = read_matrix_market(paths[0])
        return _of_matrix(matrix, str(paths[0]), not symmetric if directed is None else directed)
    is_tuples = isinstance(source, list | tuple) and all(isinstance(each, tuple) for each in source[:3])
    if isinstance(source, list | tuple | np.ndarray) and not paths and _has_text(source):
        import pandas as pd

        source = pd.DataFrame(source).infer_objects()
    if form == "text":
        directed = find_stated_direction(paths, options) if directed is None else directed
        # Any word may be an id, and any edge may happen to be the sum of the others.
        options = options._replace(na=(), totals=False)
        options = options if kind == "matrix" else find_edge_options(paths[0], options)
    table = (
        source.current()
        if isinstance(source, Table)
        else replace(Table.of(open_source(source, options)), vector=False)
    )
    if kind == "matrix" or table.sparse or not (kind or columns or (is_tuples and table.width < 4)):
        is_stated = kind == "matrix" or table.sparse
        if square := _of_square(table, is_stated, directed is not False):
            return square
    if directed is None:
        directed = _direction_in_column(table)
    table = table[columns] if columns else _by_role(table)
    if table.width not in (2, 3):
        raise InputError(
            f"An edge has a source, a target and perhaps a weight, but {table.label} has "
            f"{table.width} columns."
        )
    table, text = replace(table, drop=False, guards=(), text=True), table.parts[0].source
    if text_ids and is_pending(text) and text.origin.reopen:
        ends = tuple(at for part in table.only([0, 1]).parts for at in part.positions)
        table = table.over({text: text.origin.reopen(text.origin.options._replace(as_text=ends))})
    return Graph(table.with_ids([0, 1]), EdgeReading(None, directed is False), directed is not False)


def _has_text(rows: Any) -> bool:
    try:
        return np.asarray(rows).dtype.kind in "OUT"
    except ValueError:
        raise InputError(
            "The edges differ in length. Give each a source, a target, and all or none a weight."
        ) from None


def _of_square(table: Table, is_stated: bool, directed: bool) -> Graph | None:
    """The graph of an adjacency matrix, if the table is one."""
    if table.filters and is_stated:
        raise InputError("An adjacency matrix needs all its rows. Leave out where.")
    if not is_stated and (
        table.filters or table.outline().rows > 2 * table.width or table.width > table.rows + 1
    ):
        return None
    numbers, labels = split_row_labels(table)
    rows = match_rows_to_columns(numbers, labels)
    is_plain = table.parts[0].source.schema.columns is None or table.columns in (
        [f"{prefix}{at}" for at in range(table.width)] for prefix in ("", "x")
    )
    if not (is_stated or (rows and not is_plain)):
        if not is_plain or table.rows != table.width or table.width < 2 or any(table.faults()):
            return None
        if table.width < 4 and not _is_no_edges(table):
            return None
    matrix = read_whole_matrix(numbers, rows, True)
    return _of_matrix(matrix, table.label, directed, None if rows is None else _as_ids(labels[rows].tolist()))


def _is_no_edges(table: Table) -> bool:
    """Of a small square of numbers. A text file is doubted only if it looks like an adjacency matrix."""
    try:
        values = read_whole_matrix(table, None, False)
    except InputError:
        return False
    if (values[:, :2] % 1).any():
        return True
    is_likely = not table.pending or not values.diagonal().any() or values.max() <= 1
    if is_likely and values.min() >= 0:
        raise InputError(
            f"{table.label} is square, and could be {table.rows} edges or an adjacency matrix. Say which, "
            'with kind="edges" or kind="matrix" in read_graph (--kind).'
        )
    return False


def _direction_in_column(table: Table) -> bool | None:
    """Gephi gives each edge a Type."""
    name = table.named.spelled("type")
    if name not in table.columns or not table[name].faults()[0]:
        return None

    from tallgrass.data.arrow import to_text

    def kinds(block: Block) -> set[str]:
        texts = to_text(block.columns()[0]).unique().to_pylist()
        return {each.strip().lower() for each in texts}

    found = set[str]().union(*compute_blocks(replace(table[name], text=True).parsed(), kinds)) - {""}
    if found == {"directed", "undirected"}:
        raise InputError(
            f'{table.label}, column "{name}": some edges are directed and some not. '
            "List the undirected ones both "
            "ways and pass directed=True, or pass directed=False (--directed, --no-directed)."
        )
    return False if found == {"undirected"} else None


def _by_role(table: Table) -> Table:
    names = table.columns
    known = dict.fromkeys([*names, *filter(None, table.parts[0].source.labels.names)])
    roles = [[name for name in known if re.fullmatch(rf"(?i){role}_?(node)?_?(id)?", name)] for role in ROLES]
    if [len(each) for each in roles[:2]] == [1, 1]:
        return table[[*roles[0], *roles[1], *roles[2][:1]]]
    if table.width <= 2 or (table.width == 3 and names[2] in ("x2", "2", *roles[2])):
        return table
    raise InputError(
        f"{table.label} has the columns {', '.join(names[:10])}. Name the source, the target and any weight "
        "with columns (--columns)."
    )


def _of_matrix(matrix: Any, label: str, directed: bool, labels: Any = None) -> Graph:
    if matrix.shape[0] != matrix.shape[1]:
        raise InputError(f"{label} has shape {matrix.shape}, but an adjacency matrix is square.")
    if matrix.dtype.kind == "c":
        raise InputError(f"{label} holds complex numbers, which can't be weights. Pass their sizes.")
    entries = sparse.coo_array(matrix)
    for at in np.flatnonzero(~(entries.data >= 0))[:1]:
        raise InputError(
            f"{label}, row {entries.row[at]}, column {entries.col[at]}: a weight can't be {entries.data[at]}."
        )
    edges = read(np.column_stack([entries.row, entries.col, entries.data.astype(float)]))
    mirror = not directed and bool((entries != entries.T).nnz)
    return Graph(
        edges, EdgeReading(np.arange(matrix.shape[0]) if labels is None else labels, mirror), directed
    )


def _of_networkx(graph: Any, directed: bool | None) -> Graph:
    places = {node: place for place, node in enumerate(graph)}
    edges = np.array(
        [(places[a], places[b], weight) for a, b, weight in graph.edges(data="weight", default=1)], float
    )
    directed = graph.is_directed() if directed is None else directed
    return Graph(
        read(edges.reshape(-1, 3)),
        EdgeReading(_as_ids(list(places)), not (directed and graph.is_directed())),
        directed,
    )


def _as_ids(nodes: list[Any]) -> Any:
    is_whole = all(isinstance(node, int | np.integer) and abs(int(node)) < 2**63 for node in nodes)
    return np.fromiter(nodes, np.int64 if is_whole else object, len(nodes))


def find_edge_options(path: AnyPath, options: Options) -> Options:
    """Ids may be any text, so a first row is an edge unless something shows that it is not."""
    lines = _head(path, options).splitlines()[options.skip_rows or 0 :]
    first = next((line for line in map(bytes.strip, lines) if line[:1] not in b"#%"), b"")
    if re.search(rb"[\s,;|]\{('.*)?\}$", first):
        options = options._replace(attributes=True)
    if options.header is not None:
        return options
    layout = find_layout(path, options._replace(header=False))
    facts, batch = parse_head(layout)
    if len(layout.names) < 2 or not facts.rows:
        return options._replace(header=False)
    columns = (batch[f"{at} text"].fill_null("").to_pylist() for at in range(min(3, len(layout.names))))
    top, *below = map(list, zip(*columns, strict=True))
    found, line = is_header(top, below, are_edges=True), layout.line + find_line(batch, 0)
    is_marked = top[0].startswith(layout.comment_marks)
    if found is None and not _recurs(layout, top[:2]):
        raise InputError(
            f"{path}, line {line}: the row could be the header or an edge, since its words never recur. Say "
            "which, with header=True or False (--header, --no-header)."
        )
    if found and is_marked:
        return options._replace(header=False, skip_rows=line)
    return options._replace(header=bool(found))


def find_stated_direction(paths: Sequence[AnyPath], options: Options) -> bool | None:
    """As in the comments of SNAP and KONECT."""
    found = {}
    for path in paths:
        comments = b"\n".join(re.findall(rb"(?m)^[#%].*", _head(path, options).replace(b"\r", b"\n").lower()))
        if stated := re.search(
            rb"(?m)^[#%]+\s*(?:\w+:\s*)?(undirected|directed|sym|asym)\b(?!\s*[:=])", comments
        ):
            found[stated[1] in (b"directed", b"asym")] = path
        elif re.search(rb"\bundirected\b", comments):
            raise InputError(
                f'{path} has a comment with the word "undirected", which may or may not be said of it. '
                "Pass directed (--directed, --no-directed)."
            )
    if len(found) > 1:
        raise InputError(
            f"{found[True]} is directed, and {found[False]} is not. Pass directed (--directed, "
            "--no-directed)."
        )
    return next(iter(found), None)


def _recurs(layout: TextLayout, words: list[str]) -> bool:
    """Whether one of them is a whole word somewhere after the first row."""
    patterns, seen = [re.compile(re.escape(word.encode()) + rb"(?!\w)") for word in words], 0
    for _, _, run in read_runs(layout):
        data = b"\n" + run
        for match in (match for pattern in patterns for match in pattern.finditer(data)):
            seen += not data[match.start() - 1 : match.start()].isalnum()
            if seen > len(words) + 2 * (words[0] == words[1]):
                return True
    return False


def _head(path: AnyPath, options: Options) -> bytes:
    return read_at(path, options.encoding, 0, _HEAD_BYTES).removeprefix(b"\xef\xbb\xbf")
