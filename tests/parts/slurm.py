import os
import socket
import subprocess
from contextlib import ExitStack

import pytest

from parts.processes import eventually, free_ports, program, running


def slurm_says(*command):
    """Of hidden partitions too."""
    words = [*command, "--all"] if command[0] in ("squeue", "sinfo") else command
    environment = {name: each for name, each in os.environ.items() if not name.startswith("SQUEUE_")}
    return subprocess.run(words, capture_output=True, text=True, env=environment).stdout


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """A Slurm of one node, with its own munge. Its partition is hidden, and it has two licences."""
    munged, controller, node = (program(name, root=True) for name in ("munged", "slurmctld", "slurmd"))
    folder = tmp_path / "slurm"
    folder.mkdir()
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "key").chmod(0o600)
    host, (controller_port, node_port) = socket.gethostname().partition(".")[0], free_ports(2)
    (folder / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillWait=1
Licenses=seat:2
NodeName={host} NodeAddr=127.0.0.1 CPUs=8 RealMemory=16000
PartitionName=all Nodes=ALL Default=YES Hidden=YES
""")
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    monkeypatch.setenv("SQUEUE_PARTITION", "another")
    files = {"socket": "munge", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
    with ExitStack() as stack:
        options = [f"--{option}={folder / name}" for option, name in files.items()]
        stack.enter_context(running([munged, "--foreground", "--force", *options], folder / "munge.log"))
        eventually((folder / "munge").exists)
        stack.enter_context(running([controller, "-D"], folder / "controller.log"))
        stack.enter_context(running([node, "-D"], folder / "node.log"))
        eventually(lambda: "idle" in slurm_says("sinfo", "--noheader"))
        yield
        slurm_says("scancel", "--me")
        eventually(lambda: not slurm_says("squeue", "--noheader"))
