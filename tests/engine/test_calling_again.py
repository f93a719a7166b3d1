"""What a second call on a job folder does, and what it leaves alone."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import xarray
from engine.toy import Totals, add_up

import tallgrass as tg
from tallgrass.engine.executors.threads import Threads
from tallgrass.engine.run import Run
from tallgrass.engine.steps import step
from tallgrass.store.lease import Lease

X = np.random.default_rng(0).random((160, 3))
reads = []


def noted(block, block_id=None):
    if Path(f"{block_id[0]}.away").exists():
        raise OSError("the source went away")
    reads.append(block_id[0])
    return block


@pytest.fixture
def watched(tmp_path, monkeypatch):
    """X in 16 blocks, each of which adds its number to `reads` when it is computed."""
    reads.clear()
    monkeypatch.chdir(tmp_path)
    return da.from_array(X, (10, 3)).map_blocks(noted, meta=X[:0], name="noted")


@pytest.fixture
def file(tmp_path):
    np.save(tmp_path / "x.npy", X)
    return tmp_path / "x.npy"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "job"


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def break_at_block_9(watched, out):
    """On one thread, so that no task is still running beside the failing one."""
    Path("9.away").touch()
    with dask.config.set(num_workers=1), pytest.raises(OSError, match="went away"):
        add_up(watched, out=out)
    Path("9.away").unlink()


def test_a_finished_job_is_returned_without_reading_or_writing(watched, out):
    first = add_up(watched, out=out)
    assert sorted(reads) == list(range(16))
    before = snapshot(out)
    assert add_up(watched, out=out).to_dict() == first.to_dict() == tg.load(out).to_dict()
    assert len(reads) == 16
    assert snapshot(out) == before


def test_a_broken_fold_resumes_from_its_stored_subtrees(watched, out, monkeypatch):
    monkeypatch.setattr(step, "SAVE_AFTER_SECONDS", 0)
    break_at_block_9(watched, out)
    stored = [tuple(map(int, path.name.split("-"))) for path in out.glob("_work/steps/*/*/0/*/*-*")]
    covered = {block for start, stop in stored for block in range(start, stop)}
    assert covered
    with pytest.raises(tg.StoreError, match="has not finished"):
        tg.load(out)
    expected = add_up(da.from_array(X, (10, 3))).sums
    reads.clear()
    assert add_up(watched, out=out).sums.tobytes() == expected.tobytes()
    assert sorted(reads) == sorted(set(range(16)) - covered)


def test_damaged_checkpoints_are_computed_again(watched, out, monkeypatch):
    monkeypatch.setattr(step, "SAVE_AFTER_SECONDS", 0)
    break_at_block_9(watched, out)
    for path in out.glob("_work/steps/*/*/0/*/*-*"):
        path.write_bytes(path.read_bytes()[:-9])
    np.testing.assert_allclose(add_up(watched, out=out).sums, X.sum(axis=0))


def test_a_larger_max_iter_carries_on_and_renews_what_was_kept(watched, out):
    add_up(watched, max_iter=2, out=out, keep=["shares"])
    reads.clear()
    longer = add_up(watched, max_iter=3, out=out)
    assert len(reads) == 2 * 16  # One more iteration, and the kept field.
    assert longer.sums.tobytes() == add_up(watched, max_iter=3).sums.tobytes()
    np.testing.assert_allclose(tg.load(out).shares, X / X.sum(axis=0) / 3)


def test_a_loop_keeps_only_its_latest_state(out):
    add_up(X, max_iter=9, out=out)
    assert [path.name for path in out.glob("_work/steps/**/*") if path.is_file()] == ["latest"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda out: add_up(X, 2, factor=2.0, out=out), "factor=1.0, not 2.0"),
        (lambda out: add_up(X, 1, out=out), "max_iter=2, not 1"),
        (lambda out: add_up(X + 1, 2, out=out), "other input"),
        (lambda out: tg.pca(X, out=out), "holds a add_up job, not pca"),
    ],
)
def test_another_job_is_refused_and_nothing_is_touched(out, call, message):
    add_up(X, 2, out=out)
    before = snapshot(out)
    with pytest.raises(tg.StoreError, match=message):
        call(out)
    assert snapshot(out) == before


def test_overwrite_replaces_the_job_and_spares_the_users_files(out):
    add_up(X, out=out, keep=["shares"])
    (out / "notes.txt").write_text("mine")
    np.testing.assert_allclose(add_up(X, factor=2.0, out=out, overwrite=True).sums, 2 * X.sum(axis=0))
    assert sorted(path.name for path in out.iterdir()) == ["_work", "notes.txt", "sums", "zarr.json"]


def test_a_bad_argument_does_not_cost_the_job_that_it_would_overwrite(out):
    add_up(X, out=out)
    before = snapshot(out)
    with pytest.raises(tg.InputError, match="positive"):
        add_up(X, factor=-1, out=out, overwrite=True)
    assert snapshot(out) == before


def test_bad_data_leaves_the_folder_free_for_the_corrected_call(out):
    holed = X.copy()
    holed[100, 1] = np.nan
    with pytest.raises(tg.InputError, match="row 100, column 1"):
        add_up(holed, out=out)
    kept = np.delete(X, 100, axis=0)
    fit = add_up(tg.read(holed, missing="drop").replanned(7), out=out, keep=["shares"])
    np.testing.assert_allclose(fit.shares, kept / kept.sum(axis=0))


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["thesis.tex", "zarr.json", "_work/draft.txt", ".hidden"])
def test_a_folder_of_the_users_files_is_refused(out, name, overwrite):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("{}")
    with pytest.raises(tg.StoreError, match="left alone"):
        add_up(X, out=out, overwrite=overwrite)
    assert snapshot(out) == {out / name: b"{}"}


@pytest.mark.parametrize("target", ["", "shares", "shares/inside"])
def test_the_input_cannot_be_the_job_folder(out, target):
    add_up(X, out=out, keep=["shares"])
    before = snapshot(out)
    with pytest.raises(tg.StoreError, match="overlaps the input"):
        add_up(out / "shares", out=out / target, overwrite=True)
    assert snapshot(out) == before


def test_a_file_cannot_be_the_job_folder(file):
    with pytest.raises(tg.StoreError, match="is a file"):
        add_up(X, out=file, overwrite=True)


@pytest.mark.parametrize("key", ["sums/c/0", "shares/c/2/0"])
@pytest.mark.parametrize(
    "harm",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:-8]),
        lambda path: path.write_bytes(bytes([path.read_bytes()[0] ^ 4]) + path.read_bytes()[1:]),
    ],
    ids=["deleted", "cut short", "flipped"],
)
def test_a_damaged_chunk_is_named_when_read_and_repaired_by_the_same_call(watched, out, key, harm):
    add_up(watched, out=out, keep=["shares"])
    whole = (out / key).read_bytes()
    harm(out / key)
    with pytest.raises(tg.StoreError, match=key):
        tg.load(out).shares.compute()
    reads.clear()
    add_up(watched, out=out)
    assert (out / key).read_bytes() == whole
    assert reads == ([2] if key.startswith("shares") else [])


def test_a_result_outlives_its_checkpoints_and_its_place(out, tmp_path):
    expected = add_up(X, out=out).to_dict()
    shutil.rmtree(out / "_work")
    moved = out.rename(tmp_path / "moved")
    assert type(tg.load(moved)) is Totals
    assert json.loads(json.dumps(tg.load(moved).to_dict())) == expected == add_up(X, out=moved).to_dict()


def test_a_loaded_per_row_field_is_computed_from_an_unchanged_file_only(file, out):
    add_up(file, out=out)
    np.testing.assert_allclose(tg.load(out).shares, X / X.sum(axis=0))
    np.save(file, X + 1)
    os.utime(file, ns=(1, 1))
    with pytest.raises(tg.StoreError, match=r"has changed.*keep="):
        _ = tg.load(out).shares
    with pytest.raises(tg.StoreError, match="input has changed"):
        add_up(file, out=out)


def test_a_per_row_field_of_data_in_memory_needs_that_data(out):
    values = X.copy()
    fit = add_up(values, out=out)
    with pytest.raises(tg.StoreError, match="was in memory"):
        _ = tg.load(out).shares
    values[0, 0] += 1
    with pytest.raises(tg.StoreError, match="has changed"):
        _ = fit.shares


@pytest.mark.parametrize(
    ("options", "message"),
    [({"keep": ["share"], "out": "unused"}, "It has: shares"), ({"keep": ["shares"]}, "needs out")],
)
def test_keep_is_checked(options, message):
    with pytest.raises(tg.InputError, match=message):
        add_up(X, **options)


def test_callers_at_the_same_moment_share_one_run(watched, out):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: add_up(watched, 2, out=out), range(3)))
    assert len({result.sums.tobytes() for result in results}) == 1
    assert len(reads) == 2 * 16


def test_a_rival_may_finish_the_job_between_its_record_and_its_lease(watched, out, monkeypatch):
    def rival_first(*arguments):
        monkeypatch.setattr(Lease, "acquire", acquire)
        add_up(watched, 2, out=out)
        return acquire(*arguments)

    acquire = Lease.acquire
    monkeypatch.setattr(Lease, "acquire", rival_first)
    add_up(watched, 2, out=out)
    assert len(reads) == 2 * 16


@pytest.mark.filterwarnings("ignore:Object at _work")
def test_xarray_opens_a_job_folder(out):
    add_up(X, out=out, keep=["shares"])
    tree = xarray.open_datatree(out, engine="zarr", consolidated=False)
    assert tree["shares"].dims == ("row", "column")
    np.testing.assert_allclose(tree["sums"], X.sum(axis=0))


@pytest.mark.parametrize("count", [1, 5, 64, 70, 300])
def test_the_tree_of_a_fold_is_the_same_however_its_tasks_are_cut(count):
    class Sized(Threads):
        def threads(self):
            return threads

    trees = set()
    for threads in (1, 3, 1000):  # noqa: B007
        trees.add(Run(Sized()).fold("pair", range(count), int, lambda *pair: pair))
    assert len(trees) == 1
