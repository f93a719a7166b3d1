"""Each kind of set-up, started and used by its commands."""

import json
import ssl
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import distributed
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from parts.hosts import namespaces, on_host
from parts.processes import eventually, listens
from parts.s3 import SECRET, S3Server
from parts.slurm import slurm_says
from parts.ssh import make_keys, sshd

import tallgrass as tg
from tallgrass.cli.main import main
from tallgrass.cluster.certificates import make_certificates, pem_files, security
from tallgrass.cluster.setup import read_setup

DATA = np.random.default_rng(0).normal(size=(5000, 6))


def tallgrass(*words):
    assert main(list(map(str, words))) == 0


@pytest.fixture
def data(tmp_path):
    np.save(tmp_path / "a.npy", DATA)
    return tmp_path / "a.npy"


@pytest.mark.parametrize("name", ["local", "ssh", "slurm"])
def test_the_shipped_setups_are_valid_and_remote_ones_use_tls(name):
    setup = read_setup(Path(__file__).parents[2] / "cluster" / f"{name}.toml")
    assert (setup.kind, setup.encrypted) == (name, name != "local")
    assert setup.dashboard.startswith("127.0.0.1:")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("worker = 2", "Try: workers"),
        ('workers = "2"', "must be int"),
        ('kind = "ssh"', "hosts"),
        ('memory = "much"', "such as 2GB"),
        ("kind = ", "line 1|end of document"),
    ],
)
def test_a_faulty_setup_is_explained(text, message, tmp_path):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(tg.InputError, match=message):
        tg.pca(DATA, client=tmp_path / "bad.toml")


def test_certificates_are_private_and_never_overwritten(tmp_path):
    pytest.importorskip("cryptography")
    tallgrass("certificates", tmp_path / "keys")
    before = {path: path.read_bytes() for path in (tmp_path / "keys").iterdir()}
    assert {path.stat().st_mode & 0o777 for path in before} == {0o600}
    assert main(["certificates", str(tmp_path / "keys")]) == 2
    assert {path: path.read_bytes() for path in before} == before


def test_ssh_hosts_run_a_job_and_refuse_clients_without_their_certificate(standing, data, tmp_path):
    options = make_keys(tmp_path)
    with sshd(tmp_path) as port:
        cluster = standing(
            kind="ssh", hosts=["127.0.0.1"], workers=1, ssh_options=[*options, "-p", str(port)]
        )
        tallgrass("cluster", "start", cluster.file)
    address = json.loads(cluster.setup.scheduler_file.read_text())["address"]
    try:
        tallgrass("pca", data, "--cluster", cluster.file, "--out", tmp_path / "job", "--detach")
        assert_array_equal(tg.Job(tmp_path / "job").result(60).components, tg.pca(data).components)

        assert address.startswith("tls://")
        with pytest.raises(tg.InputError, match="only clients with its certificate"):
            tg.pca(data, client=address)
        make_certificates(tmp_path / "other")
        stranger = pem_files(cluster.setup.certificate_folder, "client") | {
            "client": tmp_path / "other/client.pem"
        }
        for where, secured in [
            (address.replace("tls", "tcp"), None),
            (address, security(stranger, "client")),
        ]:
            with pytest.raises((OSError, ssl.SSLError)):
                distributed.Client(where, security=secured, timeout=1, set_as_default=False)
    finally:
        tallgrass("cluster", "stop", cluster.file)
    eventually(lambda: not listens("127.0.0.1", int(address.rpartition(":")[2])))


def test_slurm_replaces_workers_at_their_time_limit(slurm, standing, data, tmp_path):
    cluster = standing(kind="slurm", workers=1, memory="1GB", interface="lo")

    def worker_jobs():
        return slurm_says(
            "squeue", "--noheader", "--name=tallgrass-workers", "--states=R", "-o", "%i"
        ).split()

    # A process of its own, which has ended before the work begins.
    command = ["pca", data, "--cluster", cluster.file, "--out", tmp_path / "job", "--detach"]
    subprocess.run([sys.executable, "-m", "tallgrass", *command], check=True)
    assert_array_equal(tg.Job(tmp_path / "job").result(90).components, tg.pca(data).components)

    [first] = worker_jobs()
    slurm_says("scontrol", "update", f"JobId={first}", "EndTime=now+1")
    eventually(lambda: set(worker_jobs()) - {first})
    assert "TIMEOUT" in slurm_says("scontrol", "show", "job", first)
    assert_array_equal(tg.svd(data, client=cluster.file).s, tg.svd(data).s)
    tallgrass("cluster", "stop", cluster.file)
    eventually(lambda: not slurm_says("squeue", "--noheader"))


def test_separate_hosts_share_nothing_but_s3(standing, data, tmp_path, monkeypatch):
    keys, private = tmp_path / "keys", tmp_path / "private"
    keys.mkdir()
    private.mkdir()
    options = make_keys(keys)
    with ExitStack() as stack:
        ours, hosts = stack.enter_context(namespaces(3))
        server = S3Server(keys, ours)
        stack.callback(server.kill)
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        server.s3fs.S3FileSystem.clear_instance_cache()
        server.start()
        for name, address in hosts.items():
            stack.enter_context(sshd(keys, address, 22, server.environment, on_host(name, private)))
        scheduler, *workers = hosts.values()
        cluster = standing(
            kind="ssh", scheduler=scheduler, hosts=workers, workers=1, ssh_options=options, state=str(private)
        ).start()
        cluster.client.wait_for_workers(2, timeout=60)
        assert {address.rpartition(":")[0] for address in cluster.client.nthreads()} == {
            f"tls://{host}" for host in workers
        }

        np.save(private / "a.npy", DATA)
        with pytest.raises(tg.JobError, match=r"worker tls://\S+ can't read .*a.npy.*on S3"):
            tg.pca(private / "a.npy", client=cluster.file)
        server.files.put_file(data, "bucket/a.npy")
        with pytest.raises(tg.JobError, match=r"worker tls://\S+ does not see the folder"):
            tg.pca("s3://bucket/a.npy", out=private / "job", client=cluster.file)

        job = tg.submit(
            tg.pca, "s3://bucket/a.npy", out="s3://bucket/job", keep=["scores"], client=cluster.file
        )
        assert_array_equal(job.result(90).scores, tg.pca(data).scores)
        logs = list(keys.glob("home-*/.tallgrass/*/*.log"))
        assert len(logs) == 3
        assert not any(SECRET in log.read_text() for log in logs)
        assert not listens(scheduler, int(cluster.facts["dashboard"].rpartition(":")[2]))
        cluster.client.close()
