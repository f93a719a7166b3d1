"""Jobs that need other jobs."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from parts.gates import open_gate, submit_gate
from parts.processes import eventually

import tallgrass as tg
from tallgrass.cli.main import main
from tallgrass.store.attempts import submissions
from tallgrass.store.job import open_folder

X = np.random.default_rng(0).normal(size=(2000, 30)) * np.arange(1, 31)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """Paths are relative, and the workers are elsewhere."""
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    yield
    open_gate(tmp_path)


def pipeline(client, **first):
    a = tg.submit(tg.project, "x.npy", k=8, out="runs/a", client=client, **first)
    b = tg.submit(tg.pca, a["array"], k=2, keep=("scores",), out="runs/b", client=client)
    c = tg.submit(tg.lstsq, "x.npy", b["scores"], out="runs/c", client=client)
    return a, b, c


def expected():
    scores = np.asarray(tg.pca(tg.project(X, k=8).array, k=2).scores)
    return np.linalg.lstsq(X, scores, rcond=None)[0]


def test_a_pipeline_waits_on_no_worker_and_the_same_script_finds_it_done(two_workers, tmp_path):
    gate = submit_gate(tmp_path, two_workers)
    a, b, c = pipeline(two_workers, after=gate)
    assert [(job.status().state, job.status().waiting_for) for job in (a, b, c)] == [
        ("waiting", [str(tmp_path / "runs" / name)]) for name in ("gate", "a", "b")
    ]
    drivers = [key for keys in two_workers.processing().values() for key in keys if "driver" in str(key)]
    assert len(drivers) == 1
    with pytest.raises(TimeoutError, match="still waiting"):
        c.result(0.1)
    with pytest.raises(tg.StoreError, match="has not finished"):
        tg.load("runs/c")

    open_gate(tmp_path)
    assert_allclose(c.result(60).coef, expected(), atol=1e-10)
    before = {path: path.read_bytes() for path in tmp_path.glob("runs/[abc]/**/zarr.json")}
    assert [job.status().state for job in pipeline(two_workers, after=gate)] == ["done"] * 3
    assert_array_equal(tg.pca("runs/a/array", k=2, keep=["scores"], out="runs/b").scores, b.result().scores)
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("fate", ["failed", "was cancelled"])
def test_a_job_whose_input_gives_no_result_fails_and_names_it(fate, two_workers, tmp_path):
    gate = submit_gate(tmp_path, two_workers)
    a, b, _ = pipeline(two_workers, after=[gate])
    open_gate(tmp_path, error="the cause") if fate == "failed" else gate.cancel()
    for job in (a, b):
        with pytest.raises(tg.JobError, match=f"runs/gate, which {fate}"):
            job.result(60)
    late = tg.submit(tg.pca, "x.npy", after=gate, out="runs/late", client=two_workers)
    with pytest.raises(tg.JobError, match=f"runs/gate, which {fate}"):
        late.result(60)

    open_gate(tmp_path)
    c = pipeline(two_workers, after=submit_gate(tmp_path, two_workers))[2]
    assert_allclose(c.result(60).coef, expected(), atol=1e-10)


def test_a_waiting_job_is_cancelled_and_never_runs(two_workers, tmp_path):
    gate = submit_gate(tmp_path, two_workers)
    job = tg.submit(tg.pca, "x.npy", after=gate, out="runs/pca", client=two_workers)
    job.cancel()
    open_gate(tmp_path)
    gate.result(60)
    eventually(lambda: not any(each.alive for each in submissions(open_folder("runs/pca"))))
    assert job.status().state == "cancelled"
    assert tg.svd("x.npy", 1, out="runs/pca").s.shape == (1,)


def test_an_old_result_is_not_passed_off_as_that_of_a_new_input(two_workers, tmp_path):
    old = pipeline(two_workers)[1].result(60).explained_variance
    np.save("x.npy", 2 * X)
    gate = submit_gate(tmp_path, two_workers)
    a = tg.submit(tg.project, "x.npy", k=8, out="runs/a", client=two_workers, after=gate, overwrite=True)
    b = tg.submit(tg.pca, a["array"], k=2, out="runs/b", client=two_workers)
    assert (a.status().state, b.status().state) == ("waiting", "waiting")
    open_gate(tmp_path)
    with pytest.raises(tg.JobError, match="its input has changed"):
        b.result(60)
    assert_array_equal(tg.load("runs/b").explained_variance, old)
    b = tg.submit(tg.pca, a["array"], k=2, out="runs/b", client=two_workers, overwrite=True)
    assert_allclose(b.result(60).explained_variance, 4 * old)


@pytest.mark.parametrize("later", ["called", "submitted", "waiting"])
def test_a_later_call_takes_the_place_of_a_waiting_one(later, two_workers, tmp_path):
    gate, job = submit_gate(tmp_path, two_workers), {"out": "runs/c", "client": two_workers}
    first = tg.submit(tg.pca, "x.npy", k=5, after=gate, overwrite=True, **job)
    dependent = tg.submit(tg.describe, first["components"], out="runs/d", client=two_workers)
    if later == "called":
        tg.pca("x.npy", k=3, out="runs/c")
    else:
        tg.submit(tg.pca, "x.npy", k=3, after=gate if later == "waiting" else None, **job)
    open_gate(tmp_path)
    gate.result(60)
    assert (len(first.result(60).components), dependent.result(60).count[0]) == (3, 3)
    with pytest.raises(tg.StoreError, match="k=3, not 4"):
        tg.submit(tg.pca, "x.npy", k=4, after=submit_gate(tmp_path, two_workers, "other"), **job)
    open_gate(tmp_path, "other")
    assert first.status().state == "done"


def test_a_table_that_was_opened_on_an_old_result_waits_for_the_new_one(two_workers, tmp_path):
    tg.project("x.npy", k=4, out="runs/a")
    gate, job = submit_gate(tmp_path, two_workers), {"client": two_workers, "overwrite": True}
    tg.submit(tg.project, "x.npy", k=4, seed=1, out="runs/a", after=gate, **job)
    described = tg.submit(tg.describe, tg.read("runs/a/array"), out="runs/b", **job)
    open_gate(tmp_path)
    assert_allclose(described.result(60).mean, tg.project(X, k=4, seed=1).array.mean(axis=0))


@pytest.mark.slow
def test_after_the_scheduler_dies_the_same_script_carries_on(standing, tmp_path):
    def script():
        first = tg.submit(tg.describe, "x.npy", out="runs/first", client=cluster.client)
        first.result(60)
        return first, *pipeline(cluster.client, after=[first, submit_gate(tmp_path, cluster.client)])

    cluster = standing(workers=1).start()
    script()
    first = (tmp_path / "runs/first/zarr.json").read_bytes()
    os.kill(cluster.facts["pid"], signal.SIGKILL)
    eventually(lambda: set(tg.jobs("runs").state) == {"done", "interrupted"})
    cluster.kill()
    cluster.start()
    open_gate(tmp_path)
    assert_allclose(script()[-1].result(60).coef, expected(), atol=1e-10)
    assert (tmp_path / "runs/first/zarr.json").read_bytes() == first


@pytest.mark.slow
def test_any_result_and_any_field_may_be_an_argument(two_workers, tmp_path):
    @tg.operation
    def centre(run, data: tg.Table) -> dict:
        return {"mean": run.fold("sum", data, lambda block: block.sum(axis=0)) / data.rows, "k": 2}

    def submit(function, *args, out, **options):
        return tg.submit(function, *args, out=f"runs/{out}", client=two_workers, **options)

    gate = submit_gate(tmp_path, two_workers)
    pd.DataFrame(X[:, :3], columns=list("abc")).to_csv("t.csv", index=False)
    table = submit(tg.ingest, "t.csv", out="table", after=gate)
    mean = submit(centre, table, out="mean")
    pca = submit(tg.pca, table, k=mean["k"], out="pca")
    doubled = submit(tg.map, lambda each: 2 * each, mean["mean"], out="doubled")
    stacked = submit(tg.describe, pca["scores"], out="not kept")
    applied = submit(tg.apply, pca, "t.csv", "scores.npy", out="applied")
    some = submit(tg.describe, table[["c", "a"]], out="some")
    mistyped = submit(tg.describe, pca["score"], out="mistyped")
    after_mistyped = submit(tg.describe, table, after=mistyped, out="after mistyped")
    with pytest.raises(tg.InputError, match="stands for a result to come"):
        tg.read(pca["scores"])
    with ThreadPoolExecutor(1) as pool:
        in_the_foreground = pool.submit(tg.svd, pca["components"])
        open_gate(tmp_path)
        assert_allclose(in_the_foreground.result(60).s, [1, 1])
    assert_allclose(list(doubled.result(60)), 2 * X[:, :3].mean(axis=0))
    assert_allclose(stacked.result(60).sd ** 2, pca.result().explained_variance)
    applied.result(60)
    assert_allclose(np.load("scores.npy"), pca.result().scores, atol=1e-10)
    with pytest.raises(tg.JobError, match=r'no field "score". It has: .*scores'):
        mistyped.result(60)
    with pytest.raises(tg.JobError, match="runs/mistyped, which failed"):
        after_mistyped.result(60)
    assert_allclose(some.result(60).mean, X[:, [2, 0]].mean(axis=0))


def test_a_parameter_with_the_name_of_a_keyword_of_submit_is_not_lost(two_workers):
    @tg.operation
    def rank(run, priority: int = 1) -> int:
        return priority

    with pytest.raises(tg.InputError, match="keyword of submit"):
        tg.submit(rank, priority=0, out="job", client=two_workers)


SCRIPT = """
import sys, warnings
from dataclasses import dataclass
import numpy as np
import tallgrass as tg
from neighbour import Total, spread

