"""The order in which one worker takes the tasks of several jobs. It is counted, and never timed."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from parts.interrupts import at_step
from parts.processes import eventually

import tallgrass as tg


@pytest.fixture
def log(tmp_path):
    """A letter for each task that has run. While `hold` exists beside it, tasks wait."""
    (tmp_path / "log").touch()
    (tmp_path / "hold").touch()
    yield tmp_path / "log"
    (tmp_path / "hold").unlink(missing_ok=True)


def task_of(letter, log, seconds=0.05):
    path = str(log)

    def task(item):
        with Path(path).open("a") as file:
            file.write(letter)
        # Only once the other jobs have come does the work go on at its own pace.
        time.sleep(0.4 if Path(path).with_name("hold").exists() else seconds)
        return 1

    return task


@pytest.fixture
def submit(one_worker, log, tmp_path):
    @tg.operation
    def work(run, letter: str, blocks: int) -> int:
        return run._steps.fold("work", range(blocks), task_of(letter, log))

    jobs = []

    def submit(letter, blocks, **options):
        jobs.append(
            tg.submit(work, letter, blocks, out=tmp_path / letter, client=one_worker, version="1", **options)
        )
        return jobs[-1]

    yield submit
    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(tg.Job.cancel, jobs))


def once_all_have_begun(jobs, log):
    eventually(lambda: all(job.status().total for job in jobs))
    time.sleep(0.5)
    first = len(log.read_text())
    log.with_name("hold").unlink()
    for job in jobs:
        job.result(120)
    return log.read_text()[first:]


def test_jobs_of_one_priority_share_the_worker(submit, log):
    order = once_all_have_begun([submit("a", 60), submit("b", 60), submit("c", 60)], log)
    assert min(map(order[:54].count, "abc")) >= 10


@pytest.mark.slow
def test_a_higher_priority_goes_first(submit, log):
    jobs = []
    for letter, priority in (("c", -1), ("a", 0), ("b", 10)):
        jobs.append(submit(letter, 60, priority=priority))
        eventually(lambda: jobs[-1].status().total)
    order = once_all_have_begun(jobs, log)
    # The worker has two tasks of four items in hand, and each job may have found a place free.
    rest = order[16:]
    assert rest == "".join(sorted(rest, key="bac".index))
    assert min(map(rest.count, "abc")) > 8


def test_chains_do_not_keep_a_wide_job_from_its_turn(submit, one_worker, log, tmp_path):
    pause = task_of("c", log)

    def step(state, rng):
        if rng.random() < 1 / 100:
            pause(None)
        return {"x": rng.random(len(state["x"]))}

    chains = tg.submit(
        tg.run_chains,
        step,
        lambda rng, n: {"x": rng.random(n)},
        256,
        20_000,
        out=tmp_path / "c",
        client=one_worker,
        version="1",
    )
    eventually(lambda: chains.status().done)
    log.with_name("hold").unlink()
    submit("a", 15).result(120)
    status = chains.status()
    chains.cancel()
    assert status.done < status.total / 4


@pytest.mark.slow
def test_a_small_job_passes_twenty_long_ones(submit, one_worker, log, tmp_path):
    log.with_name("hold").unlink()
    gate = tmp_path / "gate"
    with at_step(0), pytest.raises(KeyboardInterrupt):
        tg.map(abs, [1], out=gate)
    long_ones = [submit(chr(ord("A") + at), 1000, after=gate) for at in range(20)]
    tg.map(abs, [1], out=gate)
    eventually(lambda: all(job.status().total for job in long_ones))
    before = len(log.read_text())
    tg.submit(tg.pca, np.eye(1000, 5), out=tmp_path / "small", client=one_worker).result(120)
    # A task has 16 items. Taking turns with all the others would come to 20 tasks for each step.
    assert len(log.read_text()) - before < 16 * 18
