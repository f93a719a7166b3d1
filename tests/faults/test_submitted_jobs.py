"""Submitted jobs, harmed in mid-run. Each must end in the bits of an undisturbed run."""

import os
import signal

import pytest
import victims
from kinds import each_kind
from parts.processes import eventually, kill_group

import tallgrass as tg


@each_kind("pca")
def test_the_submitter_is_killed_and_then_the_drivers_worker_five_times(
    kind, wire, start, standing, undisturbed, tmp_path
):
    out, whole, cluster = tmp_path / "job", undisturbed(kind), standing().start()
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


@each_kind("sample")
def test_the_scheduler_is_killed_and_then_everything(kind, wire, standing, undisturbed, tmp_path):
    out, whole, cluster = tmp_path / "job", undisturbed(kind), standing()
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


@each_kind("pca")
def test_workers_are_paused_added_and_retired(kind, wire, standing, undisturbed, tmp_path):
    whole, cluster = undisturbed(kind), standing().start()
    first = list(cluster.client.nthreads())
    wire.arm(int(0.5 * whole.work))
    job = victims.submit(kind, wire, out=tmp_path / "job", client=cluster.client)
    paused = wire.caught()
    os.kill(paused, signal.SIGSTOP)
    cluster.add_worker("late")
    os.kill(paused, signal.SIGCONT)
    wire.arm(int(0.7 * whole.work))
    wire.caught()
    cluster.client.retire_workers(first)
    wire.let_go()
    assert victims.bits(job.result(120)) == whole.bits


@each_kind("pca")
def test_two_submissions_are_cancelled_and_two_more_finish(kind, wire, standing, undisturbed, tmp_path):
    out, whole, client = tmp_path / "job", undisturbed(kind), standing().start().client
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
