"""Real processes, really killed. Every run must end in the bits of an undisturbed one."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import victims
from kinds import each_kind

import tallgrass as tg
from tallgrass.cluster.local import local_cluster


@each_kind("pca")
def test_one_worker_and_two_give_the_bits_of_threads(
    kind, wire, undisturbed, one_worker, two_workers, tmp_path
):
    assert victims.bits(victims.run(kind, wire, client=one_worker)) == undisturbed(kind).bits
    by_address = victims.run(kind, wire, client=two_workers.scheduler.address, out=tmp_path / "job")
    assert victims.bits(by_address) == undisturbed(kind).bits


@each_kind("sample")
def test_a_job_killed_early_and_late_resumes_without_redoing_finished_steps(
    kind, wire, start, undisturbed, tmp_path
):
    out, whole = tmp_path / "job", undisturbed(kind)
    # For sampling, the first kill falls in the pilot and the second among the draws.
    for share, where in [(0.1, ()), (0.9, ("2",))]:
        wire.arm(int(share * whole.work))
        process = start(kind, out, *where)
        wire.caught()
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    wire.let_go()
    before = wire.count
    assert victims.bits(victims.run(kind, wire, out=out)) == whole.bits
    assert 0 < wire.count - before < 0.6 * whole.work


@each_kind("pca")
@pytest.mark.slow
def test_a_job_outlives_a_killed_worker(kind, wire, undisturbed, tmp_path):
    wire.arm(int(0.8 * undisturbed(kind).work))
    with local_cluster(2) as client, ThreadPoolExecutor(1) as pool:
        running = pool.submit(victims.run, kind, wire, client=client, out=tmp_path / "job")
        try:
            held = wire.caught()
            assert held in client.run(os.getpid).values()
            os.kill(held, signal.SIGKILL)
        finally:
            wire.let_go()
        result = running.result()
    assert victims.bits(result) == undisturbed(kind).bits


@each_kind("pca")
def test_two_processes_on_one_folder_make_one_result(kind, wire, start, undisturbed, tmp_path):
    out, whole = tmp_path / "job", undisturbed(kind)
    processes = [start(kind, out), start(kind, out)]
    assert [process.wait() for process in processes] == [0, 0]
    assert victims.bits(tg.load(out)) == whole.bits
    assert wire.count < 1.2 * whole.work
