"""Each kind of set-up, started and used by its commands."""

import json
import re
import signal
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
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
from tallgrass.cluster import launch
from tallgrass.cluster import slurm as of_slurm
from tallgrass.cluster.certificates import make_certificates, pem_files, security
from tallgrass.cluster.setup import Setup, read_setup

DATA = np.random.default_rng(0).normal(size=(5000, 6))


def tallgrass(*words):
    assert main(list(map(str, words))) == 0


@pytest.fixture
def data(tmp_path):
    np.save(tmp_path / "a.npy", DATA)
    return tmp_path / "a.npy"


@pytest.mark.parametrize("name", ["local", "ssh", "slurm", "gateway"])
def test_the_shipped_setups_are_valid_and_use_tls(name):
    setup = read_setup(Path(__file__).parents[2] / "cluster" / f"{name}.toml")
    assert (setup.kind, setup.tls) == (name, True)
    assert setup.dashboard.startswith("127.0.0.1:")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("worker = 2", "Try: workers"),
        ('workers = "2"', "must be int"),
        ('kind = "ssh"', "hosts"),
        ('memory = "much"', "such as 2GB"),
        ('kind = "gateway"\nmemory = "2GB"', "use its options"),
        ('address = "https://me:secret@gateway.example.org"', "holds a credential"),
        ("options = 3", "must be a table"),
        ("kind = ", "line 1|end of document"),
    ],
)
def test_a_faulty_setup_is_explained(text, message, tmp_path):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(tg.InputError, match=message):
        tg.pca(DATA, client=tmp_path / "bad.toml")


def test_certificates_are_private_and_never_overwritten(tmp_path):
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


@pytest.mark.slow
def test_slurm_replaces_workers_at_their_time_limit(slurm, standing, data, tmp_path):
    cluster = standing(
        kind="slurm", workers=1, memory="1GB", interface="lo", directives=["--licenses=seat", "-p all"]
    )

    def worker_jobs():
        return slurm_says(
            "squeue", "--noheader", "--name=tallgrass-workers", "--states=R", "-o", "%i"
        ).split()

    # A process of its own, which has ended before the work begins.
    command = ["pca", data, "--cluster", cluster.file, "--out", tmp_path / "job", "--detach"]
    subprocess.run([sys.executable, "-m", "tallgrass", *command], check=True)
    assert_array_equal(tg.Job(tmp_path / "job").result(90).components, tg.pca(data).components)

    [first] = worker_jobs()
    secret = launch.facts_of(cluster.setup)["secret"]
    assert not any(secret in log.read_text() for log in cluster.setup.state_folder.rglob("*.log"))
    held = slurm_says("squeue", "--noheader", "-o", "%j %W").splitlines()
    assert sorted(held) == ["tallgrass-scheduler (null)", "tallgrass-workers seat"]
    slurm_says("scontrol", "update", f"JobId={first}", "EndTime=now+1")
    eventually(lambda: set(worker_jobs()) - {first})
    assert len(slurm_says("squeue", "--noheader", "--states=all").splitlines()) == 3
    assert "TIMEOUT" in slurm_says("scontrol", "show", "job", first)
    assert_array_equal(tg.svd(data, client=cluster.file).s, tg.svd(data).s)
    tallgrass("cluster", "stop", cluster.file)
    eventually(lambda: not slurm_says("squeue", "--noheader"))


@pytest.mark.slow
def test_on_slurm_a_call_works_from_a_thread_and_ctrl_c_ends_it_all(slurm, standing, data, tmp_path):
    cluster = standing(kind="slurm", workers=1, memory="1GB", interface="lo")
    with ThreadPoolExecutor(1) as pool:
        assert_array_equal(pool.submit(tg.svd, data, client=cluster.file).result().s, tg.svd(data).s)
    eventually(lambda: not slurm_says("squeue", "--noheader"))

    (tmp_path / "slow.py").write_text(
        "import time\ndef function(block):\n    time.sleep(600 * (len(block) > 1000))\n    return block"
    )
    words = ["pca", data, "--map", tmp_path / "slow.py", "--cluster", cluster.file, "--out", tmp_path / "job"]
    with subprocess.Popen([sys.executable, "-m", "tallgrass", *words]) as command:
        eventually(lambda: "workers" in slurm_says("squeue", "--noheader", "--states=R", "-o", "%j"))
        command.send_signal(signal.SIGINT)
        # Python ends by the signal if it came within an `exec`. To a shell, that is 130 too.
        assert command.wait(60) in (130, -signal.SIGINT)
    eventually(lambda: not slurm_says("squeue", "--noheader"))


