"""A Dask collection by what its tasks do. Its keys play no part, since many differ between processes."""

from collections.abc import Generator, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from dask.task_spec import Alias, DataNode, GraphNode, Task, TaskRef
from dask.typing import Key

from tallgrass.arguments import is_a
from tallgrass.identity.digest import Digest, combine
from tallgrass.identity.walker import ValueWalker

_EXPRESSIONS = "dask.dataframe.dask_expr._expr"
# Of a data frame's expression: what it has looked up, and its credentials.
_UNSAID = {"_dataset_info_cache", "_pq_length_stats", "storage_options"}

# It yields the key of each task whose digest it needs, so that a long chain of tasks needs no deep stack.
_Visit = Generator[Key, Digest, Digest]


class Walked(NamedTuple):
    """The digest of each task that was reached, and the tasks that hold a Zarr store."""

    digests: dict[Key, Digest]
    holders: set[Key]


def is_lazy(value: Any) -> bool:
    return (
        isinstance(value, GraphNode)
        or is_a(value, "dask.array", "Array")
        or is_a(value, "dask.delayed", "Delayed")
        or is_a(value, "dask.dataframe", "DataFrame", "Series")
        or is_a(value, _EXPRESSIONS, "Expr")
    )


def walk_lazy(walker: ValueWalker, value: Any) -> Digest:
    if isinstance(value, GraphNode):
        return _whole(walker, {"": value}, [""])
    if is_a(value, "dask.dataframe", "DataFrame", "Series"):
        return walker.walk(value.expr)
    if not is_a(value, _EXPRESSIONS, "Expr"):
        keys = _flat(value.__dask_keys__())
        return _whole(walker, value.__dask_graph__(), keys)
    if type(value).__name__ == "FromGraph":
        return _whole(walker, value.operand("layer"), value.operand("keys"))
    names = [*value._parameters, *[""] * len(value.operands)]
    operands = [each for name, each in zip(names, value.operands, strict=False) if name not in _UNSAID]
    return combine(type(value).__name__, map(walker.walk, operands))


def walk_graph(walker: ValueWalker, graph: Mapping[Key, Any], keys: Iterable[Key]) -> Walked:
    walked = Walked({}, set())
    for root in keys:
        stack: list[tuple[Key, _Visit]] = []
        needed: Key | None = root
        answer: Any = None
        while needed is not None or stack:
            if needed in walked.digests or (needed is not None and needed not in graph):
                # A key that the graph lacks is that of a value on the cluster.
                answer = walked.digests.setdefault(needed, Digest(ascii(needed).encode()))
            elif needed is not None:
                walked.digests[needed], answer = Digest(ascii(needed).encode()), None
                stack.append((needed, _Scope(walker, graph).visit(graph[needed], top=True)))
            if not stack:
                break
            (key, visit), stores = stack[-1], walker.stores_met
            try:
                needed = visit.send(answer)
            except StopIteration as end:
                walked.digests[stack.pop()[0]], answer, needed = end.value, end.value, None
            if walker.stores_met > stores:
                walked.holders.add(key)
    return walked


class _Scope:
    """A graph, or with `outer` the inside of a fused task, whose `given` keys come from outside."""

    def __init__(
        self,
        walker: ValueWalker,
        graph: Mapping[Key, Any],
        outer: "_Scope | None" = None,
        given: Mapping[Key, Any] = {},
    ) -> None:
        self._walker, self._graph, self._outer, self._given = walker, graph, outer, given
        self._known: dict[Key, Digest] = {}

    def visit(self, node: Any, top: bool = False) -> _Visit:
        """The `top` of a task may be written in Dask's older way, with tuples and bare keys."""
        if isinstance(node, Alias | TaskRef):
            return (yield from self._reference(node.target if isinstance(node, Alias) else node.key))
        if isinstance(node, Task) and node.has_subgraph():
            inner, output, names, *given = node.args
            scope = _Scope(self._walker, inner, self, dict(zip(names, given, strict=True)))
            return (yield from scope._reference(output))
        if isinstance(node, Task):
            names = sorted(node.kwargs)
            return (yield from self._all(str(names), [node.func, *node.args, *map(node.kwargs.get, names)]))
        if top and (type(node) is list or (type(node) is tuple and node and callable(node[0]))):
            return (yield from self._all("[]", node, top))
        with suppress(TypeError):
            if top and not isinstance(node, GraphNode) and node in self._graph:
                return (yield from self._reference(node))
        return self._walker.walk(node.value if isinstance(node, DataNode) else node)

    def _all(self, tag: str, nodes: Iterable[Any], top: bool = False) -> _Visit:
        parts = []
        for node in nodes:
            is_plain = not (top or isinstance(node, GraphNode | TaskRef))
            parts.append(self._walker.walk(node) if is_plain else (yield from self.visit(node, top)))
        return combine(tag, parts)

    def _reference(self, key: Key) -> _Visit:
        if self._outer is None:
            return (yield key)
        if key not in self._known:
            scope, node = (self._outer, self._given[key]) if key in self._given else (self, self._graph[key])
            self._known[key] = yield from scope.visit(node)
        return self._known[key]


def _whole(walker: ValueWalker, graph: Mapping[Key, Any], keys: list[Key]) -> Digest:
    digests = walk_graph(walker, dict(graph), keys).digests
    return combine("graph", [digests[key] for key in keys])


def _flat(keys: list[Any]) -> list[Key]:
    return [key for each in keys for key in (_flat(each) if isinstance(each, list) else [each])]
