"""Starting and stopping the cluster of a set-up. It runs on after the process that started it."""

import json
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import distributed

from tallgrass.cluster import gateway
from tallgrass.cluster.certificates import AUTHORITY, make_certificates, pem_file, pem_files
from tallgrass.cluster.connection import CERTIFICATES_KEY, connect
from tallgrass.cluster.idling import close_when_idle
from tallgrass.cluster.node import READY, Machine
from tallgrass.cluster.setup import Setup
from tallgrass.cluster.slurm import start_scheduler_job
from tallgrass.errors import JobError

# How long a cluster that was started for one detached job outlasts its work.
IDLE_SECONDS = 600
_START_SECONDS = 60
_PARALLEL_HOSTS = 16


def running(setup: Setup) -> distributed.Client | None:
    """A client of the set-up's cluster, if it is up."""
    if setup.scheduler_file.exists():
        with suppress(JobError):
            return _connect(setup)
    return None


@contextmanager
def client_of(setup: Setup, detached: bool) -> Iterator[distributed.Client]:
    """A cluster that has to be started ends with the job: at once, or if that is detached, once idle."""
    found = running(setup)
    with found or start(setup, IDLE_SECONDS) as client:
        try:
            yield client
        finally:
            if found is None and not detached:
                stop(setup, client)


def start(setup: Setup, idle_seconds: int | None = None) -> distributed.Client:
    setup.state_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if setup.kind == "gateway":
        setup.scheduler_file.write_text(json.dumps(gateway.start(setup), indent=1))
        client = _connect(setup)
        if idle_seconds:
            client.run_on_scheduler(close_when_idle, idle_seconds)
        return client
    if (
        setup.encrypted
        and not setup.certificates
        and not pem_file(setup.certificate_folder, AUTHORITY).exists()
    ):
        make_certificates(setup.certificate_folder)
    facts = _start_scheduler(setup, idle_seconds)
    if setup.encrypted:
        facts[CERTIFICATES_KEY] = str(setup.certificate_folder)
    setup.scheduler_file.write_text(json.dumps(facts, indent=1))
    client = _connect(setup)
    if setup.kind == "ssh":
        node = Machine(
            setup,
            _remote_log(setup, "workers"),
            facts["address"],
            pems=_pems(setup, "worker"),
            scheduler_id=facts["id"],
        )
        try:
            with ThreadPoolExecutor(_PARALLEL_HOSTS) as pool:
                list(pool.map(lambda host: _start_node(node, host), setup.hosts))
        except BaseException:
            stop(setup, client)
            raise
    return client


def stop(setup: Setup, client: distributed.Client) -> None:
    """Workers end with their scheduler."""
    if setup.kind == "gateway":
        client.close()
        gateway.stop(setup, facts_of(setup)[gateway.NAME_KEY])
    else:
        client.shutdown()
    setup.scheduler_file.unlink(missing_ok=True)


def facts_of(setup: Setup) -> dict[str, Any]:
    """Of the cluster that was last started."""
    return dict(json.loads(setup.scheduler_file.read_bytes()))


def _connect(setup: Setup) -> distributed.Client:
    if setup.kind == "gateway":
        return gateway.connect(setup, facts_of(setup).get(gateway.NAME_KEY, ""))
    return connect(str(setup.scheduler_file))


def _start_scheduler(setup: Setup, idle_seconds: int | None) -> dict[str, Any]:
    log, pems = setup.state_folder / "scheduler.log", _pems(setup, "scheduler")
    if setup.kind == "local":
        node = Machine(setup, str(log), None, "127.0.0.1", idle_seconds, pems | _pems(setup, "worker"))
        return _start_node(node, None)
    if setup.kind == "slurm":
        node = Machine(setup, str(log), None, None, idle_seconds, pems | _pems(setup, "worker"))
        return _facts(start_scheduler_job(setup, node.to_json(), log, READY))
    host = setup.scheduler or setup.hosts[0]
    node = Machine(setup, _remote_log(setup, "scheduler"), None, host.rpartition("@")[2], idle_seconds, pems)
    return _start_node(node, host)


def _start_node(node: Machine, host: str | None) -> dict[str, Any]:
    setup, where = node.setup, host or "this machine"
    # In batch mode, since a prompt for a password would only hang.
    ssh = ["ssh", *setup.ssh_options, "-o", "BatchMode=yes", "-o", "ConnectTimeout=10", "--", where]
    command = [*(ssh if host else ["bash", "-c"]), setup.node_command]
    try:
        done = subprocess.run(
            command, input=node.to_json(), capture_output=True, text=True, timeout=_START_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise JobError(
            f"Nothing had started on {where} after {_START_SECONDS} seconds. See {node.log} there."
        ) from None
    if READY not in done.stdout:
        advice = f"`ssh {where}` needs no password, and that " * bool(host)
        raise JobError(
            f"The cluster could not start on {where}: {' '.join(done.stderr.splitlines()[-3:])}\n"
            f"Check that {advice}{setup.python} there has Tallgrass."
        )
    return _facts(done.stdout)


def _facts(output: str) -> dict[str, Any]:
    return dict(json.loads(output.partition(READY)[2].splitlines()[0]))


def _pems(setup: Setup, role: str) -> dict[str, str]:
    files = pem_files(setup.certificate_folder, role) if setup.encrypted else {}
    return {name: path.read_text() for name, path in files.items()}


def _remote_log(setup: Setup, role: str) -> str:
    return f"~/.tallgrass/{setup.state_folder.name}/{role}.log"
