import faulthandler
import gc
from pathlib import Path

import dask
import pytest

pytest_plugins = [
    "parts.browser",
    "parts.clusters",
    "parts.gateway",
    "parts.program",
    "parts.s3",
    "parts.slurm",
]

REFERENCE_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Unless it says otherwise, a file's tests go to one worker, where they share what is compiled."""
    for item in items:
        if item.get_closest_marker("xdist_group") is None:
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))


def pytest_collection_finish():
    # Every full collection would otherwise walk through all the libraries' objects.
    gc.freeze()


def pytest_sessionstart(session):
    if worker := getattr(session.config, "workerinput", {}).get("workerid"):
        faulthandler.enable(_crash_file(session.config, worker).open("w"))


@pytest.hookimpl(optionalhook=True)
def pytest_handlecrashitem(report):
    """The stacks of a worker that crashed belong with its failure, where a log's last lines show them."""
    stacks = _crash_file(report.node.config, report.node.gateway.id).read_text()
    report.longrepr += "\n" + (stacks or "It was killed or it exited: Python saw no fault.")


def _crash_file(config, worker):
    return config.cache.mkdir("crashes") / worker


@pytest.fixture(scope="session")
def reference_data():
    if not REFERENCE_DATA.is_dir():
        pytest.skip("the reference data is not beside the checkout")
    return REFERENCE_DATA


@pytest.fixture
def one_thread():
    """For chains: the threads of a cheap density fight over the GIL, and take twice as long as one."""
    with dask.config.set(num_workers=1):
        yield


def _client(workers):
    from distributed import Client, LocalCluster

    # They stand idle for most of the run, and should cost little then.
    quiet = {
        "distributed.worker.profile.enabled": False,
        "distributed.admin.tick.interval": "1s",
        "distributed.admin.system-monitor.interval": "5s",
        "distributed.admin.system-monitor.gil.enabled": False,
        "distributed.worker.memory.monitor-interval": "2s",
    }
    with (
        dask.config.set(quiet),
        LocalCluster(
            n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="session")
def one_worker():
    """A client of one worker process. It is not the default client: pass it as `client=`."""
    yield from _client(1)


@pytest.fixture(scope="session")
def two_workers():
    yield from _client(2)
