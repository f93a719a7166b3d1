"""What a job is said to take holds, and what is planned does not grow where it need not."""

import json
import pickle
import tracemalloc
import weakref
from contextlib import contextmanager
from functools import partial

import dask
import numpy as np
import pytest
import zarr
from scipy import sparse

import tallgrass as tg
from tallgrass.cli.main import main
from tallgrass.engine.executors import threads
from tallgrass.engine.jobs.call import Call
from tallgrass.engine.jobs.estimate import estimate
from tallgrass.engine.run import Run


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("inputs"), np.random.default_rng(0)
    tall = rng.normal(size=(150_000, 20)) / np.arange(1, 21) + 50
    np.save(folder / "tall.npy", tall)
    np.save(folder / "b.npy", tall[:, 0] ** 2)
    np.save(folder / "wide.npy", rng.normal(size=(4000, 500)) / np.arange(1, 501))
    zarr.create_array(folder / "packed.zarr", data=tall, chunks=(50_000, 5))
    counts = sparse.random_array((20_000, 3000), density=0.01, rng=0) @ sparse.diags_array(
        1 / np.arange(1, 3001)
    )
    sparse.save_npz(folder / "sparse.npz", counts.tocsr())
    return folder


NORMAL = tg.Model(lambda x: -(x**2).sum(axis=1) / 2, 10, lambda x: -x)


@pytest.mark.parametrize(
    ("function", "arguments", "options"),
    [
        (tg.lstsq, ["tall.npy", "b.npy"], {"refine": True}),
        (tg.regress, ["tall.npy", "b.npy"], {"cov": "hc3", "keep": ["residuals"]}),
        (tg.pca, ["packed.zarr", 3], {"keep": ["scores"]}),
        (tg.pca, ["sparse.npz", 5], {}),
        (tg.svd, ["wide.npy", 5, "randomized"], {}),
        (tg.qr, ["wide.npy"], {"keep": ["q"]}),
        (tg.project, ["wide.npy", 200], {}),
        (tg.mixture, ["tall.npy", 1], {}),
        (tg.ingest, ["tall.npy"], {}),
        (tg.sample, [NORMAL, 1024, 200], {}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
@pytest.mark.slow
def test_a_job_stays_within_its_estimate(function, arguments, options, inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(inputs)
    expected = estimate(Call(function, function._operation.bind(*arguments, out=tmp_path / "job", **options)))
    assert not any(tmp_path.iterdir())
    function(*arguments, out=tmp_path / "warm", **options)  # Imports are no task's memory.
    peaks, passes, call, over = [], [], threads.run_node, Run.begin_step

    def measured(*task):
        tracemalloc.start()
        try:
            return call(*task)
        finally:
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()

    monkeypatch.setattr(threads, "run_node", measured)

    def begin(steps, name, plan=None, table=None):
        passes.extend([name] * (table is not None))
        return over(steps, name, plan, table)

    monkeypatch.setattr(Run, "begin_step", begin)
    with dask.config.set(num_workers=1):
        function(*arguments, out=tmp_path / "job", **options)
    assert expected.task_memory / 6 < max(peaks) < expected.task_memory
    if function not in (tg.sample, tg.ingest):
        counted = len(passes) - (function is tg.project) + expected.estimated
        assert expected.passes[0] <= counted <= expected.passes[1]
    written = sum(path.stat().st_size for path in (tmp_path / "job").rglob("*") if path.is_file())
    assert written < 2 * expected.bytes_written + 1e5


def test_a_dry_run_of_text_estimates_its_rows_and_touches_nothing(tmp_path, capsys):
    np.savetxt(tmp_path / "a.csv", np.random.default_rng(0).random((5000, 2)), header="x,y", delimiter=",")
    assert (
        main(
            [
                "regress",
                str(tmp_path / "a.csv"),
                "y ~ x",
                "--dry-run",
                "--json",
                "--out",
                str(tmp_path / "job"),
            ]
        )
        == 0
    )
    assert json.loads(capsys.readouterr().out)["rows"] == pytest.approx(5000, rel=0.02)
    assert [path.name for path in tmp_path.iterdir()] == ["a.csv"]


def test_a_step_plans_only_the_tasks_in_flight_and_shares_its_operand(tmp_path):
    class Planned(Exception):
        pass

    class Planner(threads.Threads):
        @contextmanager
        def open(self, group):
            self.shared, self.tasks = group.shared, []
            yield self

        def window(self):
            return 8

        def submit(self, tag, *call):
            self.tasks.append((tag, call))

        def wait(self):
            raise Planned

    shape, chunks = (10**9, 40), (200_000, 40)
    table = tg.read(
        zarr.create_array(tmp_path / "a", shape=shape, chunks=chunks, dtype="f8", compressors=None)
    )
    planner, operand = Planner(), np.zeros(10**5)
    with pytest.raises(Planned):
        Run(planner).fold("multiply", table, partial(np.dot, operand), np.add)
    assert [span for span, _ in planner.tasks] == [(start, start + 16) for start in range(0, 128, 16)]
    assert len(pickle.dumps(planner.tasks)) < operand.nbytes / 10 < len(pickle.dumps(planner.shared))


@pytest.mark.parametrize("size", [50, 50_000], ids=["merged by the driver", "merged by tasks"])
def test_a_fold_holds_few_values(size, one_thread):
    alive, most = weakref.WeakValueDictionary(), []

    def counted(value):
        alive[id(value)] = value
        most.append(len(alive))
        return value

    def leaf(at):
        return np.random.default_rng(at).random(size)

    total = Run(threads.Threads()).fold(
        "add", range(64), lambda at: counted(leaf(at)), lambda a, b: counted(a + b)
    )
    expected = list(map(leaf, range(64)))
    while len(expected) > 1:
        expected = [sum(expected[at : at + 4]) for at in range(0, len(expected), 4)]
    assert total.tolist() == expected[0].tolist()
    # One for each of the tree's three levels, the newest and their sum; in a task and in the driver.
    assert max(most) <= 8
