"""The program that runs on each machine of a cluster: a scheduler, workers, or both.

It reads a `Machine` from standard input, so that no key shows in a command line. Once it listens it prints
one line of JSON, and from then on it needs nothing of the process that started it.
"""

import asyncio
import json
import os
import signal
import sys
import uuid
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import dask
from dask.system import CPU_COUNT
from distributed.system import MEMORY_LIMIT

from tallgrass.cluster.certificates import AUTHORITY, security
from tallgrass.cluster.idling import close_when_idle
from tallgrass.cluster.local import SETTINGS
from tallgrass.cluster.nannies import Nanny, keep_joined
from tallgrass.cluster.private import PrivateScheduler, PrivateWorker
from tallgrass.cluster.setup import Setup
from tallgrass.cluster.slurm import maintain_workers

READY = "tallgrass-node "
_DEATH_SECONDS = 60


@dataclass(frozen=True)
class Machine:
    """With no scheduler to `join`, it is one, on `host`. `pems` holds the text of its certificates.

    A scheduler's `secret` is the start of its dashboard's paths.
    """

    setup: Setup
    log: str
    join: str | None = None
    host: str | None = None
    idle_seconds: int | None = None
    pems: dict[str, str] = field(default_factory=dict)
    scheduler_id: str = ""
    secret: str = ""

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def main() -> None:
    given = json.load(sys.stdin)
    node = Machine(**{**given, "setup": Setup(**given["setup"])})
    # Slurm takes a job to be over when its first process ends. Everywhere else, the starter waits for that.
    if node.setup.kind != "slurm":
        if os.fork():
            os._exit(0)
        os.setsid()
    with dask.config.set(SETTINGS):
        asyncio.run(_serve(node))


async def _serve(node: Machine) -> None:
    setup, log = node.setup, Path(node.log).expanduser()
    log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    async with AsyncExitStack() as stack:
        facts: dict[str, Any] = {"address": node.join, "id": node.scheduler_id, "pid": os.getpid()}
        scheduler = None
        if node.join is None:
            scheduler = await stack.enter_async_context(_scheduler(node))
            dashboard = f"{setup.dashboard.rpartition(':')[0]}:{scheduler.http_server.port}"
            facts |= {"address": scheduler.address, "id": scheduler.id, "dashboard": dashboard}
            if node.idle_seconds:
                await close_when_idle(node.idle_seconds, scheduler)
        count = (setup.workers or CPU_COUNT) if node.join or setup.kind == "local" else 0
        make = partial(_nanny, node, facts["address"], count)
        workers = asyncio.gather(
            *(keep_joined(make, facts["id"]) for _ in range(count)), return_exceptions=True
        )
        ended = asyncio.ensure_future(scheduler.finished()) if scheduler else workers
        # Before anything is started that would outlive this process.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, ended.cancel)
        print(READY + json.dumps(facts), flush=True)
        if setup.kind != "slurm":
            _let_go(log)
        elif scheduler is not None:
            pems = {name: text for name, text in node.pems.items() if name in (AUTHORITY, "worker")}
            joining = Machine(setup, node.log, scheduler.address, pems=pems, scheduler_id=scheduler.id)
            stack.enter_context(maintain_workers(setup, joining.to_json(), partial(_slurm_jobs, scheduler)))
        await asyncio.wait([ended])
        workers.cancel()
        await asyncio.wait([workers])


def _slurm_jobs(scheduler: Any) -> set[str]:
    return {str(each.name).partition("-")[0] for each in list(scheduler.workers.values())}


def _scheduler(node: Machine) -> Any:
    setup = node.setup
    return PrivateScheduler(
        node.secret,
        host=None if setup.interface else node.host,
        interface=setup.interface,
        port=setup.port,
        protocol="tls" if node.pems else "tcp",
        security=security(node.pems, "scheduler") if node.pems else None,
        dashboard_address=setup.dashboard,
    )


def _nanny(node: Machine, address: str, count: int) -> Nanny:
    setup, job = node.setup, os.environ.get("SLURM_JOB_ID")
    return Nanny(
        address,
        name=f"{job}-{uuid.uuid4().hex[:8]}" if setup.kind == "slurm" else None,
        # Without a host it listens on every interface.
        host="127.0.0.1" if setup.kind == "local" and not setup.interface else None,
        nthreads=1,
        memory_limit=setup.memory or MEMORY_LIMIT // count,
        interface=setup.interface,
        security=security(node.pems, "worker") if node.pems else None,
        worker_class=PrivateWorker,
        death_timeout=_DEATH_SECONDS,
    )


def _let_go(log: Path) -> None:
    """Close the starter's pipes, which ends its wait and its SSH session."""
    log.touch(mode=0o600)
    with log.open("ab") as output, Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)


if __name__ == "__main__":
    main()
