"""The storage fails under a job."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import victims
from kinds import each_kind
from parts.processes import kill_group, program

import tallgrass as tg

HARMS = {
    "is missing": lambda path: path.unlink(),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-5]),
    "flipped": lambda path: path.write_bytes(bytes([path.read_bytes()[0] ^ 1]) + path.read_bytes()[1:]),
}


@each_kind("pca")
@pytest.mark.slow
def test_the_s3_server_is_killed_and_comes_back(kind, wire, undisturbed, s3, s3_server):
    wire.arm(int(0.8 * undisturbed(kind).work))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(victims.run, kind, wire, out=s3)
        try:
            wire.caught()
            s3_server.kill()
        finally:
            wire.let_go()
        time.sleep(1)
        s3_server.start()
        assert victims.bits(running.result()) == undisturbed(kind).bits
    assert tg.Job(s3).verify() == []


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        [program("mount", root=True), "-t", "tmpfs", "-o", "size=32m", "tmpfs", disk]
    ).returncode:
        pytest.skip("no file system can be mounted here")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@each_kind("pca")
def test_the_disk_fills_up(kind, wire, undisturbed, small_disk, monkeypatch):
    monkeypatch.setattr("tallgrass.store.attempts.LAPSE_SECONDS", 1)
    wire.arm(int(0.6 * undisturbed(kind).work))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(victims.run, kind, wire, out=small_disk / "job")
        wire.caught()
        with suppress(OSError):
            (small_disk / "ballast").write_bytes(bytes(33 << 20))
        wire.let_go()
        with pytest.raises(tg.StoreError, match=r"No space left.*same command"):
            running.result()
    (small_disk / "ballast").unlink()
    assert victims.bits(victims.run(kind, wire, out=small_disk / "job")) == undisturbed(kind).bits


@each_kind("pca")
def test_verify_names_damaged_chunks_and_the_same_call_repairs_them(kind, wire, undisturbed, tmp_path):
    out = tmp_path / "job"
    victims.run(kind, wire, out=out)
    assert tg.Job(out).verify() == []
    chunks = sorted(path for path in out.glob("**/c/**/*") if path.is_file())
    harmed = [chunks[0], chunks[len(chunks) // 2], chunks[-1]]
    for path, harm in zip(harmed, HARMS.values(), strict=True):
        harm(path)
    assert sorted(line.split()[0] for line in tg.Job(out).verify()) == sorted(map(str, harmed))
    assert victims.bits(victims.run(kind, wire, out=out)) == undisturbed(kind).bits
    assert tg.Job(out).verify() == []


@each_kind("pca")
def test_damaged_checkpoints_of_a_killed_job_are_named_and_redone(kind, wire, start, undisturbed, tmp_path):
    out = tmp_path / "job"
    wire.arm(int(0.8 * undisturbed(kind).work))
    process = start(kind, out)
    wire.caught()
    kill_group(process.pid)
    process.wait()
    wire.let_go()
    assert (tg.Job(out).status().state, tg.Job(out).verify()) == ("interrupted", [])
    checkpoints = sorted(path for path in (out / "_work/steps").rglob("*") if path.is_file())
    for path in checkpoints:
        HARMS["flipped"](path)
    assert sorted(line.split()[0] for line in tg.Job(out).verify()) == sorted(map(str, checkpoints))
    assert victims.bits(victims.run(kind, wire, out=out)) == undisturbed(kind).bits