warnings.simplefilter("error", tg.ResumeWarning)
POWER = {power}

@dataclass
class Moments:
    total: Total
    largest: float

@tg.operation
def moments(run: tg.Run, data: tg.Table) -> Moments:
    total = Total(run.fold("sum", data, lambda block: (block**POWER).sum()))
    return Moments(total, run.fold("max", data, spread, max))

where = {{"client": sys.argv[1]}}
a = tg.submit(tg.project, "x.npy", k=8, out="runs/a", after="runs/gate", **where)
b = tg.submit(moments, a["array"], out="runs/b", **where)
c = tg.submit(tg.fold, a["array"], spread, merge=max, out="runs/c", **where)
if "wait" in sys.argv:
    assert type(b.result(60).total) is Total
    print(b.result().largest == c.result(60))
"""
NEIGHBOUR = """
from typing import NamedTuple
class Total(NamedTuple):
    value: float
def spread(block):
    return float(block.max() - block.min())
"""


@pytest.mark.slow
def test_a_script_that_has_ended_knows_its_own_jobs_again(two_workers, tmp_path):
    def script(power, *words):
        (tmp_path / "script.py").write_text(SCRIPT.format(power=power))
        command = [sys.executable, "script.py", two_workers.scheduler.address, *words]
        return subprocess.run(command, capture_output=True, text=True)

    (tmp_path / "neighbour.py").write_text(NEIGHBOUR)
    submit_gate(tmp_path, two_workers)
    assert script(2).stderr == ""
    open_gate(tmp_path)
    assert_allclose(tg.Job("runs/b").result(60).total.value, (np.asarray(tg.load("runs/a").array) ** 2).sum())
    again = script(2, "wait")
    assert (again.stderr, again.stdout) == ("", "True\n")
    assert 'has changed since, in "POWER"' in script(4).stderr


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"after": "nowhere"}, tg.StoreError, "holds no Tallgrass job"),
        ({"after": 3}, tg.InputError, "after takes jobs"),
        ({"priority": "high"}, tg.InputError, "priority must be a number"),
        ({"method": "quick", "after": "runs/gate"}, tg.InputError, "method must be one of"),
        ({"kk": 3, "after": "runs/gate"}, TypeError, "kk"),
        ({"out": "runs/gate/inner", "after": "runs/gate"}, tg.StoreError, "lies in that of"),
        ({"out": "runs/gate", "after": "runs/waiting"}, tg.InputError, "would wait for itself"),
    ],
)
def test_what_is_plainly_wrong_is_refused_before_any_wait(options, error, message, two_workers, tmp_path):
    tg.submit(
        tg.pca, "x.npy", after=submit_gate(tmp_path, two_workers), out="runs/waiting", client=two_workers
    )
    with pytest.raises(error, match=message):
        tg.submit(tg.pca, "x.npy", **{"out": "runs/new", "client": two_workers} | options)
    assert not (tmp_path / "runs/new").exists()


def test_an_array_of_an_unfinished_or_damaged_job_is_not_read_as_fill(tmp_path):
    tg.mixture(X[:, :2], 2, keep=["labels"], out="job", max_iter=500)
    assert tg.describe("job/labels").count[0] == len(X)
    (tmp_path / "job/labels/c/0").unlink()
    with pytest.raises(tg.StoreError, match="job/labels/c/0 is missing"):
        tg.describe("job/labels")


def test_commands_make_a_pipeline_that_is_listed_watched_and_resumed(two_workers, tmp_path, capsys):
    def run(words, code=0):
        capsys.readouterr()
        assert main(words.split()) == code
        return capsys.readouterr()

    submit_gate(tmp_path, two_workers)
    where = f"--cluster {two_workers.scheduler.address} --detach"
    assert "waiting for" in run(f"project x.npy -k 8 --out runs/a --after runs/gate --priority 3 {where}").out
    run(f"pca runs/a/array -k 2 --columns x0 x1 x2 --out runs/deep/b {where}")
    run(f"describe runs/deep/b/scores --out runs/c {where}")
    states = {
        row["out"].partition("runs/")[2]: row["state"] for row in json.loads(run("jobs runs --json").out)
    }
    assert states == {"gate": "running", "a": "waiting", "deep/b": "waiting", "c": "waiting"}

    run("cancel runs/a")
    eventually(lambda: tg.Job("runs/c").status().state == "failed")
    os.chdir(tmp_path / "runs")
    for name in ("a", "deep/b", "c"):
        assert "Resuming: tallgrass" in run(f"resume {name}").err
    assert "not last given as a command" in run("resume gate", 2).err
    with subprocess.Popen(
        [sys.executable, "-m", "tallgrass", "status", "c", "--watch"], stdout=subprocess.PIPE, text=True
    ) as watch:
        assert watch.stdout.readline() == "describe: waiting\n"
        open_gate(tmp_path)
        assert "describe: done" in watch.communicate(timeout=60)[0]
    want = tg.pca(np.asarray(tg.project(X, k=8).array)[:, :3], 2).explained_variance
    assert_allclose(tg.load("c").sd ** 2, want)
    assert "4 jobs in" in run("jobs --watch").out


def test_resume_neither_repeats_an_overwrite_nor_undoes_a_later_call(tmp_path, capsys):
    assert main(["pca", "x.npy", "-k", "2", "--out", "job", "--overwrite"]) == 0
    (tmp_path / "job").rename(tmp_path / "moved")
    manifest = (tmp_path / "moved/zarr.json").read_bytes()
    assert main(["resume", "moved"]) == 0
    assert ((tmp_path / "moved/zarr.json").read_bytes(), (tmp_path / "job").exists()) == (manifest, False)
    tg.svd("x.npy", 1, out="moved", overwrite=True)
    assert main(["resume", "moved"]) == 2


@pytest.mark.parametrize("place", ["disk", "s3"])
@pytest.mark.slow
def test_jobs_lists_what_lies_under_a_folder(place, request, tmp_path):
    root = request.getfixturevalue("s3") if place == "s3" else str(tmp_path / "runs")
    began = pd.Timestamp.now("UTC")
    tg.pca(X, 2, keep=["scores"], out=f"{root}/z")
    with pytest.raises(ZeroDivisionError):
        tg.map(lambda each: 1 / each, [0], out=f"{root}/more/a")
    frame = tg.jobs(root)
    assert list(frame.columns) == ["out", "operation", "state", "started", "seconds", "bytes"]
    assert frame.iloc[:, :3].to_numpy().tolist() == [
        [f"{root}/z", "pca", "done"],
        [f"{root}/more/a", "map", "failed"],
    ]
    assert began < frame.started[0] < frame.started[1] < pd.Timestamp.now("UTC")
    assert 0 < frame.seconds[0] < (frame.started[1] - frame.started[0]).total_seconds()
    assert 8 * 2 * len(X) < frame.bytes[0] < 8 * 2 * len(X) + 100_000
    assert len(tg.jobs(f"{root}/z")) == 1
    with pytest.raises(tg.InputError, match="is no folder"):
        tg.jobs(f"{root}/absent")
