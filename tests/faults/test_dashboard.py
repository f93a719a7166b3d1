import numpy as np
import pytest
import victims
from kinds import each_kind
from parts.gates import open_gate, submit_gate
from parts.processes import eventually

import tallgrass as tg

NAME = "<img src=x onerror=alert(1)>"
CURVES = {"pca": ["residual by pass"], "sample": ["rhat by draw", "ess by draw", "divergences by draw"]}


def open_list(page, client):
    """By the link in Dask's own navigation."""
    page.set_viewport_size({"width": 1600, "height": 900})
    page.goto(client.dashboard_link)
    page.locator("#myTopnav a[href$=tallgrass]").first.click()
    page.wait_for_url("**/tallgrass")


def read(page, selector):
    """The page reloads itself, so this is one call."""
    while True:
        try:
            return page.locator(selector).all_inner_texts()
        except Exception as error:
            if "destroyed" not in str(error):
                raise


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


def test_the_running_figures_of_chains_come_near_the_final_ones(tmp_path):
    def step(state, rng):
        return {"x": 0.8 * state["x"] + 0.6 * rng.normal(size=state["x"].shape)}

    tg.run_chains(step, lambda rng, n: {"x": rng.normal(size=n)}, 256, 1000, out=tmp_path / "job")
    curves = tg.Job(tmp_path / "job").status().curves
    draws, ess = np.transpose(curves["ess by draw"])
    assert list(draws) == list(range(125, 1001, 125))
    np.testing.assert_allclose(ess, 256 * draws * (1 - 0.8) / (1 + 0.8), rtol=0.4)
