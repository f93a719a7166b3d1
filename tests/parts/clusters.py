import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from parts.processes import eventually, kill_group, running
from tallgrass.cluster import launch
from tallgrass.cluster.setup import read_setup

TESTS = Path(__file__).parents[1]


class Standing:
    """The cluster of a set-up, started as `tallgrass cluster start` does."""

    def __init__(self, folder, **keys):
        self.file = folder / "cluster.toml"
        keys = {"state": str(folder / "state"), "workers": 2, "dashboard": "127.0.0.1:0", **keys}
        self.file.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
        self.setup, self.client, self._stack = read_setup(self.file), None, ExitStack()

    def start(self):
        self.client = self._stack.enter_context(launch.start(self.setup))
        self.facts = json.loads(self.setup.scheduler_file.read_text())
        self.facts.setdefault("pid", self.client.run_on_scheduler(os.getpid))
        self._stack.callback(kill_group, self.facts["pid"])
        self.client.wait_for_workers(self.setup.workers, timeout=60)
        return self

    def add_worker(self, name, **environment):
        if self.setup.kind == "gateway":
            from dask_gateway import Gateway

            with Gateway(self.setup.address) as gateway:
                gateway.scale_cluster(self.facts["gateway_cluster"], self.setup.workers + 1)
            self.client.wait_for_workers(self.setup.workers + 1, timeout=60)
            return
        command = [sys.executable, "-m", "distributed.cli.dask_worker", self.facts["address"], "--name", name]
        command += ["--nthreads=1", "--no-nanny", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        keys = self.setup.certificate_folder
        command += [f"--tls-ca-file={keys / 'authority.pem'}", f"--tls-cert={keys / 'worker.pem'}"]
        self._stack.enter_context(running(command, self.file.with_name(name), env=os.environ | environment))
        eventually(
            lambda: name in [each["name"] for each in self.client.scheduler_info(-1)["workers"].values()]
        )

    def drivers(self):
        """The address and the process of each worker in which a submitted job's driver runs."""

        def pid_if_driving(dask_worker):
            return any("driver" in str(task.key) for task in dask_worker.state.long_running) and os.getpid()

        return [each for each in self.client.run(pid_if_driving, on_error="ignore").items() if each[1]]

    def driver_pid(self):
        return eventually(self.drivers)[0][1]

    def kill(self):
        self._stack.close()


@pytest.fixture
def standing(tmp_path, monkeypatch):
    """Makes a `Standing` whose processes can import the tests' modules."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(TESTS), str(TESTS / "faults")]))
    made = []

    def make(**keys):
        made.append(Standing(tmp_path, **keys))
        return made[-1]

    yield make
    for cluster in made:
        cluster.kill()
