"""What is checked before work starts."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster
from parts.processes import eventually, free_ports

import tallgrass as tg

DATA = np.random.default_rng(0).normal(size=(500, 3))


def test_an_unreachable_scheduler_is_named(tmp_path):
    address = f"tcp://127.0.0.1:{free_ports(1)[0]}"
    with pytest.raises(tg.JobError, match=f"No scheduler answers at {address}"):
        tg.pca(DATA, client=address, out=tmp_path / "job")
    assert not (tmp_path / "job").exists()


def test_a_cluster_with_no_workers_says_that_it_is_waiting(tmp_path, caplog):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        LocalCluster(n_workers=0, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        job = tg.submit(tg.pca, DATA, out=tmp_path / "job", client=client)
        called = pool.submit(tg.pca, DATA, client=client)
        eventually(lambda: "no workers yet" in caplog.text)
        assert (job.status().state, job.status().step) == ("running", "waiting for a worker")
        cluster.scale(1)
        assert job.result(60).to_dict() == called.result().to_dict()


def test_a_small_worker_and_one_with_another_version_are_named(standing, tmp_path):
    cluster = standing(workers=1, memory="500MB").start()
    zarr.create_array(tmp_path / "a.zarr", shape=(1_000_000, 100), chunks=(1_000_000, 100), dtype="f8")
    with pytest.raises(tg.InputError, match=r"worker tls://\S+ has 476.*smaller chunks"):
        tg.pca(tmp_path / "a.zarr", client=cluster.client, out=tmp_path / "job")

    other = tmp_path / "site" / "scipy-0.1.dist-info"
    other.mkdir(parents=True)
    (other / "METADATA").write_text("Name: scipy\nVersion: 0.1\n")
    cluster.add_worker("odd", PYTHONPATH=str(other.parent))
    with pytest.raises(tg.JobError, match=r"worker tls://\S+ has scipy 0.1.*Install scipy"):
        tg.pca(DATA, client=cluster.client, out=tmp_path / "job")
    assert not (tmp_path / "job").exists()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda out: tg.submit(tg.pca, DATA), "needs out"),
        (lambda out: tg.submit(print, DATA, out=out), "an operation such as"),
        (lambda out: tg.submit(tg.pca, DATA, out=out, client=3), "distributed.Client"),
    ],
)
def test_a_faulty_submission_is_refused(call, message, tmp_path):
    with pytest.raises(tg.InputError, match=message):
        call(tmp_path / "job")
