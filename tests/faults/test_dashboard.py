import re
import subprocess
from contextlib import suppress
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import pytest
import victims
from kinds import each_kind
from parts.gates import open_gate, submit_gate
from parts.interrupts import at_step
from parts.processes import eventually, free_ports, listens, program, running
from parts.ssh import make_keys, sshd

import tallgrass as tg
from tallgrass.cli.main import main

NAME = "<img src=x onerror=alert(1)>"
CURVES = {"pca": ["residual by pass"], "sample": ["rhat by draw", "ess by draw", "divergences by draw"]}


def open_list(page, client):
    """By the link in Dask's own navigation."""
    page.set_viewport_size({"width": 1600, "height": 900})
    page.goto(client.dashboard_link)
    page.locator("#myTopnav a[href$=tallgrass]").first.click()
    page.wait_for_url("**/tallgrass")


def read(page, selector):
    return page.locator(selector).all_inner_texts()


def fits_its_width(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@each_kind("pca")
def test_the_pages_follow_a_job_and_its_name_stays_text(kind, page, two_workers, wire, undisturbed, tmp_path):
    def groups():
        return two_workers.run_on_scheduler(lambda dask_scheduler: set(dask_scheduler.task_prefixes))

    of_other_tests = groups()
    wire.arm(int(0.8 * undisturbed(kind).work))
    job = victims.submit(kind, wire, out=tmp_path / NAME, client=two_workers)
    wire.caught()
    assert "driver" in groups()
    assert [name for name in groups() - of_other_tests if not name.isalpha()] == []

    open_list(page, two_workers)
    row = page.locator("tr", has_text=str(tmp_path / NAME))
    eventually(lambda: all(word in row.inner_text() for word in [kind, "running", " of "]))
    row.locator("a").first.click()
    eventually(lambda: set(CURVES[kind]) <= {each.partition(",")[0] for each in read(page, "figcaption")})
    assert job.status().state == "running"
    if kind == "pca":
        assert "residual" in job.status().goal and page.locator("path.goal").count() == 1
    wire.let_go()
    result = job.result(60)
    eventually(lambda: "State\tdone" in "".join(read(page, "table")))

    text = page.inner_text("body")
    assert "Verdict\tconverged" in text
    assert ("k\t3" if kind == "pca" else f"rhat {result.rhat.max():.4g}, ") in text
    assert {each.split("\t")[0] for each in read(page, "#steps tr")[1:]} == job.status().steps.keys()
    assert len(page.get_by_label(CURVES[kind][0]).locator("polyline").get_attribute("points").split()) > 1
    page.get_by_role("link", name="Jobs").click()
    assert row.inner_text().endswith("converged")
    assert (page.locator("img").count(), page.dialogs) == (0, [])


@pytest.mark.slow
def test_a_waiting_job_leads_to_the_traceback_of_its_input(page, two_workers, tmp_path):
    @tg.operation
    def later(run, login: dict) -> int:
        return 1

    gate = submit_gate(tmp_path, two_workers)
    job = tg.submit(later, {"password": "hunter2", "of": gate}, out=tmp_path / "later", client=two_workers)
    open_list(page, two_workers)
    page.get_by_role("link", name=str(tmp_path / "later")).click()
    assert "'password': '(hidden)'" in page.inner_text("#arguments")
    assert "State\twaiting for" in page.inner_text("body")
    page.get_by_role("link", name=str(tmp_path / "runs/gate")).click()
    open_gate(tmp_path, error=NAME)
    eventually(lambda: read(page, "pre"))
    assert f"ZeroDivisionError: {NAME}" in page.inner_text("pre")
    assert "gates.py" in page.inner_text("pre")
    assert (page.locator("img").count(), page.dialogs) == (0, [])
    with pytest.raises(tg.JobError):
        job.result(60)


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 390])
def test_a_pipeline_is_followed_through_a_tunnel_from_an_empty_cluster_to_its_end(
    width, page, s3, s3_server, standing, tmp_path, capsys
):
    cluster, frame = standing(kind="local"), pd.DataFrame({"y": np.arange(9.0), "price": np.arange(9.0) ** 2})
    frame.to_csv(tmp_path / "sales.csv", index=False)
    client = cluster.start().client
    main(["cluster", "status", str(cluster.file)])
    link, (near,) = urlsplit(re.search(r"Jobs: (\S+)", capsys.readouterr().out)[1]), free_ports(1)
    options = make_keys(tmp_path)
    with sshd(tmp_path) as port:
        forward = ["-N", "-p", str(port), "-L", f"127.0.0.1:{near}:127.0.0.1:{link.port}", "127.0.0.1"]
        with running([program("ssh"), *options, *forward], tmp_path / "tunnel.log", stdin=subprocess.DEVNULL):
            eventually(lambda: listens("127.0.0.1", near))
            page.set_viewport_size({"width": width, "height": 800})
            page.goto(f"http://127.0.0.1:{near}{link.path}")
            assert "No job has run" in page.inner_text("main")

            gate = submit_gate(tmp_path, client)
            job = {"client": client, "where": "price > 0"}
            wrong = tg.submit(
                tg.regress, tmp_path / "sales.csv", "y ~ prcie", after=gate, out=f"{s3}/wrong", **job
            )
            right = tg.submit(
                tg.regress, tmp_path / "sales.csv", "y ~ price", after=gate, out=f"{s3}/right", **job
            )
            second = tg.submit(tg.map, abs, [1], after=wrong, out=f"{s3}/second", client=client)
            third = tg.submit(tg.map, abs, [1], after=second, out=f"{s3}/third", client=client)
            row = page.locator("tr", has=page.locator("td:first-child", has_text=f"{s3}/wrong"))
            eventually(lambda: "runs/gate (running)" in row.inner_text())
            row.locator("td").first.select_text()
            open_gate(tmp_path)
            with pytest.raises(tg.JobError) as raised:
                third.result(60)
            cause = wrong.status().cause
            assert "prcie" in cause and "Traceback" not in wrong.status().error
            assert third.status().cause == f"It needs the job in {s3}/wrong, which failed: {cause}"
            assert cause in str(raised.value)
            eventually(lambda: cause in row.inner_text())
            assert "waiting" not in row.inner_text() and fits_its_width(page)
            assert page.evaluate("getSelection().toString()") == f"{s3}/wrong"

            right.result(60)
            page.get_by_role("link", name=f"{s3}/right").click()
            eventually(lambda: "filter\tprice > 0" in page.inner_text("#arguments"))
            assert "formula\ty ~ price" in page.inner_text("#arguments") and fits_its_width(page)
            assert "sales.csv" in page.inner_text("#arguments") and not page.is_visible("#lost")
            cluster.kill()
            eventually(lambda: page.is_visible("#lost"))
    tg.report(f"{s3}/wrong", output=tmp_path / "failed.html")
    page.goto((tmp_path / "failed.html").as_uri())
    assert f"The job failed: {cause}" in page.inner_text("body")


