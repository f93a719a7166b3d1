import os
import subprocess
import sys
from functools import cache
from typing import NamedTuple

import dask
import pytest
import victims
from parts.clusters import TESTS
from parts.processes import kill_group


class Undisturbed(NamedTuple):
    bits: str
    work: int


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """For each kind of job, the bits of a run on one thread with no job folder, and the work that it took."""

    @cache
    def of(kind):
        wire = victims.Tripwire(tmp_path_factory.mktemp("wire"))
        with dask.config.set(num_workers=1):
            return Undisturbed(victims.bits(victims.run(kind, wire)), wire.count)

    return of


@pytest.fixture
def wire(tmp_path):
    (tmp_path / "wire").mkdir()
    wire = victims.Tripwire(tmp_path / "wire")
    yield wire
    wire.let_go()


@pytest.fixture
def start(wire):
    """Starts a victim as a program, in a process group of its own."""
    started = []

    def start(kind, out, *where):
        command = [sys.executable, victims.__file__, kind, str(out), str(wire.folder), *where]
        started.append(
            subprocess.Popen(command, start_new_session=True, env=os.environ | {"PYTHONPATH": str(TESTS)})
        )
        return started[-1]

    yield start
    for process in started:
        kill_group(process.pid)
        process.wait()


@pytest.fixture
def place(request, standing, tmp_path):
    """A cluster that is yet to start, and a job folder that it can see."""
    if request.param == "ours":
        return standing(), tmp_path / "job"
    address = request.getfixturevalue("gateway")
    return standing(kind="gateway", address=address), request.getfixturevalue("s3")
