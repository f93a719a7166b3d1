"""Plans and runs of the size that a thousand workers would take, and what the scheduler costs."""

import time

import zarr
from distributed import Client, LocalCluster
from harness import Row, fresh, peak_memory, timed, warm_cluster

import tallgrass as tg
from tallgrass.engine.executors.on_cluster import Cluster
from tallgrass.engine.run import Run, unstored_run
from tallgrass.engine.steps.step import Steps, blocks_of, items_of


class Submitted(Exception):
    pass


def plan_rows():
    # No chunk is written, so that Zarr reads each as zeros.
    array = zarr.create_array(
        fresh("huge"), shape=(125_000 * 100_000, 100), chunks=(125_000, 100), dtype="f8", compressors=None
    )

    def stop_once_scheduled(activity):
        if client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
            raise Submitted

    with warm_cluster() as client, peak_memory() as peak:
        began = time.perf_counter()
        try:
            Run(Steps(Cluster(client), None, stop_once_scheduled)).fold(
                "wait", blocks_of(tg.read(array)), wait, max
            )
        except Submitted:
            seconds = time.perf_counter() - began
    ours = f"{seconds:.1f} s, {peak.client / 1e6:.0f} MB"
    yield Row(
        "building and submitting 100,000 blocks (10 TB)",
        "",
        ours,
        "",
        "",
        "10 s, 1 GB",
        seconds < 10 and peak.client < 1e9,
        "client and scheduler together",
    )
    model = tg.Model(lambda x: -(x**2).sum(axis=1) / 2, 10, lambda x: -x)
    with warm_cluster():
        [(seconds, samples)] = timed(lambda: tg.sample(model, 100_000, 100, out=fresh("many")), repeats=1)
    yield Row(
        "100,000 chains x 100 draws x 10", "", f"{seconds:.0f} s", "", "", "converges", samples.converged
    )


def wait(item):
    time.sleep(0.002)
    return 0


def scheduler_rows(workers=32):
    """The scheduler's own processor time, since the workers that wait share its two cores."""
    options = {
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
        "memory_limit": 0,
        "silence_logs": "ERROR",
    }
    with LocalCluster(n_workers=workers, **options) as cluster, Client(cluster) as client:
        run = unstored_run(Cluster(client))
        run.fold("wait", items_of(range(8 * workers)), wait, max)
        [(step, _)] = timed(lambda: run.fold("wait", items_of([0]), wait, max), repeats=21)
        began, count = time.process_time(), 15 * workers
        for _ in range(10):
            run.fold("wait", items_of(range(count)), wait, max)
        task = (time.process_time() - began) / (10 * count * 4 / 3)
    for work, seconds in (("a task", task), ("a step", step)):
        yield Row(
            f"scheduler and client, {work}, {workers} workers that wait",
            "",
            f"{1e3 * seconds:.2f} ms",
            "",
            "",
            "",
            True,
        )
