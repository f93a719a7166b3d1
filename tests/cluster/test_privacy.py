"""Only its owner reaches a cluster that Tallgrass starts."""

import datetime
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np
import psutil
import pytest
from parts.processes import eventually, kill_group, running

import tallgrass as tg
from tallgrass.cli.main import main
from tallgrass.cluster import certificates, launch

NOTHING = {"servers": [], "pages": [], "files": []}
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as a second user")

SLOW = """
import pathlib, time

def function(block):
    if len(block) > 1000:
        pathlib.Path("begun").touch()
        time.sleep(600)
    return block
"""
IN_THREADS = """
import pathlib, time, tallgrass as tg

with tg.local_cluster(processes=False) as client:
    tg.pca("a.npy")
    print("Dashboard:", client.dashboard_link, flush=True)
    pathlib.Path("begun").touch()
    time.sleep(600)
"""


@pytest.fixture
def home():
    """One that every user may look into, as on many login nodes."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


def ports_of(pid):
    processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    sockets = [each for one in processes for each in one.net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    return sorted({each.laddr.port for each in sockets})


def seen_by_another_user(pid, folder):
    command = [sys.executable, Path(__file__).with_name("other_user.py"), folder, *map(str, ports_of(pid))]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=100).stdout)


def page_at(link):
    return build_opener(ProxyHandler({})).open(link, timeout=30).read().decode()


@contextmanager
def started(words, home, folder):
    """Gives the process once its job has begun, and the address of the dashboard that it printed."""
    np.save(folder / "a.npy", np.random.default_rng(0).normal(size=(5000, 3)))
    (folder / "slow.py").write_text(SLOW)
    environment = os.environ | {"HOME": str(home)}
    with running([sys.executable, *words], folder / "log", cwd=folder, env=environment) as process:
        eventually(lambda: (folder / "begun").exists() or process.poll())
        assert (folder / "begun").exists(), (folder / "log").read_text()
        yield process, re.search(r"Dashboard: (\S+)", (folder / "log").read_text())[1]


@as_root
@pytest.mark.parametrize(
    "words",
    [["-m", "tallgrass", "pca", "a.npy", "--map", "slow.py", "--workers", "1"], ["-c", IN_THREADS]],
    ids=["processes", "threads"],
)
@pytest.mark.slow
def test_another_user_gets_nothing_from_a_commands_own_cluster(words, home, tmp_path):
    with started(words, home, tmp_path) as (process, link):
        assert "pca" in eventually(lambda: page_at(link.replace("status", "tallgrass")))
        assert len(ports_of(process.pid)) >= 3
        assert seen_by_another_user(process.pid, home) == NOTHING


@as_root
def test_another_user_gets_nothing_from_a_detached_cluster(home, tmp_path):
    words = [
        "-m",
        "tallgrass",
        "pca",
        "a.npy",
        "--map",
        "slow.py",
        "--workers",
        "1",
        "--out",
        "job",
        "--detach",
    ]
    state = home / ".tallgrass/detached-1-all"
    try:
        with started(words, home, tmp_path) as (_, link):
            facts = json.loads((state / "scheduler.json").read_text())
            assert "a.npy" in page_at(link.replace("status", f"tallgrass?job={newest_job(link)}"))
            assert seen_by_another_user(facts["pid"], home) == NOTHING
            assert (state / "certificates").stat().st_mode & 0o777 == 0o700
            assert facts["secret"] not in (state / "scheduler.log").read_text()
    finally:
        kill_group(json.loads((state / "scheduler.json").read_text())["pid"])


def newest_job(link):
    return eventually(lambda: re.search(r'job=([^"]+)', page_at(link.replace("status", "tallgrass"))))[1]


@as_root
@pytest.mark.slow
def test_without_tls_that_user_does_get_in_but_reads_no_page_or_file(standing, home):
    cluster = standing(state=str(home), workers=1, tls=False).start()
    seen = seen_by_another_user(cluster.facts["pid"], home)
    assert cluster.facts["address"] in seen["servers"]
    assert (seen["pages"], seen["files"]) == ([], [])

    cluster.file.write_text(cluster.file.read_text().replace("tls = false", ""))
    with pytest.raises(tg.InputError, match="started without TLS"):
        tg.pca(np.eye(3), client=cluster.file)
    assert main(["cluster", "stop", str(cluster.file)]) == 0


def test_a_state_folder_that_others_can_write_to_is_refused(standing, home):
    home.chmod(0o777)
    with pytest.raises(tg.InputError, match="Another user can write"):
        standing(state=str(home)).start()
    assert list(home.iterdir()) == []


def test_starts_at_once_share_one_set_of_certificates_which_is_renewed_in_time(tmp_path, monkeypatch):
    def issued():
        return {path.name: path.read_bytes() for path in tmp_path.rglob("*.pem")}

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(certificates.ensure_certificates, [tmp_path / "keys"] * 4))
    first = issued()
    certificates.ensure_certificates(tmp_path / "keys")
    assert len(first) == 4
    assert issued() == first
    assert [path.name for path in tmp_path.iterdir()] == ["keys"]
    monkeypatch.setattr(certificates, "_RENEWED_WITHIN", datetime.timedelta(days=900))
    certificates.ensure_certificates(tmp_path / "keys")
    assert issued().keys() == first.keys()
    assert not issued().items() & first.items()


@pytest.mark.slow
def test_dasks_own_pages_work_under_the_secret(standing, page):
    cluster = standing(workers=1).start()
    tg.pca(np.eye(3), client=cluster.client)
    link, failed = launch.dashboard_link(cluster.setup), []
    page.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
    page.on("response", lambda answer: failed.extend([answer.url] * (answer.status >= 400)))
    page.set_viewport_size({"width": 1600, "height": 900})

    page.goto(link.removesuffix("status"))
    assert page.url == link
    # Bokeh draws only what has come over its web socket.
    page.locator("canvas").first.wait_for()
    page.locator("#myTopnav a[href=workers]").first.click()
    page.get_by_text("tls://127.0.0.1").first.wait_for()
    page.locator("#myTopnav a[href=info]").first.click()
    page.get_by_role("link", name="logs", exact=True).click()
    assert "Start worker" in page.inner_text("body")
    page.goto(link)
    page.locator("#myTopnav a[href$=tallgrass]").first.click()
    page.get_by_role("link", name="(not stored)").click()
    assert "summarize" in page.inner_text("#steps")
    assert failed == []