@pytest.mark.parametrize(
    ("kind", "mishap"),
    [
        ("local", KeyboardInterrupt),
        ("ssh", tg.JobError),
        ("slurm", KeyboardInterrupt),
        ("slurm", tg.JobError),
        pytest.param("gateway", KeyboardInterrupt, marks=pytest.mark.slow),
    ],
)
def test_a_start_that_never_connects_leaves_nothing_running(
    kind, mishap, standing, request, tmp_path, monkeypatch
):
    keys, ports = {}, []

    def connect(setup):
        if kind == "slurm":
            eventually(lambda: "workers" in slurm_says("squeue", "--noheader", "--states=R", "-o", "%j"))
        if kind != "gateway":
            ports.append(int(launch.facts_of(setup)["address"].rpartition(":")[2]))
            assert listens("127.0.0.1", ports[0])
        raise mishap("on the way")

    monkeypatch.setattr(launch, "_connect", connect)
    with ExitStack() as stack:
        if kind == "ssh":
            options = make_keys(tmp_path)
            port = stack.enter_context(sshd(tmp_path))
            keys = {"hosts": ["127.0.0.1"], "ssh_options": [*options, "-p", str(port)]}
        elif kind == "slurm":
            request.getfixturevalue("slurm")
            keys = {"memory": "1GB", "interface": "lo"}
        elif kind == "gateway":
            keys = {"address": request.getfixturevalue("gateway")}
        setup = standing(kind=kind, workers=1, **keys).setup
        with pytest.raises(mishap, match="on the way"):
            launch.start(setup)

    if kind == "gateway":
        from dask_gateway import Gateway

        with Gateway(setup.address) as server:
            assert server.list_clusters() == []
    else:
        eventually(lambda: not listens("127.0.0.1", ports[0]))
    if kind == "slurm":
        eventually(lambda: not slurm_says("squeue", "--noheader"))
    assert not setup.scheduler_file.exists()


def test_slurm_jobs_that_die_at_once_are_replaced_ever_more_slowly(slurm, standing, monkeypatch, caplog):
    monkeypatch.setattr(of_slurm, "_CHECK_SECONDS", 0.1)
    setup = standing(kind="slurm", workers=1, memory="1GB", prologue=["exit 1"]).setup
    setup.state_folder.mkdir()
    with of_slurm.maintain_workers(setup, "{}", set):
        eventually(lambda: len(caplog.records) >= 4)
    assert [each.args[0] for each in caplog.records[:4]] == [0.2, 0.4, 0.8, 1.6]
    assert len(slurm_says("squeue", "--noheader", "--states=all").splitlines()) <= len(caplog.records) + 1


def test_only_the_workers_get_the_directives_that_size_a_job():
    directives = [
        "--gres=gpu:1",
        "-A lab",
        "--gpus 2",
        "-C a100",
        "--partition=long",
        "--exclusive",
        "--qos high",
    ]
    assert of_slurm.scheduler_options(Setup(directives=directives)) == [
        "-A",
        "lab",
        "--partition=long",
        "--qos",
        "high",
    ]
    assert of_slurm.scheduler_options(Setup(directives=directives, scheduler_directives=["-p cpu"])) == [
        "-p",
        "cpu",
    ]


@pytest.mark.slow
def test_a_cluster_is_idle_only_once_its_caller_has_gone(standing, data, monkeypatch):
    @tg.operation
    def ponder(run) -> list:
        time.sleep(14)
        return run.map("absolute", abs, [-1])

    monkeypatch.setattr(launch, "IDLE_SECONDS", 8)
    cluster = standing(workers=1)
    with launch.client_of(cluster.setup, detached=True) as client:
        port = int(client.scheduler.address.rpartition(":")[2])
        assert ponder(client=client) == [1]
    eventually(lambda: not listens("127.0.0.1", port))


@pytest.mark.slow
def test_a_gateway_runs_commands_and_serves_the_dashboard(
    gateway, standing, s3, s3_server, data, page, capsys
):
    from dask_gateway import Gateway

    cluster = standing(kind="gateway", address=gateway, workers=1)
    cluster.file.write_text(cluster.file.read_text() + "options = { worker_memory = 1.5 }")
    s3_server.files.put_file(data, f"{s3}/a.npy")
    tallgrass("cluster", "start", cluster.file)
    link = re.search(r"Dashboard: (\S+)", capsys.readouterr().out)[1]
    tallgrass("project", f"{s3}/a.npy", "-k", 3, "--out", f"{s3}/a", "--cluster", cluster.file, "--detach")
    tallgrass("pca", f"{s3}/a/array", "--out", f"{s3}/b", "--cluster", cluster.file, "--detach")
    expected = tg.pca(tg.project(data, 3).array).components
    np.testing.assert_allclose(tg.Job(f"{s3}/b").result(90).components, expected)
    with launch.running(cluster.setup) as client:
        assert [each["memory_limit"] for each in client.scheduler_info()["workers"].values()] == [1.5e9]

    page.set_viewport_size({"width": 1600, "height": 900})
    page.goto(link)
    page.locator("#myTopnav a[href$=tallgrass]").first.click()
    page.get_by_role("link", name=f"{s3}/b").click()
    assert "summarize" in page.inner_text("#steps")

    tallgrass("cluster", "stop", cluster.file)
    with Gateway(gateway) as server:
        assert server.list_clusters() == []


@pytest.mark.slow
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
