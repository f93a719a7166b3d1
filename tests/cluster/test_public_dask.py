"""Jobs use a cluster as any client does, and leave it as it was."""

import os
import signal
import subprocess
import sys
import time

import dask
import dask.array as da
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import pytest
from dask.task_spec import Task
from numpy.testing import assert_allclose
from parts.gates import open_gate, submit_gate
from parts.processes import eventually

import tallgrass as tg
from tallgrass.engine.executors.executor import wrap_task

X = np.random.default_rng(0).normal(size=(600, 4))
OPTIONS = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}


def test_no_method_of_the_scheduler_is_replaced_and_nothing_is_left_on_it(two_workers, tmp_path):
    def look(dask_scheduler):
        return [name for name in vars(dask_scheduler) if callable(getattr(type(dask_scheduler), name, None))]

    tg.submit(tg.pca, X, out=tmp_path, client=two_workers).result(60)
    assert two_workers.run_on_scheduler(look) == []
    eventually(lambda: not two_workers.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))


def test_dask_still_queues_the_tasks_that_we_mark_as_roots(one_worker):
    """The mark is all that we set beyond the public interface. Without it, jobs only share worse."""
    key = "marked", 0
    future = one_worker.get({key: wrap_task(key, Task(None, int), len, is_root=True)}, key, sync=False)
    assert future.result() == 0
    assert one_worker.run_on_scheduler(
        lambda dask_scheduler: dask_scheduler.is_rootish(dask_scheduler.tasks[key])
    )


@pytest.mark.parametrize("is_submitted", [False, True])
def test_an_annotation_says_where_the_tasks_run(is_submitted, two_workers, tmp_path):
    for worker in two_workers.nthreads():
        call = tg.map, lambda item: time.sleep(0.01) or distributed.get_worker().address, range(40)
        job = {"client": two_workers, "out": tmp_path, "overwrite": True}
        with dask.annotate(workers=[worker]):
            places = tg.submit(*call, **job).result(60) if is_submitted else call[0](*call[1:], **job)
        assert set(places) == {worker}


@pytest.mark.slow
def test_persisted_and_shuffled_collections_are_input(two_workers):
    frame = pd.DataFrame(X, columns=list("abcd"))
    expected = tg.pca(X, 2).explained_variance
    with two_workers.as_current(), dask.config.set(scheduler=two_workers):
        persisted = da.from_array(X, (50, 4)).persist()
        rechunked = (da.from_array(X, (600, 1)) + 0).rechunk((50, 4), method="p2p")
        shuffled = dd.from_pandas(frame, npartitions=8).shuffle("a", shuffle_method="p2p")
        for data in (persisted - persisted.mean(0), rechunked - rechunked.mean(0), shuffled):
            assert_allclose(tg.pca(data, 2, client=two_workers).explained_variance, expected)


@pytest.mark.slow
def test_a_job_waits_for_another_for_longer_than_the_scheduler_waits_for_workers(tmp_path):
    with (
        dask.config.set({"distributed.scheduler.no-workers-timeout": "1s"}),
        distributed.Client(n_workers=1, set_as_default=False, **OPTIONS) as client,
    ):
        job = tg.submit(tg.pca, X, after=submit_gate(tmp_path, client), out=tmp_path / "job", client=client)
        time.sleep(4)
        assert job.status().state == "waiting"
        open_gate(tmp_path)
        assert job.result(60).rows == len(X)


@pytest.mark.slow
def test_the_tasks_of_a_worker_that_stays_paused_go_to_the_others(tmp_path):
    def pause_one(item):
        worker = distributed.get_worker()
        if item == 0 and not (tmp_path / "paused").exists():
            (tmp_path / "paused").touch()
            time.sleep(1)  # So that it has been given another task.
            worker.loop.add_callback(setattr, worker, "status", distributed.core.Status.paused)
        time.sleep(0.7)
        return item

    settings = {"distributed.worker.memory.pause": False, "distributed.scheduler.work-stealing": False}
    with (
        dask.config.set(settings),
        distributed.Client(n_workers=2, set_as_default=False, **OPTIONS) as client,
    ):
        assert list(tg.map(pause_one, range(6), client=client)) == list(range(6))


def test_a_script_whose_scheduler_is_killed_ends_in_a_sentence(standing, tmp_path):
    cluster = standing(workers=1).start()
    script = (
        "import sys, time, pathlib, tallgrass as tg\n"
        "tg.map(lambda at: pathlib.Path(at).touch() or time.sleep(60), [sys.argv[1]], client=sys.argv[2])"
    )
    command = [sys.executable, "-c", script, tmp_path / "begun", cluster.setup.scheduler_file]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        eventually((tmp_path / "begun").exists)
        os.kill(cluster.facts["pid"], signal.SIGKILL)
        lines = process.communicate(timeout=90)[1].splitlines()
    assert "The cluster was lost" in lines[-1]
    assert len(lines) < 10, "\n".join(lines)
