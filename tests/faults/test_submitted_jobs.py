"""Submitted jobs, harmed in mid-run. Each must end in the bits of an undisturbed run."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import victims
from kinds import each_place
from parts.processes import eventually, kill_group

import tallgrass as tg


@each_place()
def test_the_submitter_is_killed_and_then_the_drivers_worker_five_times(
    kind, wire, start, place, undisturbed
):
    out, whole, cluster = place[1], undisturbed(kind), place[0].start()
    wire.arm(int(0.3 * whole.work))
    submitter = start(kind, out, str(cluster.file), "detach")
    wire.caught()
    kill_group(submitter.pid)
    for _ in range(5):
        os.kill(cluster.driver_pid(), signal.SIGKILL)
        assert tg.Job(out).status().state == "running"
        wire.arm(wire.count + whole.work // 20)
        wire.caught()
    wire.let_go()
    assert victims.bits(tg.Job(out).result(120)) == whole.bits


@each_place("sample")
def test_the_scheduler_is_killed_and_then_everything(kind, wire, place, undisturbed):
    (cluster, out), whole = place, undisturbed(kind)
    for share, kill in [(0.4, lambda pid: os.kill(pid, signal.SIGKILL)), (0.8, kill_group)]:
        wire.arm(int(share * whole.work))
        job = victims.submit(kind, wire, out=out, client=cluster.start().client)
        wire.caught()
        kill(cluster.facts["pid"])
        eventually(lambda job=job: job.status().state == "interrupted")
        cluster.kill()
    with pytest.raises(tg.JobError, match="Nobody is working on it"):
        job.result()
    wire.let_go()
    before = wire.count
    assert victims.bits(victims.run(kind, wire, out=out)) == whole.bits
    assert wire.count - before < 0.7 * whole.work


@each_place()
def test_workers_are_paused_added_and_retired(kind, wire, place, undisturbed):
    whole, cluster = undisturbed(kind), place[0].start()
    first = list(cluster.client.nthreads())
    wire.arm(int(0.5 * whole.work))
    job = victims.submit(kind, wire, out=place[1], client=cluster.client)
    paused = wire.caught()
    os.kill(paused, signal.SIGSTOP)
    cluster.add_worker("late")
    os.kill(paused, signal.SIGCONT)
    wire.arm(int(0.7 * whole.work))
    wire.caught()
    cluster.client.retire_workers(first)
    wire.let_go()
    assert victims.bits(job.result(120)) == whole.bits


@each_place("pca")
def test_two_submissions_are_cancelled_and_two_more_finish(kind, wire, place, undisturbed):
    out, whole, client = place[1], undisturbed(kind), place[0].start().client
    wire.arm(int(0.5 * whole.work))
    for _ in range(2):
        job = victims.submit(kind, wire, out=out, client=client)
    wire.caught()
    status = job.status()
    assert (status.state, status.operation) == ("running", kind)
    with pytest.raises(TimeoutError):
        job.result(timeout=0.1)

    tg.Job(out).cancel()
    assert job.status().state == "cancelled"
    held = wire.count
    wire.let_go()
    eventually(lambda: not any(client.processing().values()))
    assert wire.count - held < 0.15 * whole.work
    with pytest.raises(tg.JobError, match="cancelled"):
        job.result()

    for _ in range(2):
        job = victims.submit(kind, wire, out=out, client=client)
    assert victims.bits(job.result(120)) == whole.bits
    assert wire.count < 1.4 * whole.work


@each_place()
def test_the_workers_under_one_task_die_more_often_than_dask_allows(kind, wire, place, undisturbed):
    def count_given_up(dask_scheduler):
        return sum(each.finish == "erred" for each in dask_scheduler.transition_log)

    whole, (cluster, out) = undisturbed(kind), place
    client = cluster.start().client
    assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.allowed_failures) == 3
    wire.arm(int(0.5 * whole.work))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(victims.run, kind, wire, client=cluster.file, out=out)
        try:
            while client.run_on_scheduler(count_given_up) < 2:
                with suppress(ProcessLookupError):
                    os.kill(wire.caught(), signal.SIGKILL)
        finally:
            wire.let_go()
        assert victims.bits(running.result(120)) == whole.bits
