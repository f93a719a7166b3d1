"""The reductions in a user's Dask graph that its chunks wait for, such as the mean in `x - x.mean(0)`."""

from collections import Counter

from dask.core import get_dependencies, toposort
from dask.optimization import cull
from dask.task_spec import Alias, Task
from dask.typing import Key

from tallgrass.data.source import Graph

# A task is one if it draws on more chunks than this, and more tasks than this draw on it.
_FEW = 4


def find_reductions(graph: Graph) -> list[list[Key]]:
    """In stages, each of which needs only the earlier ones."""
    needs = {key: get_dependencies(graph, key) & graph.keys() - {key} for key in graph}
    users = Counter(each for needed in needs.values() for each in needed)
    if max(users.values(), default=0) <= _FEW:
        return []
    chunks: dict[Key, frozenset[Key]] = {}
    depths: dict[Key, int] = {}
    stages: dict[int, list[Key]] = {}
    for key in toposort(graph, dependencies=needs):
        depths[key] = max((depths[each] for each in needs[key]), default=0)
        # Dask's own kinds of task, such as the barrier of a shuffle, must stay with their neighbours.
        if type(graph[key]) not in (Task, Alias):
            chunks[key] = frozenset()
            continue
        drawn_on = frozenset().union(*(chunks[each] for each in needs[key])) or frozenset([key])
        chunks[key] = frozenset(list(drawn_on)[: _FEW + 1])
        if len(drawn_on) > _FEW and users[key] > _FEW:
            stages.setdefault(depths[key], []).append(key)
            chunks[key], depths[key] = frozenset(), depths[key] + 1
    return [stages[depth] for depth in sorted(stages)]


def count_extra_passes(graph: Graph) -> int:
    """How many stages compute chunks that are computed again after them."""
    graph, computed = dict(graph), []
    if not (stages := find_reductions(graph)):
        return 0
    outputs = graph.keys() - {each for key in graph for each in get_dependencies(graph, key)}
    for keys in (*stages, list(outputs)):
        computed.append({key for key, node in cull(graph, keys)[0].items() if type(node) is Task})
        graph |= dict.fromkeys(keys)
    return sum(any(keys & later for later in computed[at + 1 :]) for at, keys in enumerate(computed))
