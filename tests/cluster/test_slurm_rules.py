"""Slurm as its manual describes it, and schedulers that fall silent."""

import os
import signal

import pytest
from parts.processes import eventually, listens
from parts.slurm import slurm_says

from tallgrass.cli.main import main

pytestmark = pytest.mark.slow
SMALL = {"kind": "slurm", "workers": 1, "memory": "1GB", "interface": "lo"}


def queue():
    return sorted(slurm_says("squeue", "--noheader", "-o", "%j").split())


@pytest.mark.parametrize("kind", ["slurm", "local"])
def test_a_silent_scheduler_is_not_started_twice_and_can_be_stopped(kind, standing, request, capsys):
    if kind == "slurm":
        request.getfixturevalue("slurm")
    cluster = standing(**SMALL | {"kind": kind}).start()
    cluster.client.close()
    os.kill(cluster.facts["pid"], signal.SIGSTOP)
    assert main(["cluster", "start", str(cluster.file)]) == 1
    assert "still running, but does not answer" in capsys.readouterr().err
    assert kind == "local" or queue() == ["tallgrass-scheduler", "tallgrass-workers"]
    assert main(["cluster", "stop", str(cluster.file)]) == 0
    eventually(lambda: not listens("127.0.0.1", int(cluster.facts["address"].rpartition(":")[2])))
    eventually(lambda: kind == "local" or not queue())
    assert main(["cluster", "status", str(cluster.file)]) == 1


@pytest.mark.parametrize(
    ("keys", "status", "message"),
    [
        ({}, 1, "never start the scheduler's job: Partition"),
        ({"scheduler_walltime": "1:00:00", "walltime": "5:00:00"}, 1, "would not run the workers' jobs"),
        ({"directives": ["--array=1-2"]}, 2, "--array=1-2 can't be used"),
        ({"directives": ["--clusters other"]}, 2, "--clusters can't be used"),
    ],
)
def test_what_could_never_run_is_refused_at_the_start(keys, status, message, slurm, standing, capsys):
    slurm_says("scontrol", "update", "PartitionName=all", "MaxTime=4:00:00")
    assert main(["cluster", "start", str(standing(**SMALL, **keys).file)]) == status
    assert message in capsys.readouterr().err
    eventually(lambda: not queue())


def test_memory_for_each_core_and_a_percent_sign_in_the_folder_work(slurm, standing, tmp_path):
    cluster = standing(**SMALL, state=str(tmp_path / "a%j"), directives=["--mem-per-cpu=1200M"]).start()
    assert slurm_says("squeue", "--noheader", "--name=tallgrass-workers", "-o", "%m").strip() == "1200M"
    assert len(list((tmp_path / "a%j/logs").iterdir())) == 1
    assert main(["cluster", "stop", str(cluster.file)]) == 0
    eventually(lambda: not queue())
