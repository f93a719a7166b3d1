"""Plans of the size that a thousand workers would take, and runs on real workers whose tasks only wait."""

import time
from contextlib import contextmanager

import dask
import numpy as np
import zarr
from distributed import Client, LocalCluster
from harness import Row, fresh, made, peak_memory, timed, warm_cluster

import tallgrass as tg
from tallgrass.cluster.local import SETTINGS
from tallgrass.engine.executors.cluster import Cluster
from tallgrass.engine.run import Run

WORKERS = 32
BLOCKS = 100_000
DENSITY_SECONDS = 0.05


class Submitted(Exception):
    pass


def at_most(work, seconds, target, note="", unit="s"):
    figure = seconds * (1e3 if unit == "ms" else 1)
    return Row(
        work,
        "",
        f"{figure:.2f} {unit}",
        "",
        "",
        f"{target} {unit}" if target else "",
        figure <= (target or figure),
        note,
    )


def efficient(work, busy, seconds, workers, note=""):
    share = busy / workers / seconds
    target = "85%" if workers == WORKERS else ""
    ideal = f"{busy / workers:.2f} s"
    return Row(
        f"{work}, {workers} workers",
        "no overhead",
        f"{seconds:.2f} s",
        ideal,
        f"{share:.0%} efficient",
        target,
        share >= 0.85 or not target,
        note,
    )


def empty_chunks(path):
    zarr.create_array(
        path, shape=(125_000 * BLOCKS, 100), chunks=(125_000, 100), dtype="f8", compressors=None
    )
    for block in range(BLOCKS):
        (path / "c" / str(block)).mkdir(parents=True)
        (path / "c" / str(block) / "0").touch()


def plan_rows():
    def stop_once_scheduled(activity):
        if client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
            raise Submitted

    path = made("many-chunks.zarr", empty_chunks)
    [(listing, table)] = timed(lambda: tg.read(path), repeats=1)
    with warm_cluster() as client, peak_memory() as peak:
        client.retire_workers(close_workers=True)  # The chunks are empty files, and are not to be read.
        client.cluster.scale(0)
        executor = Cluster(client)
        executor.threads = lambda: 1000
        began = time.perf_counter()
        try:
            Run(executor, None, stop_once_scheduled).fold("wait", table, wait, max)
        except Submitted:
            seconds = time.perf_counter() - began
    note = (
        f"client and scheduler, in {peak.client / 1e6:.0f} MB. Listing the files first took {listing:.1f} s"
    )
    yield at_most("a plan of 100,000 blocks of Zarr (10 TB)", seconds, 3, note)


def chain_rows():
    model = tg.Model(lambda x: -(x**2).sum(axis=1) / 2, 10, lambda x: -x)
    with warm_cluster():
        [(seconds, samples)] = timed(lambda: tg.sample(model, 100_000, 100, out=fresh("many")), repeats=1)
    yield Row(
        "100,000 chains x 100 draws x 10", "", f"{seconds:.0f} s", "", "", "converges", samples.converged
    )


def wait(item):
    time.sleep(0.002)
    return 0


def wait_a_second(item):
    time.sleep(1)
    return 1


def load_libraries():
    for name in ("fold", "sample"):
        getattr(tg, name)


@contextmanager
def waiting_workers(count):
    """Each is a process. They share the two cores with the scheduler, so they don't watch their own load."""
    quiet = {
        "distributed.worker.profile.enabled": False,
        "distributed.admin.tick.interval": "1s",
        "distributed.admin.system-monitor.interval": "5s",
        "distributed.admin.system-monitor.gil.enabled": False,
    }
    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": 0, "silence_logs": "ERROR"}
    with (
        dask.config.set(SETTINGS | quiet),
        LocalCluster(n_workers=count, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        client.run(load_libraries)
        Run(Cluster(client)).fold("wait", range(8 * count), wait, max)
        yield client


@tg.operation
def slow_fold(run, blocks: int) -> int:
    return run._steps.fold("wait", range(blocks), wait_a_second)


@tg.operation
def empty_loop(run, steps: int, tasks: int) -> int:
    return run.loop("loop", 0, lambda state: run._steps.fold("wait", range(tasks), wait, max), limit=steps)


def scheduler_rows():
    """The times of steps include their tasks' 2 ms, and the job folder's checkpoints."""
    with waiting_workers(WORKERS) as client:
        run, count, began = Run(Cluster(client)), 15 * WORKERS, time.process_time()
        for _ in range(10):
            run.fold("wait", range(count), wait, max)
        task = (time.process_time() - began) / (10 * count * 4 / 3)
        yield at_most(f"scheduler and client, a task, {WORKERS} workers", task, None, "processor time", "ms")
        for tasks, steps, target in ((1, 100, 30), (WORKERS, 20, 100)):
            (seconds, _), (bare, _) = timed(
                lambda size=(steps, tasks): empty_loop(*size, out=fresh("loop"), version="1"),
                lambda size=(steps, tasks): bare_loop(client, *size),
            )
            work = f"a step of a loop, of {tasks} task{'s' * (tasks > 1)}, {WORKERS} workers"
            yield at_most(work, seconds / steps, target, "with a job folder", "ms")._replace(
                peer="`client.map` and `gather`",
                theirs=f"{1e3 * bare / steps:.2f} ms",
                ratio=f"{seconds / bare:.2f}x the time",
            )


def bare_loop(client, steps, tasks):
    for _ in range(steps):
        client.gather(client.map(wait, range(tasks), pure=False))


def fold_rows():
    for workers in (8, 16, WORKERS, 64):
        with waiting_workers(workers):
            began = time.perf_counter()
            blocks = slow_fold(20 * workers, out=fresh("fold"), version="1")
            yield efficient(
                "a fold of 1 s blocks, 20 for each worker", blocks, time.perf_counter() - began, workers
            )


def sampling_rows():
    def density(x):
        time.sleep(DENSITY_SECONDS)
        return -np.sum((x / [1, 2, 3]) ** 2) / 2

    model = tg.Model(density, 3, vectorized=False)
    with waiting_workers(WORKERS):
        began = time.perf_counter()
        samples = tg.sample(model, chains=WORKERS, draws=500, out=fresh("sample"))
        seconds = time.perf_counter() - began
    note = f"{samples.gradients:,} calls, {WORKERS * 500:,} of them for the kept draws"
    yield efficient(
        "`sample`, a density of 50 ms, with its warm-up",
        samples.gradients * DENSITY_SECONDS,
        seconds,
        WORKERS,
        note,
    )


def turn_rows(task_seconds=2.0):
    small = np.random.default_rng(0).normal(size=(1000, 10))
    with warm_cluster() as client:
        long_ones = [
            tg.submit(
                tg.map, lambda item: time.sleep(task_seconds), range(100), out=fresh("long"), client=client
            )
            for _ in range(20)
        ]
        while min(job.status().total for job in long_ones) == 0:
            time.sleep(0.1)
        starts, ends = [], []
        for wait_first in np.linspace(0, task_seconds, 5):
            time.sleep(wait_first)
            began, job = time.perf_counter(), tg.submit(tg.pca, small, out=fresh("small"), client=client)
            while job.status().step == "waiting for a worker":
                time.sleep(0.01)
            starts.append(time.perf_counter() - began)
            job.result()
            ends.append(time.perf_counter() - began)
        for job in long_ones:
            job.cancel()
    note = f"the slowest of five, on two workers. It had ended after {max(ends):.1f} s"
    yield at_most("a small PCA begins, behind 20 jobs whose tasks take 2 s", max(starts), task_seconds, note)
