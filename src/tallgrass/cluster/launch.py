"""Starting and stopping the cluster of a set-up. It runs on after the process that started it."""

import json
import logging
import os
import shlex
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import distributed
from distributed.comm import get_address_host

from tallgrass.cluster import gateway, slurm
from tallgrass.cluster.certificates import ensure_certificates, pem_files, write_private
from tallgrass.cluster.connection import CERTIFICATES_KEY, connect
from tallgrass.cluster.idling import close_when_idle
from tallgrass.cluster.node import READY, Machine
from tallgrass.cluster.pages import PAGE, install_pages
from tallgrass.cluster.private import new_secret
from tallgrass.cluster.setup import Begun, Setup
from tallgrass.errors import InputError, JobError, SchedulerSilent

# How long a cluster that was started for one detached job outlasts its work.
IDLE_SECONDS = 600
_START_SECONDS = 60
_PARALLEL_HOSTS = 16

_log = logging.getLogger("tallgrass")


def running(setup: Setup) -> distributed.Client | None:
    """A client of the set-up's cluster, if it is up. Raises `SchedulerSilent` if it does not answer."""
    if not setup.scheduler_file.exists():
        return None
    _require_private(setup)
    try:
        return _connect(setup)
    except JobError:
        if not _has_scheduler(setup):
            return None
    raise SchedulerSilent(
        f"The scheduler at {facts_of(setup)['address']} is still running, but does not answer. Try again, or "
        "end it with `tallgrass cluster stop`."
    )


def _has_scheduler(setup: Setup) -> bool:
    """By asking what started it."""
    facts = facts_of(setup)
    if setup.kind == "slurm":
        return "slurm_job" in facts and slurm.is_queued(facts["slurm_job"])
    if setup.kind == "gateway":
        return gateway.is_running(setup, facts.get(gateway.NAME_KEY, ""))
    command = [*_shell(setup, _scheduler_host(setup)), f"ps -ww -o args= -p {facts['pid']:d}"]
    with suppress(subprocess.TimeoutExpired):
        done = subprocess.run(command, input=b"", capture_output=True, timeout=_START_SECONDS)
        return b"tallgrass.cluster.node" in done.stdout
    return False


def _scheduler_host(setup: Setup) -> str | None:
    return (setup.scheduler or setup.hosts[0]) if setup.kind == "ssh" else None


@contextmanager
def client_of(setup: Setup, detached: bool) -> Iterator[distributed.Client]:
    """A cluster that has to be started ends with the job: at once, or if that is detached, once idle."""
    found = running(setup)
    with found or start(setup, IDLE_SECONDS) as client:
        require_tls(setup)
        try:
            yield client
        finally:
            if found is None and not detached:
                stop(setup, client)


def start(setup: Setup, idle_seconds: int | None = None) -> distributed.Client:
    """If this fails or is interrupted, what it has started is ended, since nobody has a client to stop it."""
    setup.state_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _require_private(setup)
    with ExitStack() as undo:
        facts = _start_scheduler(setup, idle_seconds, lambda end: undo.callback(_end_unused, end))
        undo.callback(setup.scheduler_file.unlink, missing_ok=True)
        write_private(setup.scheduler_file, json.dumps(facts, indent=1).encode())
        client = _connect(setup)
        undo.callback(client.close)
        if setup.kind == "gateway":
            client.run_on_scheduler(install_pages)
        if setup.kind == "gateway" and idle_seconds:
            client.run_on_scheduler(close_when_idle, idle_seconds)
        if setup.kind == "ssh":
            log, pems = _remote_log(setup, "workers"), _pems(setup, "worker")
            node = Machine(setup, log, facts["address"], pems=pems, scheduler_id=facts["id"])
            with ThreadPoolExecutor(_PARALLEL_HOSTS) as pool:
                list(pool.map(lambda host: _start_node(node, host), setup.hosts))
        undo.pop_all()
        return client


def stop(setup: Setup, client: distributed.Client | None) -> None:
    """Workers end with their scheduler. Without a client, it is ended by what started it."""
    facts = facts_of(setup)
    if setup.kind == "gateway":
        if client is not None:
            client.close()
        gateway.stop(setup, facts[gateway.NAME_KEY])
    elif client is not None:
        client.shutdown()
    elif setup.kind == "slurm":
        slurm.cancel_jobs(setup, facts["slurm_job"])
    else:
        _end_node(setup, _scheduler_host(setup), facts["pid"])
    setup.scheduler_file.unlink(missing_ok=True)


