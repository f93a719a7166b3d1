"""A worker's memory limit holds, or the job says what it needs. It never hangs."""

import builtins
import gc
import json
import re
import sys
import time
import tracemalloc

import dask.array as da
import distributed
import numpy as np
import pandas as pd
import psutil
import pytest
from dask.utils import parse_bytes
from numpy.testing import assert_allclose

import tallgrass as tg
from tallgrass.cli.main import main
from tallgrass.cluster.local import local_cluster
from tallgrass.engine.executors.workers import StallCheck


def named_size(text):
    return re.search(r"at least (\S+) \(--memory\)", str(text))[1]


def test_a_limit_that_the_libraries_alone_would_pass_is_refused(capsys):
    assert main(["pca", "absent.npy", "--memory", "100MB"]) == 2
    assert re.search(r"needs \d+MB for Python and its libraries", capsys.readouterr().err)


@pytest.mark.slow
def test_millions_of_levels_are_refused_with_a_size_that_then_holds(tmp_path, capsys):
    rng, rows = np.random.default_rng(0), 6_000_000
    x, u = rng.normal(size=rows), np.arange(rows) // 2
    frame = pd.DataFrame({"x": x, "u": u, "y": 2 * x + np.sin(u)})
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=250_000)
    words = ["regress", str(tmp_path / "a.parquet"), "y ~ x", "--absorb", "u", "--workers", "2", "--json"]
    assert main([*words, "--memory", "450MB"]) in (1, 2)
    assert main([*words, "--memory", named_size(capsys.readouterr().err)]) == 0
    assert_allclose(json.loads(capsys.readouterr().out)["coef"], [2])


def test_what_the_dry_run_says_holds_and_a_refusal_names_it(tmp_path, capsys):
    np.save(tmp_path / "a.npy", np.random.default_rng(0).normal(size=(3000, 1500)))
    words = ["fit-gaussian", str(tmp_path / "a.npy"), "--out", str(tmp_path / "job")]
    assert main([*words, "--dry-run"]) == 0
    said = re.search(r"--memory that holds it +(\S+)", capsys.readouterr().out)[1]
    assert main([*words, "--workers", "1", "--memory", "280MB"]) == 2
    assert named_size(capsys.readouterr().err) == said
    assert not (tmp_path / "job").exists()
    assert main([*words, "--workers", "1", "--memory", said]) == 0


def test_what_a_job_holds_once_is_not_counted_for_each_thread(tmp_path):
    options = {"threads_per_worker": 8, "memory_limit": "1GB", "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(n_workers=1, host="127.0.0.1", set_as_default=False, **options) as client:
        job = tg.submit(tg.fit_gaussian, RNG.normal(size=(10, 3200)), out=tmp_path / "job", client=client)
        assert job.result(90).rank == 9
        client.cluster.close()


def test_idle_workers_beside_a_paused_one_end_the_wait(monkeypatch):
    metrics = {"task_counts": {}, "cpu": 1, "memory": 400_000_000}
    seen = {
        each: {"status": each, "metrics": metrics, "memory_limit": 450_000_000}
        for each in ("paused", "running")
    }
    monkeypatch.setattr("tallgrass.engine.executors.workers._STALLED_SECONDS", 0)
    check = StallCheck()
    assert check.find_stalled(seen) == ["paused"]
    monkeypatch.setattr("tallgrass.engine.executors.workers._BLOCKED_SECONDS", 0)
    with pytest.raises(tg.JobError, match=r"wait for one that has paused.*--memory"):
        check.find_stalled(seen)


def leak(block, share):
    """Fills the worker up to a share of its limit, for good."""
    while psutil.Process().memory_info().rss < share * distributed.get_worker().memory_manager.memory_limit:
        vars(builtins).setdefault("leaked", []).append(np.ones(1 << 19))
    time.sleep(0.6 if share < 1 else 30)
    return 1


@pytest.mark.slow
@pytest.mark.parametrize(("share", "fault"), [(0.85, "have all paused"), (1.2, "keep being restarted")])
@pytest.mark.parametrize("submitted", [False, True])
def test_workers_that_run_out_of_memory_fail_the_job(share, fault, submitted, tmp_path):
    call = tg.fold, da.ones((8, 1), chunks=1), lambda block: leak(block, share)
    with local_cluster(1, "400MB") as client, pytest.raises(tg.JobError, match=fault) as failure:
        job = {"client": client, "out": tmp_path / "job"}
        tg.submit(*call, **job).result(100) if submitted else call[0](*call[1:], **job)
    assert parse_bytes(named_size(failure.value)) > 400e6
    assert tg.Job(tmp_path / "job").status().state == "failed"


def test_workers_read_their_tasks_stacks_only_where_python_survives_it():
    with local_cluster(1) as client:
        client.submit(time.sleep, 1).result()
        (samples,) = client.run(lambda dask_worker: dask_worker.digests_total["profile-duration"]).values()
    assert bool(samples) == (sys.version_info >= (3, 12))


def test_neither_the_client_nor_the_scheduler_keeps_what_it_has_sent():
    @tg.operation
    def send(run, steps):
        return [run.map(f"sum-{at}", np.sum, [np.full(50_000, float(at))])[0] for at in range(steps)]

    with local_cluster(1) as client:
        send(2, client=client)
        tracemalloc.start()
        try:
            assert send(50, client=client) == [50_000 * at for at in range(50)]
            gc.collect()
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert held < 0.25 * 50 * 50_000 * 8


MODEL = tg.Model(lambda x: -(x**2).sum(axis=1) / 2, 2, np.negative)
RNG = np.random.default_rng(0)
LETTERS = "abcdefghijklmnopqrstuvwxyz"
CATEGORIES = pd.DataFrame({name: RNG.choice(["u", "v"], 200) for name in LETTERS}).assign(Y=RNG.random(200))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda out: tg.fit_gaussian(RNG.random((10, 40_000)), out=out), "limit is 25,000 columns"),
        (lambda out: tg.sample(MODEL, chains=10**9), "would take about .* but memory holds"),
        (lambda out: tg.sample(MODEL, draws=10**12, out=out), "would take about .* but the disk"),
        (lambda out: tg.gibbs(lambda x: x.sum(axis=1), 2, draws=10**12, out=out), "would take about"),
        (lambda out: tg.regress(CATEGORIES, "Y ~ " + ":".join(LETTERS), out=out), "67,108,863 columns"),
        (
            lambda out: tg.regress(CATEGORIES, "Y ~ " + ":".join(LETTERS[:12]), out=out),
            "crosses 12 categories",
        ),
        (lambda out: tg.mixture(RNG.normal(size=(99, 2)) * 1e307, 2), "x0.*beyond float64"),
        (lambda out: tg.mixture(RNG.normal(size=(99, 2)) * [1, 1e-170], 2), "x1.*beyond float64"),
        (lambda out: tg.mixture(np.append(RNG.normal(size=200_000), 1e200), 2), "float64"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_what_could_never_fit_is_refused(call, message, tmp_path):
    with pytest.raises(tg.InputError, match=message):
        call(tmp_path / "job")
    assert not (tmp_path / "job").exists()
