"""A job's side of the dashboard: it tells the scheduler how it goes."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from tallgrass.data.table import Table
from tallgrass.engine.dashboard.board import Row
from tallgrass.engine.executors.executor import Executor, Threads
from tallgrass.engine.executors.progress import Listener, ending_after
from tallgrass.engine.users.items import label_of
from tallgrass.errors import ClusterLost
from tallgrass.store.claims import Activity

_REPORT_SECONDS = 1.0
_MOST_LETTERS = 500


def shown(arguments: Mapping[str, Any], tables: Sequence[Table] = ()) -> dict[str, str]:
    """The arguments of a job as its page has them: short, and without credentials."""
    inputs = {f"input{f' {at + 1}' * bool(at)}": table.label for at, table in enumerate(tables)}
    given = {name: each for name, each in arguments.items() if each is not None}
    return inputs | {name: str(label_of(each, name))[:_MOST_LETTERS] for name, each in given.items()}


@contextmanager
def on_dashboard(executor: Executor, row: Row) -> Iterator[Listener]:
    if isinstance(executor, Threads):
        yield lambda activity: None
        return
    from tallgrass.engine.dashboard.pages import post
    from tallgrass.engine.executors.on_cluster import Cluster

    assert isinstance(executor, Cluster)
    row, reported = replace(row, client=executor.client.id), 0.0

    def report(activity: Activity) -> None:
        nonlocal row, reported
        row = replace(row, activity=activity)
        if time.monotonic() - reported > _REPORT_SECONDS:
            reported = time.monotonic()
            executor.ask(post, row)

    ended: BaseException | None = None
    try:
        yield report
    except BaseException as error:
        ended = error
        raise
    finally:
        if not isinstance(ended, ClusterLost):
            ending = ending_after(ended)
            with suppress(ClusterLost):
                executor.ask(post, replace(row, state=ending.state, error=ending.error))
