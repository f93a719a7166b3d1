"""Commands on a cluster."""

from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from tallgrass.cli import exits
from tallgrass.cluster import launch
from tallgrass.cluster.certificates import make_certificates
from tallgrass.cluster.setup import Setup, read_setup
from tallgrass.errors import SchedulerSilent


def cluster(action: Literal["start", "status", "stop"], setup: str) -> int:
    """Start, look at or stop the cluster of a set-up. It runs on until it is stopped.

    Args:
        action: What to do.
        setup: The set-up's file, such as cluster/local.toml.
    """
    chosen = read_setup(Path(setup).expanduser())
    try:
        client = launch.running(chosen) or (launch.start(chosen) if action == "start" else None)
    except SchedulerSilent:
        if action != "stop":
            raise
        launch.stop(chosen, None)
        print(f"The cluster of {setup} did not answer, and has been ended.")
        return exits.DONE
    if client is None:
        print(f"The cluster of {setup} is not running.")
        return exits.DONE if action == "stop" else exits.FAILED
    with client:
        if action == "stop":
            launch.stop(chosen, client)
            print(f"The cluster of {setup} has stopped.")
        else:
            launch.require_tls(chosen)
            print(_description(chosen, len(client.nthreads())))
            print(f"Use it with: --cluster {setup}")
    return exits.DONE


def certificates(folder: str) -> int:
    """Make the TLS certificates of a cluster: its authority, scheduler, workers and clients.

    Args:
        folder: Where to put them.
    """
    make_certificates(Path(folder).expanduser())
    print(f"The certificates are in {folder}. Whoever has one can run code on the cluster.")
    return exits.DONE


def _description(setup: Setup, workers: int) -> str:
    address, link = launch.facts_of(setup)["address"], launch.dashboard_link(setup)
    page, machine = urlsplit(link), urlsplit(address).hostname
    jobs = launch.find_jobs_link(link)
    if setup.kind != "gateway" and page.hostname == "127.0.0.1" != machine:
        link += f" (after ssh -L {page.port}:127.0.0.1:{page.port} {machine})"
    return f"Scheduler: {address}\nDashboard: {link}\nJobs: {jobs}\nWorkers so far: {workers}"
