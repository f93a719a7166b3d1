"""Finished work outlasts kills, outages, refusals and changes of mind."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from engine import toy
from engine.toy import add_up
from numpy.testing import assert_allclose, assert_array_equal
from parts.interrupts import at_step, at_write
from parts.processes import eventually

import tallgrass as tg
from tallgrass.engine.steps import in_task

X = np.random.default_rng(0).normal(size=(60, 3))

pytestmark = pytest.mark.filterwarnings("ignore::tallgrass.errors.ConvergenceWarning")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "job"


def test_input_that_goes_in_the_third_iteration_resumes_there(tmp_path, out, monkeypatch):
    pd.DataFrame(X).rename(columns=str).to_parquet(path := tmp_path / "x.parquet")
    with (
        at_step(3, lambda: path.rename(tmp_path / "away")),
        pytest.raises(tg.StoreError, match="same command"),
    ):
        add_up(path, 5, out=out)
    (tmp_path / "away").rename(path)
    passes, sums = [], toy.column_sums
    monkeypatch.setattr(toy, "column_sums", lambda block: passes.append(1) or sums(block))
    assert_allclose(add_up(path, 5, out=out).sums, 5 * X.sum(axis=0))
    assert len(passes) == 3


@pytest.mark.parametrize(
    ("text", "k"), [("1,2,3\n4,5,7\n7,9,9\n", 50), ("1,2,3\n4,5,7\n7,9,nan\n", 1), ("1,2,3\n4,5,7\n", 3)]
)
def test_an_overwrite_on_bad_text_leaves_the_old_result(text, k, tmp_path, out):
    old = tg.pca(X, 2, out=out).to_dict()
    (tmp_path / "d.csv").write_text(f"a,b,c\n{text}")
    with pytest.raises(tg.InputError):
        tg.pca(tmp_path / "d.csv", k, out=out, overwrite=True)
    assert tg.Job(out).result().to_dict() == old


def test_a_submitted_overwrite_that_fails_says_so_and_leaves_the_old_result(one_worker, out):
    old = tg.pca(X, 2, out=out).to_dict()
    job = tg.submit(tg.pca, np.vstack([X, [np.nan] * 3]), 2, out=out, overwrite=True, client=one_worker)
    with pytest.raises(tg.JobError, match="row 60"):
        job.result(60)
    assert tg.load(out).to_dict() == old
    assert tg.submit(tg.pca, X, 2, out=out, client=one_worker).result(60).to_dict() == old


def test_an_overwrite_spares_the_users_files_among_the_arrays(out):
    tg.pca(X, 2, keep=["scores"], out=out)
    notes = [out / name for name in ("scores/notes.txt", "scores/c/0/notes.txt", "mean/c/README")]
    for path in notes:
        path.write_text("mine")
    for keep in ([], ["scores"]):
        tg.pca(2 * X, 1, keep=keep, out=out, overwrite=True)
        assert [path.read_text() for path in notes] == ["mine"] * 3
        assert (out / "scores/zarr.json").exists() == bool(keep)
    assert tg.Job(out).verify() == []
    assert len(list((out / "_work/steps").iterdir())) == 1


@pytest.mark.parametrize("had_result", [False, True])
def test_the_same_overwrite_carries_on_its_own_work(had_result, out, tmp_path):
    def logged(item):
        with (tmp_path / "log").open("a") as log:
            log.write(f"{item} ")
        return 1 / item if (tmp_path / "mended").exists() or item != 3 else 1 / 0

    if had_result:
        tg.map(abs, [5], out=out)
    with pytest.raises(ZeroDivisionError):
        tg.map(logged, [1, 2, 3, 4], out=out, overwrite=True)
    (tmp_path / "mended").touch()
    assert list(tg.map(logged, [1, 2, 3, 4], out=out, overwrite=True)) == [1, 1 / 2, 1 / 3, 1 / 4]
    assert sorted((tmp_path / "log").read_text().split()) == list("12334")
    tg.map(logged, [1, 2, 3, 4], out=out, overwrite=True)
    assert len((tmp_path / "log").read_text().split()) == 9


def test_a_failure_while_keeping_another_field_leaves_the_result(tmp_path, out):
    np.save(path := tmp_path / "x.npy", X)
    old = tg.pca(path, 2, out=out).to_dict()
    with at_step(2, path.unlink), pytest.raises(tg.StoreError):
        tg.pca(path, 2, keep=["scores"], out=out)
    assert tg.load(out).to_dict() == old


COSTLY = """
import sys, time
import dask, dask.array as da, numpy as np
import tallgrass as tg

shape, how = (int(sys.argv[1]), int(sys.argv[2])), sys.argv[3]

def chunk(number):
    time.sleep(0.25)
    with open("log", "a") as log:
        log.write(".")
    return np.random.default_rng(number).normal(size=shape)

if how == "fused":
    sizes = (shape[0],) * 40, shape[1:]
    data = da.map_blocks(lambda block_id=None: chunk(block_id[0]), chunks=sizes, meta=np.zeros((0, 0)))
else:
    data = da.concatenate([da.from_delayed(dask.delayed(chunk)(at), shape, float) for at in range(40)])
    data = data - data[:, :1]
with dask.config.set(num_workers=2):
    print(tg.pca(data, 2, method="exact", out="job").singular_values.tobytes().hex())
