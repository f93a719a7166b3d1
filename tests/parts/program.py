"""The installed `tallgrass` program, as a user's shell runs it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from parts.processes import kill_group


def environment(home):
    return os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(home),
    }


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Runs a line in a folder of its own, which is the home too, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        done = subprocess.run(line, shell=True, env=environment(tmp_path), capture_output=True, text=True)
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
        assert "Traceback" not in done.stderr, f"{line}\n{done.stderr}"
        return done.stdout

    yield run
    for file in tmp_path.glob(".tallgrass/*/scheduler.json"):
        if "pid" in (facts := json.loads(file.read_text())):
            kill_group(facts["pid"])
