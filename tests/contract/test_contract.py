"""What every operation promises of its folder, under the same faults."""

import gc
import itertools
from contextlib import suppress

import numpy as np
import pytest
from contract.operations import CALLS, Inputs
from parts.interrupts import at_step, at_write

import tallgrass as tg
from tallgrass.data.block import Block
from tallgrass.registry import OPERATIONS

pytestmark = pytest.mark.usefixtures("one_thread")
# Between them they take every kind of step and writer. The others' sweeps are left to the slow tests.
SWEPT = {"ingest", "map", "own operation", "pca", "regress with effects", "sample to a goal"}
# The code of these is their input.
READ_NO_FILE = {
    "map",
    "sample",
    "sample to a goal",
    "sample_each",
    "calibrate",
    "run_chains",
    "gibbs",
    "sample of Stan",
    "loo",
}


def pytest_generate_tests(metafunc):
    """Every test takes every operation. Those of one operation share a worker, and so what it compiles."""
    is_sweep = metafunc.definition.get_closest_marker("sweep") is not None
    cases = [
        pytest.param(
            name,
            marks=[pytest.mark.xdist_group(name), *[pytest.mark.slow] * (is_sweep and name not in SWEPT)],
        )
        for name in CALLS
    ]
    metafunc.parametrize("name", cases)


@pytest.fixture
def inputs(tmp_path):
    return Inputs(tmp_path)


@pytest.fixture
def call(name, inputs):
    return CALLS[name](inputs)


@pytest.fixture
def expected(call, tmp_path):
    return call(out=tmp_path / "undisturbed")


def test_it_is_the_same_on_threads_and_on_a_cluster(name, call, expected, two_workers, tmp_path):
    assert OPERATIONS.keys() <= CALLS.keys()
    assert call(out=tmp_path / "cluster", client=two_workers) == expected
    assert call.submit(out=tmp_path / "submitted", client=two_workers) == expected
    assert call.contents(tg.load(tmp_path / "submitted")) == expected
    if name != "ingest":
        assert call() == call(client=two_workers) == expected


@pytest.mark.filterwarnings("error::tallgrass.ResumeWarning")
@pytest.mark.sweep
def test_planned_on_a_worker_after_another_job_it_is_the_same_job(call, expected, two_workers, tmp_path):
    def finish_the_other(job):
        assert job.status().state == "waiting"
        tg.map(abs, [1], out=other)

    other, out = tmp_path / "other", tmp_path / "job"
    with at_step(0), suppress(KeyboardInterrupt):
        tg.map(abs, [1], out=other)
    assert call.submit(finish_the_other, out=out, after=other, client=two_workers) == expected
    manifest = (out / "zarr.json").read_bytes()
    assert call(out=out) == expected
    assert (out / "zarr.json").read_bytes() == manifest


def test_no_step_gives_an_array_that_storing_would_lay_out_anew(call, tmp_path, monkeypatch):
    """BLAS rounds by the layout, although only some kinds of CPU show it."""
    header_of, strided = np.lib.format.header_data_from_array_1_0, []

    def watched(array):
        strided.extend([] if array.flags.forc else [array.shape])
        return header_of(array)

    monkeypatch.setattr(np.lib.format, "header_data_from_array_1_0", watched)
    call(out=tmp_path / "job")
    assert strided == []


def test_no_block_waits_for_the_garbage_collector(call, tmp_path):
    """What its task has read or added up would stay with it, beyond any estimate."""
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        call(out=tmp_path / "job")
        gc.collect()
        assert not [type(each) for each in gc.garbage if issubclass(type(each), Block)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@pytest.mark.sweep
def test_interrupted_at_any_step_it_resumes(call, expected, tmp_path):
    # Fits within tasks repeat the same few steps hundreds of times.
    for number in itertools.chain(range(40), (int(40 * 1.2**at) for at in itertools.count())):
        out = tmp_path / f"step {number}"
        with at_step(number) as reached, suppress(KeyboardInterrupt):
            call(out=out)
        assert call(out=out) == expected
        assert tg.Job(out).verify() == []
        if not reached:
            break


@pytest.mark.sweep
def test_killed_again_and_again_it_ends(call, expected, tmp_path):
    out = tmp_path / "job"
    for number in itertools.count():
        with at_write(number) as reached, suppress(KeyboardInterrupt):
            call(out=out)
        if not reached:
            break
    assert number > 3
    assert call(out=out) == call.contents(tg.load(out)) == expected


@pytest.mark.sweep
def test_input_that_goes_away_costs_no_work(name, call, inputs, expected, tmp_path):
    assert bool(inputs.files) == (name not in READ_NO_FILE)
    for number in itertools.count() if inputs.files else ():
        out, path, away = tmp_path / f"step {number}", inputs.files[0], tmp_path / "away"
        with at_step(number, lambda: path.rename(away)) as reached:  # noqa: B023
            try:
                found = call(out=out)
            except tg.StoreError as error:
                found = str(error)
        if not reached:
            break
        assert path.name in found
        before = set((out / "_work/steps").rglob("*"))
        with pytest.raises(tg.StoreError):
            call(out=out)
        assert set((out / "_work/steps").rglob("*")) == before
        away.rename(path)
        assert call(out=out) == expected


def test_other_input_is_refused_and_the_result_stays(name, call, expected, tmp_path):
    out = tmp_path / "undisturbed"
    other = CALLS[name](Inputs(tmp_path, 2))
    with pytest.raises(tg.StoreError, match=r"has changed|holds a job with"):
        other(out=out)
    assert call.contents(tg.load(out)) == expected
    assert other(out=out, overwrite=True) == other(out=tmp_path / "fresh") != expected


@pytest.mark.sweep
def test_input_that_changes_at_any_step_is_never_mixed_in(name, inputs, call, expected, tmp_path):
    for number in itertools.count() if inputs.files else ():
        out = tmp_path / f"step {number}"
        with at_step(number, lambda: CALLS[name](Inputs(tmp_path, 2))) as reached, suppress(tg.StoreError):
            call(out=out)
            assert not reached
        if not reached:
            break
        # With the old files back, whatever was stored meanwhile is used.
        assert CALLS[name](Inputs(tmp_path))(out=out) == expected


def test_a_refused_overwrite_keeps_the_old_result(name, call, expected, tmp_path):
    out = tmp_path / "undisturbed"
    with pytest.raises(tg.InputError):
        CALLS[name](Inputs(tmp_path, Inputs.SPOILT))(out=out, overwrite=True)
    assert call.contents(tg.load(out)) == expected
    assert tg.Job(out).verify() == []
    assert CALLS[name](Inputs(tmp_path))(out=out) == expected
    assert tg.Job(out).status().state == "done"


@pytest.mark.sweep
def test_an_interrupted_overwrite_keeps_the_old_result_until_it_ends(name, call, expected, tmp_path):
    out, other = tmp_path / "undisturbed", CALLS[name](Inputs(tmp_path, 2))
    new, seen = other(out=tmp_path / "fresh"), []
    for number in itertools.count():
        with at_write(number), suppress(KeyboardInterrupt):
            other(out=out, overwrite=True)
        # An ingested store is read by its paths, so not while they are being moved.
        with suppress(tg.StoreError if name == "ingest" else ()):
            seen.append(call.contents(tg.load(out)))
        if seen[-1] != expected:
            break
    assert seen[-1] == new == other(out=out)
    assert len(seen) > 3
    assert tg.Job(out).verify() == []