"""


@pytest.mark.parametrize(
    "arguments",
    ["100 4 fused", *(pytest.param(each, marks=pytest.mark.slow) for each in ("100 4 apart", "20 60 fused"))],
)
@pytest.mark.slow
def test_a_kill_costs_few_of_the_users_own_chunks(arguments, tmp_path):
    (tmp_path / "job.py").write_text(COSTLY)
    (log := tmp_path / "log").touch()
    command = [sys.executable, "job.py", *arguments.split()]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        eventually(lambda: log.stat().st_size >= 30)
        process.kill()
    before = log.stat().st_size
    resumed = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout
    assert log.stat().st_size - 40 <= 8
    assert before < 40
    (tmp_path / "job").rename(tmp_path / "resumed")
    (tmp_path / "job.py").write_text(COSTLY.replace("0.25", "0"))
    assert subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout == resumed


def test_a_slow_leaf_resumes_inside_its_block(out, tmp_path, monkeypatch, one_thread):
    monkeypatch.setattr(in_task, "SAVE_AFTER_SECONDS", 0)
    rows, seen = np.arange(2.0**19), []

    def leaf(block):
        if len(block) == 2**17:  # Else it is a part, in the check of the merge.
            seen.append(block[0, 0])
        if block[0, 0] == 3 * 2**17 and not (tmp_path / "mended").exists():
            raise KeyboardInterrupt
        return block.sum()

    with pytest.raises(KeyboardInterrupt):
        tg.fold(rows, leaf, out=out)
    (tmp_path / "mended").touch()
    assert tg.fold(rows, leaf, out=out) == rows.sum()
    assert seen == [0, 2**17, 2 * 2**17, 3 * 2**17, 3 * 2**17]


@pytest.mark.parametrize("draws", [200, 250, 333])
def test_an_interrupted_extension_is_concluded_from_the_stored_draws(draws, out, one_thread):
    steps = []

    def step(state, rng):
        steps.append(1)
        return {"x": state["x"] / 2 + rng.normal(size=len(state["x"]))}

    def run(draws, **job):
        return tg.run_chains(step, lambda rng, n: {"x": np.zeros(n)}, 8, draws, **job)

    run(200, out=out)
    with at_write(40), pytest.raises(KeyboardInterrupt):
        run(200_000, out=out)
    reached = tg.load(out).draws
    assert reached >= 1000
    steps.clear()
    concluded = run(draws, out=out)
    assert len(steps) == 4  # The trial.
    assert concluded.to_dict() == tg.load(out).to_dict() == run(draws).to_dict()
    assert_array_equal(concluded["x"], run(draws)["x"])
    assert (tg.Job(out).status().state, tg.Job(out).verify()) == ("done", [])
    steps.clear()
    further = run(1000, out=out)
    assert len(steps) == 4
    assert_array_equal(further["x"], run(1000)["x"])


@pytest.mark.slow
def test_an_extension_shows_its_draws_wherever_it_was_killed(out, one_thread):
    def run(draws, **job):
        return tg.run_chains(
            lambda state, rng: {"x": rng.normal(state["x"] / 2)},
            lambda rng, n: {"x": np.zeros(n)},
            2,
            draws,
            **job,
        )

    whole, seen = np.asarray(run(270)["x"]), set()
    for write in range(1, 30):
        run(90, out=(folder := out / str(write)))
        with at_write(write), suppress(KeyboardInterrupt):
            run(270, out=folder)
        so_far = np.asarray(tg.load(folder)["x"])
        assert_array_equal(so_far, whole[:, : so_far.shape[1]])
        seen.add(so_far.shape[1])
    assert seen == {90, 125, 250, 270}


@pytest.mark.parametrize("max_iter", [2, 3, 7])
def test_an_interrupted_loop_is_concluded_at_a_smaller_limit(max_iter, out, monkeypatch):
    monkeypatch.setattr("tallgrass.engine.steps.step.SAVE_AFTER_SECONDS", 0)
    add_up(X, 2, out=out)
    with at_step(6), pytest.raises(KeyboardInterrupt):
        add_up(X, 9, out=out)
    assert tg.load(out).passes == 2
    assert add_up(X, max_iter, out=out).to_dict() == add_up(X, max_iter).to_dict()


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "harm",
    [
        lambda data: data[:-40],
        lambda data: b"",
        lambda data: bytes(len(data)),
        lambda data: data.replace(b"1.0", b"2.0"),
        None,
    ],
    ids=["cut", "empty", "zeroed", "altered", "deleted"],
)
def test_a_damaged_root_is_repaired_by_the_same_call(harm, overwrite, out):
    right, root = add_up(X, keep=["shares"], out=out).to_dict(), out / "zarr.json"
    root.write_bytes(harm(root.read_bytes())) if harm else root.unlink()
    with pytest.raises(tg.StoreError, match=r"zarr.json is damaged. To repair"):
        tg.load(out)
    assert tg.Job(out).verify() == [f"{root} is damaged"]
    assert (
        add_up(X, keep=["shares"], out=out, overwrite=overwrite).to_dict() == tg.load(out).to_dict() == right
    )
    assert tg.Job(out).verify() == []


WAITING = """
import sys, time, pathlib, tallgrass as tg
tg.fold("x.csv", lambda block: pathlib.Path("parsed").touch() or time.sleep(60))
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_parsed_text_does_not_outlast_a_killed_process(number, tmp_path, monkeypatch):
    np.savetxt(tmp_path / "x.csv", X, delimiter=",")
    (scratch := tmp_path / "tmp").mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", WAITING], cwd=tmp_path, env=os.environ | {"TMPDIR": str(scratch)}
    ) as process:
        eventually((tmp_path / "parsed").exists)
        assert any(scratch.iterdir())
        process.send_signal(number)
    assert process.returncode == -number
    if number == signal.SIGKILL:
        monkeypatch.setattr("tempfile.tempdir", str(scratch))
        add_up(tmp_path / "x.csv")
    assert not any(scratch.iterdir())
