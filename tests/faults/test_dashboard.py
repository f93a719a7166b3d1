import victims
from kinds import each_kind
from parts.processes import eventually

NAME = "<img src=x onerror=alert(1)>"
FIGURES = {"pca": ["residual"], "sample": ["rhat", "divergences"]}


@each_kind("pca")
def test_the_page_follows_a_job_and_its_name_stays_text(kind, page, two_workers, wire, undisturbed, tmp_path):
    def groups():
        return two_workers.run_on_scheduler(lambda dask_scheduler: set(dask_scheduler.task_prefixes))

    of_other_tests = groups()
    wire.arm(int(0.8 * undisturbed(kind).work))
    job = victims.submit(kind, wire, out=tmp_path / NAME, client=two_workers)
    wire.caught()
    assert "driver" in groups()
    assert [name for name in groups() - of_other_tests if not name.isalpha()] == []

    page.goto(two_workers.dashboard_link)
    page.goto(page.locator("a[href$=tallgrass]").first.evaluate("link => link.href"))
    row = page.locator("tr", has_text=str(tmp_path / NAME))
    eventually(lambda: all(word in row.inner_text() for word in [kind, "running", " of ", *FIGURES[kind]]))
    wire.let_go()
    job.result(60)
    eventually(lambda: "done" in row.inner_text())
    assert (page.locator("img").count(), page.dialogs) == (0, [])
