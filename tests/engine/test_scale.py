"""What a job is said to take holds, and what is planned does not grow where it need not."""

import json
import pickle
import tracemalloc
import weakref
from dataclasses import replace
from functools import partial

import dask
import numpy as np
import pytest
import zarr
from scipy import sparse

import tallgrass as tg
from tallgrass.cli.main import main
from tallgrass.engine.executors import executor
from tallgrass.engine.jobs.forecast import forecast
from tallgrass.engine.run import unstored_run
from tallgrass.engine.steps.step import Steps, blocks_of, items_of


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
def test_a_job_stays_within_its_forecast(function, arguments, options, inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(inputs)
    expected = forecast(function._operation.call(*arguments, out=tmp_path / "job", **options))
    assert not any(tmp_path.iterdir())
    function(*arguments, out=tmp_path / "warm", **options)  # Imports are no task's memory.
    peaks, passes, call, over = [], [], executor.in_task, Steps.begin

    def measured(*task):
        tracemalloc.start()
        try:
            return call(*task)
        finally:
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()

    monkeypatch.setattr(executor, "in_task", measured)

    def begin(steps, name, plan=None, table=None):
        passes.extend([name] * (table is not None))
        return over(steps, name, plan, table)

    monkeypatch.setattr(Steps, "begin", begin)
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


def test_a_graph_holds_its_operand_once_and_a_task_for_many_blocks(tmp_path):
    class Planned(Exception):
        pass

    class Planner(executor.Threads):
        def compute(self, graph, wanted, watch):
            raise Planned(len(graph.tasks), len(pickle.dumps(graph.tasks)))

    table = tg.read(
        zarr.create_array(
            tmp_path / "a", shape=(10**9, 40), chunks=(200_000, 40), dtype="f8", compressors=None
        )
    )
    sizes = []
    for operand in (np.zeros(1), np.zeros(10**5)):
        with pytest.raises(Planned) as planned:
            unstored_run(Planner()).fold("multiply", blocks_of(table), partial(np.dot, operand), np.add)
        sizes.append(planned.value.args)
    assert sizes[0][0] == sizes[1][0] < table.blocks / 10
    assert sizes[1][1] - sizes[0][1] < 1.01 * operand.nbytes


def test_a_fold_of_large_values_holds_few_and_has_the_same_bits(one_thread):
    alive, most = weakref.WeakValueDictionary(), []

    def counted(value):
        alive[id(value)] = value
        most.append(len(alive))
        return value

    def folded(items):
        most.clear()
        value = unstored_run(executor.Threads()).fold(
            "add",
            items,
            lambda at: counted(np.random.default_rng(at).random(50)),
            lambda a, b: counted(a + b),
        )
        return value.tolist(), max(most)

    plain, lean = folded(items := items_of(range(64))), folded(replace(items, of_large_values=True))
    assert lean[0] == plain[0]
    # One for each of the tree's three levels, the newest, and their sum.
    assert lean[1] <= 5 < 10 <= plain[1]
