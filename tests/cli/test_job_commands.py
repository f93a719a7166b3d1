import json
import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tallgrass as tg
from tallgrass.cli.main import main

MODEL = """
import os
import tallgrass as tg
from neighbour_of_the_model import SCALE

def logp(x):
    if BROKEN and os.getpid() != {client}:
        raise ZeroDivisionError("the user's own mistake")
    return -((x / SCALE) ** 2).sum(axis=1) / 2

BROKEN = {broken}
model = tg.Model(logp, 1)
"""


@pytest.fixture
def run(capsys):
    def run(*words):
        code = main(list(map(str, words)))
        return code, *capsys.readouterr()

    return run


def detach(run, client, folder, broken):
    (folder / "neighbour_of_the_model.py").write_text("SCALE = 3.0")
    (folder / "model.py").write_text(MODEL.format(broken=broken, client=os.getpid()))
    where = ["--cluster", client.scheduler.address, "--out", folder / "job", "--detach"]
    assert run("sample", f"{folder}/model.py:model", "--chains", 128, "--draws", 100, *where)[0] == 0
    return folder / "job"


def test_a_model_file_reaches_the_workers_and_the_job_is_followed_by_commands(run, one_worker, tmp_path):
    out = detach(run, one_worker, tmp_path, broken=False)
    code, printed, _ = run("wait", out, "--json")
    assert (code, json.loads(printed)["sd"]) == (0, [pytest.approx(3, rel=0.05)])
    assert json.loads(run("status", out, "--json")[1])["state"] == "done"
    assert "done" in run("cancel", out)[1]
    assert run("verify", out)[0] == 0
    (out / "posterior/x/c/0/0/0").unlink()
    code, printed, _ = run("verify", out)
    assert code == 1
    assert "posterior/x/c/0/0/0 is missing" in printed


def test_a_failed_job_shows_the_users_traceback(run, one_worker, tmp_path):
    out = detach(run, one_worker, tmp_path, broken=True)
    assert run("wait", out)[0] == 1
    printed = run("status", out)[1]
    assert "sample: failed" in printed
    assert 'model.py", line 8, in logp' in printed
    assert "the user's own mistake" in printed


@pytest.mark.parametrize("command", ["status", "wait", "cancel", "verify"])
def test_a_folder_with_no_job_is_bad_input(command, run, tmp_path):
    code, _, error = run(command, tmp_path)
    assert code == 2
    assert "holds no Tallgrass job" in error
    assert not list(tmp_path.iterdir())


def test_the_performance_report_names_the_tasks(run, two_workers, tmp_path):
    np.save(tmp_path / "a.npy", np.random.default_rng(0).normal(size=(100, 3)))
    where = ["--cluster", two_workers.scheduler.address, "--performance-report", tmp_path / "report.html"]
    assert run("pca", tmp_path / "a.npy", *where)[0] == 0
    assert "summarize" in (tmp_path / "report.html").read_text()


def test_a_submitted_text_file_is_parsed_on_the_cluster(two_workers, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("x,y\n" + "".join(f"{x},{x * x % 7}\n" for x in range(50)))
    job = tg.submit(tg.regress, path, "y ~ x", out=tmp_path / "job", client=two_workers)
    assert_array_equal(job.result(60).coef, tg.regress(path, "y ~ x").coef)
    assert tg.submit(tg.ingest, path, tmp_path / "table", client=two_workers).result(60).columns == ["x", "y"]