@pytest.mark.slow
def test_a_job_says_what_it_waits_for(page, one_worker, tmp_path):
    with at_step(0), suppress(KeyboardInterrupt):
        tg.map(abs, [1], out=tmp_path / "earlier")
    later = tg.submit(tg.map, abs, [2], after=tmp_path / "earlier", out=tmp_path / "later", client=one_worker)

    def wait(item):
        eventually((tmp_path / "gate").exists)

    @tg.operation
    def patient(run) -> int:
        eventually((tmp_path / "busy").exists)
        return run.map("one", abs, [1])[0]

    behind = tg.submit(patient, out=tmp_path / "behind", client=one_worker, version="1")
    eventually(lambda: behind.status().started)
    first = tg.submit(tg.map, wait, [1], priority=10, out=tmp_path / "first", client=one_worker, version="1")
    try:
        eventually(lambda: first.status().step == "map" and one_worker.processing() and first.status().total)
        (tmp_path / "busy").touch()
        open_list(page, one_worker)
        eventually(lambda: f"behind {tmp_path}/first (running, priority 10)" in page.inner_text("#jobs"))
        eventually(lambda: f"for {tmp_path}/earlier (interrupted)" in page.inner_text("#jobs"))
        page.get_by_role("link", name=f"{tmp_path}/earlier").first.click()
        assert "The same command resumes it" in page.inner_text("#facts")
    finally:
        for name in ("busy", "gate"):
            (tmp_path / name).touch()
        later.cancel()
    assert behind.result(60) == 1
    first.result(60)


def test_the_running_figures_of_chains_come_near_the_final_ones(tmp_path):
    def step(state, rng):
        return {"x": 0.8 * state["x"] + 0.6 * rng.normal(size=state["x"].shape)}

    tg.run_chains(step, lambda rng, n: {"x": rng.normal(size=n)}, 256, 1000, out=tmp_path / "job")
    curves = tg.Job(tmp_path / "job").status().curves
    draws, ess = np.transpose(curves["ess by draw"])
    assert list(draws) == list(range(125, 1001, 125))
    np.testing.assert_allclose(ess, 256 * draws * (1 - 0.8) / (1 + 0.8), rtol=0.4)
