"""Where a command's work runs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tallgrass.engine.executor import ClientLike
from tallgrass.engine.plan import Plan
from tallgrass.errors import InputError

# Below these, the work takes less time than starting worker processes.
_LEAST_INPUT_BYTES = 1 << 28
_LEAST_DRAWS = 100_000


@dataclass(frozen=True)
class Where:
    """The cluster options.

    Args:
        cluster: A scheduler's address. Without it a local cluster starts, unless the work is small.
        workers: The local cluster's number of workers. By default, one for each core.
        memory: The memory limit of each local worker, such as 2GB.
    """

    cluster: str | None = None
    workers: int | None = None
    memory: str | None = None

    @contextmanager
    def client_for(self, plan: Plan[Any] | None) -> Iterator[ClientLike]:
        """The `client` to run the plan with. Without a plan, the work is taken to be large."""
        sized = self.workers is not None or self.memory is not None
        if self.cluster is not None and sized:
            raise InputError("--workers and --memory size a local cluster. Leave them out with --cluster.")
        if self.cluster is not None or (plan is not None and not sized and _is_small(plan)):
            yield self.cluster
            return
        from tallgrass.engine.local_cluster import local_cluster

        with local_cluster(self.workers, self.memory) as client:
            print(f"Dashboard: {client.dashboard_link}", file=sys.stderr, flush=True)
            yield client


def _is_small(plan: Plan[Any]) -> bool:
    if plan.table is None:
        return bool(plan.arguments.get("chains", 0) * plan.arguments.get("draws", 0) < _LEAST_DRAWS)
    size = 0
    for source in plan.table.sources:
        for root in map(Path, [source.locator] if isinstance(source.locator, str) else source.locator or ()):
            for path in (root, *root.rglob("*")):
                size += path.stat().st_size if path.exists() else 0
                if size >= _LEAST_INPUT_BYTES:
                    return False
    return True