def facts_of(setup: Setup) -> dict[str, Any]:
    """Of the cluster that was last started."""
    return dict(json.loads(setup.scheduler_file.read_bytes()))


def dashboard_link(setup: Setup) -> str:
    """With its secret. A loopback address is that of the scheduler's machine."""
    facts = facts_of(setup)
    if setup.kind == "gateway":
        return str(facts["link"])
    host, _, port = facts["dashboard"].rpartition(":")
    host = host if host == "127.0.0.1" else get_address_host(facts["address"])
    return f"http://{host}:{port}/{facts['secret']}/status"


def find_jobs_link(dashboard: str) -> str:
    """That of the list of jobs, given the dashboard's."""
    return f"{dashboard.removesuffix('status')}{PAGE}"


def require_tls(setup: Setup) -> None:
    """Of the running cluster, unless its set-up does without."""
    facts = facts_of(setup)
    if setup.tls and facts["address"].startswith("tcp://"):
        raise InputError(
            f"The cluster at {facts['address']} was started without TLS, so any user of its machine can run "
            f"code on it. End it, with `tallgrass cluster stop` or `kill {facts['pid']}`, and start it again."
        )


def _require_private(setup: Setup) -> None:
    """Whoever can write to the folder can put a scheduler and keys of their own in it."""
    found = setup.state_folder.stat()
    if found.st_uid != os.geteuid() or found.st_mode & 0o022:
        raise InputError(
            f"Another user can write to {setup.state}, which holds the cluster's keys. Give the set-up a "
            f"`state` folder of your own, or run: chmod 700 {shlex.quote(setup.state)}"
        )


def _connect(setup: Setup) -> distributed.Client:
    if setup.kind == "gateway":
        return gateway.connect(setup, facts_of(setup).get(gateway.NAME_KEY, ""))
    return connect(str(setup.scheduler_file))


def _start_scheduler(setup: Setup, idle_seconds: int | None, begun: Begun) -> dict[str, Any]:
    if setup.kind == "gateway":
        return gateway.start(setup, begun)
    if setup.tls and not setup.certificates:
        ensure_certificates(setup.certificate_folder)
    secret = new_secret()
    log, pems, host = setup.state_folder / "scheduler.log", _pems(setup, "scheduler"), _scheduler_host(setup)
    if host is not None:
        address = host.rpartition("@")[2]
        node = Machine(
            setup, _remote_log(setup, "scheduler"), None, address, idle_seconds, pems, secret=secret
        )
    else:
        loopback = "127.0.0.1" if setup.kind == "local" else None
        node = Machine(
            setup, str(log), None, loopback, idle_seconds, pems | _pems(setup, "worker"), secret=secret
        )
    if setup.kind == "slurm":
        job, output = slurm.start_scheduler_job(setup, node.to_json(), log, READY, begun)
        facts = _facts(output) | {"slurm_job": job}
    else:
        facts = _start_node(node, host)
        begun(partial(_end_node, setup, host, facts["pid"]))
    facts["secret"] = secret
    return facts | ({CERTIFICATES_KEY: str(setup.certificate_folder)} if setup.tls else {})


def _end_unused(end: Callable[[], object]) -> None:
    """Its own failure must not hide the one that ended the start."""
    try:
        end()
    except (JobError, subprocess.SubprocessError) as error:
        _log.warning("The scheduler that was being started may still be running: %s", error)


def _shell(setup: Setup, host: str | None) -> list[str]:
    # In batch mode, since a prompt for a password would only hang.
    ssh = ["ssh", *setup.ssh_options, "-o", "BatchMode=yes", "-o", "ConnectTimeout=10", "--"]
    return [*ssh, host] if host else ["bash", "-c"]


def _end_node(setup: Setup, host: str | None, pid: int) -> None:
    command = [*_shell(setup, host), f"kill {pid:d} && (kill -CONT {pid:d} || true)"]
    subprocess.run(command, input=b"", capture_output=True, check=True, timeout=_START_SECONDS)


def _start_node(node: Machine, host: str | None) -> dict[str, Any]:
    setup, where = node.setup, host or "this machine"
    command = [*_shell(setup, host), setup.node_command]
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
    files = pem_files(setup.certificate_folder, role) if setup.tls else {}
    return {name: path.read_text() for name, path in files.items()}


def _remote_log(setup: Setup, role: str) -> str:
    return f"~/.tallgrass/{setup.state_folder.name}/{role}.log"
