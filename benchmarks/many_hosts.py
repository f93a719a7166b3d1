"""A pipeline and many chains on separate hosts, through every kind of fault. It needs root, sshd and weed.

A host is a network namespace, with a home of its own. The hosts share Python's installation and nothing else.
"""

import os
import signal
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
from every_operation import bits, schools
from harness import Row
from parts.clusters import Standing
from parts.hosts import namespaces, on_host, set_link
from parts.processes import eventually, program
from parts.s3 import S3Server
from parts.ssh import make_keys, sshd

import tallgrass as tg


class Size(NamedTuple):
    """Dask gives a connection up after `patience` seconds. A partition lasts until it has.

    Each of the `rounds` has every kind of fault, and waits for work whose name begins so.
    """

    workers: int
    rows: int
    chains: int
    draws: int
    patience: int
    outage: float
    rounds: tuple[str, ...]


FULL = Size(
    workers=6, rows=400_000, chains=4096, draws=2000, patience=30, outage=30, rounds=("", "sample: draws")
)
SHORT = Size(workers=2, rows=40_000, chains=256, draws=250, patience=12, outage=1, rounds=("",))
DATA = "s3://bucket/rows.csv"
STEPS = ("table", "pca", "fit", "chains")


def script(size, home, start):
    """`start` is `tg.submit` on a cluster, or something that calls the operation at once."""
    table = start(tg.ingest, DATA, out=f"{home}/table")
    pca = start(tg.pca, table, 5, method="randomized", tol=1e-10, keep=["scores"], out=f"{home}/pca")
    start(tg.regress, pca["scores"], table["y"], out=f"{home}/fit")
    start(tg.sample, tg.Model.from_numpyro(schools), size.chains, size.draws, out=f"{home}/chains")


def on_threads(function, *arguments, out, **options):
    with warnings.catch_warnings(action="ignore", category=tg.ConvergenceWarning):
        function(*arguments, out=out, **options)
    return tg.Job(out)


@contextmanager
def hosts_of(size, folder):
    keys, private = folder / "keys", folder / "private"
    keys.mkdir()
    private.mkdir()
    options = make_keys(keys)
    with ExitStack() as stack:
        _, hosts = stack.enter_context(namespaces(size.workers + 2))
        (storage, scheduler, *workers), names = hosts.values(), dict(zip(hosts.values(), hosts, strict=True))
        server = S3Server(keys, storage, [program("ip"), "netns", "exec", names[storage]])
        stack.callback(server.kill)
        stack.enter_context(mock.patch.dict(os.environ, server.environment))
        server.s3fs.S3FileSystem.clear_instance_cache()
        server.start()
        environment = server.environment | {"DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": f"{size.patience}s"}
        for address in (scheduler, *workers):
            stack.enter_context(sshd(keys, address, 22, environment, on_host(names[address], private)))
        cluster = Standing(
            private,
            kind="ssh",
            scheduler=scheduler,
            hosts=workers,
            workers=1,
            memory="3GB",
            ssh_options=options,
        )
        stack.callback(cluster.kill)
        yield SimpleNamespace(cluster=cluster, server=server, names=names, logs=keys)


class Trial:
    """Each fault falls while a job is at work. Where all have ended, the script runs again in a new place."""

    def __init__(self, size, hosts):
        self.size, self.hosts, self.cluster, self.prefixes, self.faults = size, hosts, hosts.cluster, [], []
        self.start_cluster()

    def start_cluster(self):
        self.cluster.start()
        self.all_workers_are_there()
        assert {each.partition(":")[0] for each in self.cluster.client.nthreads()} == {"tls"}

    def all_workers_are_there(self):
        self.cluster.client.wait_for_workers(self.size.workers, timeout=300)

    def submit(self):
        script(
            self.size,
            self.prefixes[-1],
            lambda *call, **options: tg.submit(*call, **options, client=self.cluster.client),
        )

    def at_work(self, wanted):
        """The address and the process of a worker that drives a job."""
        while True:
            statuses = [tg.Job(f"{home}/{step}").status() for home in self.prefixes[-1:] for step in STEPS]
            assert not [each.error for each in statuses if each.error], statuses
            working = [
                f"{each.operation}: {each.step}"
                for each in statuses
                if each.state == "running" and each.done < each.total
            ]
            if all(each.state == "done" for each in statuses):
                self.prefixes.append(f"s3://bucket/run-{len(self.prefixes)}")
                self.submit()
            elif any(each.startswith(wanted) for each in working) and (drivers := self.cluster.drivers()):
                return working, *drivers[len(self.faults) % len(drivers)]
            time.sleep(0.2)

    def suffer(self, fault, wanted):
        working, *driver = self.at_work(wanted)
        print(f"{fault.__name__}, in {working}", file=sys.stderr, flush=True)
        self.faults.append(fault.__name__)
        fault(*driver)

    def worker_kill(self, address, pid):
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: address not in self.cluster.client.nthreads())

    def partition(self, address, pid):
        name = self.hosts.names[address.removeprefix("tls://").partition(":")[0]]
        set_link(name, "down")
        eventually(lambda: address not in self.cluster.client.nthreads())
        set_link(name, "up")
        self.all_workers_are_there()

    def s3_outage(self, address, pid):
        self.hosts.server.kill()
        time.sleep(self.size.outage)
        self.hosts.server.start()
        # Heartbeats come back a little later than the storage.
        eventually(lambda: "interrupted" not in set(tg.jobs(self.prefixes[-1]).state))

    def scheduler_kill(self, address, pid):
        os.kill(self.cluster.facts["pid"], signal.SIGKILL)
        self.cluster.kill()
        self.start_cluster()
        self.submit()


def compared(size, folder):
    """For each job, whether it has the bits of a run on threads; and the faults."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(size.rows, 40)) / np.arange(1, 41) ** 0.5).add_prefix("x")
    with hosts_of(size, folder) as hosts:
        frame.assign(y=frame.x0 - frame.x1 + rng.normal(size=size.rows)).round(4).to_csv(
            folder / "rows.csv", index=False
        )
        hosts.server.files.put_file(folder / "rows.csv", DATA.removeprefix("s3://"))
        script(size, folder / "threads", on_threads)
        trial = Trial(size, hosts)
        for wanted in size.rounds:
            for fault in (
                trial.worker_kill,
                trial.s3_outage,
                trial.scheduler_kill,
                trial.worker_kill,
                trial.partition,
            ):
                trial.suffer(fault, wanted)
        same = {}
        for out in (f"{home}/{step}" for home in trial.prefixes for step in STEPS):
            with warnings.catch_warnings(action="ignore", category=tg.ConvergenceWarning):
                tg.Job(out).result(900)
            same[out] = bits(out) == bits(folder / "threads" / out.rpartition("/")[2])
        return same, trial.faults


def rows():
    with tempfile.TemporaryDirectory() as folder:
        same, faults = compared(FULL, Path(folder))
    kinds = ", ".join(
        f"{faults.count(each)} {each.replace('_', ' ').replace('s3', 'S3')}s"
        for each in dict.fromkeys(faults)
    )
    work = "ingest, randomized PCA, regression and 4,096 NumPyro chains, on six hosts with TLS and S3"
    yield Row(
        work,
        "a run on threads",
        f"{sum(same.values())} of {len(same)} jobs the same",
        "",
        "",
        "all",
        all(same.values()),
        kinds,
    )
