"""`fold`, `map` and `operation`, as their users see them."""

import collections
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal
from parts.processes import eventually
from scipy import sparse

import tallgrass as tg
from tallgrass.cluster.local import local_cluster
from tallgrass.store.local import LocalFolder
from tallgrass.store.stored_array import StoredArray

X = np.random.default_rng(0).normal(size=(300_000, 4))
FRAME = pd.DataFrame(
    {"kind": ["a", "b", None, "a"], "id": [2**60 + 1, 2, 3, 4], "x": [1.0, 2.0, 3.0, np.nan]},
)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "job"


class Log:
    """Notes items in a file, from any process."""

    def __init__(self, folder):
        self.path = folder / "log"
        self.path.touch()

    def __call__(self, item):
        with self.path.open("a") as file:
            file.write(f"{item}\n")
        return item

    def taken(self):
        items = sorted(map(int, self.path.read_text().split()))
        self.path.write_text("")
        return items


def test_a_fold_sees_every_row_once_and_in_order(two_workers, out):
    data = np.arange(len(X))
    for job in ({}, {"client": two_workers, "out": out}):
        blocks = tg.fold(np.column_stack([data, X]), lambda block: [block[:, 0]], **job)
        assert len(blocks) > 4
        assert_array_equal(np.concatenate(blocks), data)


def test_a_leaf_and_a_merge_may_change_their_arguments():
    data, zero = X.copy(), np.zeros(4)

    def leaf(block):
        block *= 2
        return block.sum(axis=0), zero

    def merge(one, other):
        one[0][...] += other[0]
        one[1][...] += 1
        return one

    assert_allclose(tg.fold(data, leaf, merge)[0], 2 * X.sum(axis=0))
    assert_array_equal(data, X)
    assert not zero.any()


def test_a_merge_is_given_the_layout_that_a_resumed_job_would_give_it():
    """BLAS rounds by the layout, and a view comes back from a checkpoint or a worker in another."""
    are_contiguous = []

    def merge(one, other):
        are_contiguous.extend([one.flags.forc, other.flags.forc])
        return np.asfortranarray(np.linalg.qr(np.vstack([one, other]), "complete").R)[:4]

    r = tg.fold(X, lambda block: np.linalg.qr(block, "r"), merge)
    assert_allclose(r.T @ r, X.T @ X, atol=1e-6)
    assert set(are_contiguous) == {True}


def test_sparse_data_comes_as_csr():
    matrix = sparse.random_array((500, 40), density=0.1, rng=0)
    gram = tg.fold(matrix, lambda block: block.T @ block if block.format == "csr" else None)
    assert_allclose(gram.toarray(), (matrix.T @ matrix).toarray())


def test_a_block_whose_rows_are_all_dropped_is_passed_over():
    holed = np.where(np.arange(len(X))[:, None] < 200_000, np.nan, X)
    assert tg.fold(tg.read(holed, missing="drop"), np.max, max) == X[200_000:].max()
    with pytest.raises(tg.InputError, match=r"row \d+, column 0: the value is missing"):
        tg.fold(holed, np.max, max)
    with pytest.raises(tg.InputError, match="no rows left"):
        tg.fold(tg.read(holed[:9], missing="drop"), np.max, max)


@pytest.mark.parametrize("form", ["frame", "dask", "csv", "parquet", "ingested"])
def test_frames_keep_text_long_ids_and_missing_values(form, tmp_path, out):
    FRAME.to_csv(tmp_path / "a.csv", index=False)
    FRAME.to_parquet(tmp_path / "a.parquet")
    data = {"frame": FRAME, "dask": dd.from_pandas(FRAME, npartitions=2)}.get(form, tmp_path / f"a.{form}")
    expected = FRAME
    if form == "ingested":
        data, expected = tg.ingest(FRAME[:3], data), FRAME[:3]

    def whole(data, **job):
        frame = tg.fold(data, lambda block: block, lambda *two: pd.concat(two), frames=True, **job)
        return frame.astype(object).where(frame.notna(), None).to_dict()

    assert whole(data, out=out) == expected.astype(object).where(expected.notna(), None).to_dict()
    kept = {"x": {0: 1, 1: 2, 2: 3}, "kind": {0: "a", 1: "b", 2: None}}
    assert whole(tg.read(data, ["x", "kind"], "drop")) == kept


def test_a_map_keeps_the_order_and_gives_each_item_its_own_numbers(two_workers, out):
    def draw(item, rng):
        return item, rng.random()

    runs = tg.map(draw, range(3000), seed=1, client=two_workers, out=out)
    assert [item for item, _ in runs] == list(range(3000))
    assert len({number for _, number in runs}) == len(runs) == 3000
    assert runs[-1] == runs[2999] == tg.load(out)[2999]
    assert runs[:10] == list(tg.map(draw, iter(range(10)), seed=1)) != list(tg.map(draw, range(10), seed=2))
    with pytest.raises(IndexError):
        runs[3000]
    assert list(tg.map(abs, [], out=out.with_name("empty"))) == []


@pytest.mark.slow
def test_a_hundred_thousand_items_take_few_files_and_few_tasks(out, monkeypatch):
    writes, write = [], LocalFolder.write
    monkeypatch.setattr(LocalFolder, "write", lambda *each, **more: writes.append(1) or write(*each, **more))
    assert sum(tg.map(abs, range(100_000), out=out)) == 99_999 * 50_000
    assert len(writes) < 200
    assert sum(path.is_file() for path in out.rglob("*")) < 30


def test_slow_items_run_side_by_side(two_workers, tmp_path):
    def meet(item):
        (tmp_path / str(item)).touch()
        eventually((tmp_path / str(1 - item)).exists)
        return os.getpid()

    assert len(set(tg.map(meet, [0, 1], client=two_workers))) == 2


def test_large_values_are_read_one_at_a_time(out, monkeypatch):
    tg.map(lambda item: np.full(600_000, item), range(8), out=out)
    runs, reads, read = tg.load(out), [], StoredArray.read_chunk
    monkeypatch.setattr(StoredArray, "read_chunk", lambda *each: reads.append(1) or read(*each))
    assert_array_equal(runs[5], np.full(600_000, 5))
    assert len(reads) <= 2 < len(list((out / "entries/c").iterdir()))


@pytest.mark.parametrize("errors", ["raise", "keep"])
def test_a_bad_item_costs_the_others_nothing(errors, out, tmp_path, two_workers):
    log = Log(tmp_path)

    def inverse(item):
        return 1 / (log(item) % 20 or (tmp_path / "mended").exists())

    def run(count):
        return tg.map(inverse, range(1, count), errors=errors, out=out, client=two_workers)

    if errors == "raise":
        with pytest.raises(ZeroDivisionError, match=r"item 19. Of the 49 items, 2 failed"):
            run(50)
    else:
        first = run(50)
        assert (first[19], list(first.failures)) == (None, [19, 39])
        assert "in inverse" in first.failures[19]
        assert tg.load(out).failures == first.failures
        assert first.to_frame().error.dropna().to_dict() == dict.fromkeys(
            [19, 39], "ZeroDivisionError: division by zero"
        )
    assert log.taken() == list(range(1, 50))
    (tmp_path / "mended").touch()
    assert list(run(52)) == [1 / (item % 20 or 1) for item in range(1, 52)]
    assert log.taken() == [20, 40, 50, 51]
    assert (run(52).failures, log.taken()) == ({}, [])
    if errors == "keep":
        assert (first[0], first[19]) == (1, None)


def test_an_item_is_tried_again_with_the_same_numbers():
    tries = collections.defaultdict(list)

    def flaky(item, rng):
        tries[item].append(rng.random())
        return tries[item][2]

    runs = tg.map(flaky, [0], seed=0, retries=2)
    assert tries[0] == [runs[0]] * 3
    assert "IndexError" in tg.map(flaky, [1], seed=0, retries=1, errors="keep").failures[0]


@pytest.mark.slow
def test_an_item_that_kills_its_worker_fails_alone(out):
    with local_cluster(2) as client:
        runs = tg.map(
            lambda item: os._exit(1) if item == 70 else item,
            range(100),
            errors="keep",
            out=out,
            client=client,
        )
    assert list(runs) == [None if item == 70 else item for item in range(100)]
    assert "died" in runs.failures[70]


def test_other_items_are_refused_but_a_failed_one_may_be_corrected(out):
    tg.map(float, ["1", "two", "3"], errors="keep", out=out)
    for items, message in [(["9", "2", "3"], "Item 0 is not"), (["1", "2"], "items=3, not 2")]:
        with pytest.raises(tg.StoreError, match=message):
            tg.map(float, items, out=out)
    assert list(tg.map(float, ["1", "2", "3"], out=out)) == [1, 2, 3]
    with pytest.raises(ValueError, match="two"):
        tg.map(float, ["1", "two"], out=out.with_name("unfinished"))
    with pytest.raises(tg.StoreError, match="Item 0 is not"):
        tg.map(float, ["9", "2"], out=out.with_name("unfinished"))


def test_damaged_values_are_computed_again_and_no_others(out, tmp_path):
    log = Log(tmp_path)

    def run():
        return tg.map(lambda item: np.full(300_000, log(item)), range(12), out=out)

    run()
    log.taken()
    (out / "entries/c/2").write_bytes(b"damaged")
    assert [values[0] for values in run()] == list(range(12))
    assert 0 < len(log.taken()) <= 3


@dataclass
class Setting:
    rate: float
    api_key: str = "hunter2"


def test_a_sweep_is_a_frame_and_a_file_without_credentials(out, tmp_path):
    runs = tg.map(lambda each: {"loss": each.rate**2, "coef": np.ones(2)}, [Setting(1), Setting(2)], out=out)
    assert runs.to_frame()[["rate", "loss"]].to_dict("list") == {"rate": [1, 2], "loss": [1, 4]}
    assert tg.map(abs, [-1, -2]).to_frame().to_dict("list") == {"item": [-1, -2], "value": [1, 2]}
    tg.export(out, tmp_path / "sweep.csv")
    assert list(pd.read_csv(tmp_path / "sweep.csv")) == ["rate", "api_key", "loss", "coef_0", "coef_1"]

    @tg.operation
    def fetch(run, url, token, settings):
        return 1

    fetch("https://me:hunter2@host/a", "hunter2", {"password": "hunter2"}, out=tmp_path / "fetch")
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@tg.operation(grows=("max_iter", "draws"))
def newton(
    run: tg.Run, x: tg.Table, y: "tg.Table | None" = None, max_iter=2, draws=2, *, seed=0, **more
) -> dict:
    def advance(root):
        run.report(root=root)
        return (root + run.fold("size", x, len) / root) / 2

    root = run.loop("newton", 1.0, advance, limit=max_iter)
    return {
        "root": root,
        "grid": np.array(run.map("grid", lambda at: at * root, np.linspace(0, 1, draws))),
        "noise": run.rng("noise", -1).random(),
        "y": y and run.fold("y", y[["x"]], lambda frame: frame.x.sum(), frames=True),
        **more,
    }


def test_an_operation_takes_any_data_and_grows_to_the_bits_of_a_fresh_run(out, tmp_path):
    FRAME.to_csv(path := tmp_path / "a.csv", index=False)
    newton(X[:9], path, out=out, note="a")
    for sizes in ({"max_iter": 7}, {"max_iter": 7, "draws": 5}):
        grown = newton(X[:9], path, out=out, note="a", **sizes)
        assert repr(grown) == repr(newton(X[:9], FRAME, note="a", **sizes)) == repr(tg.load(out))
    assert (grown["root"], grown["y"], grown["grid"].tolist()) == (3, 6, [0, 0.75, 1.5, 2.25, 3])
    assert newton(X[:9], seed=1)["noise"] != grown["noise"]
    with pytest.raises(tg.StoreError, match=r'"a"}, not {"note": "b"'):
        newton(X[:9], path, 7, 5, out=out, note="b")
    with pytest.warns(UserWarning, match="_work"):
        assert_array_equal(
            xarray.open_datatree(out, engine="zarr", consolidated=False)["value/grid"], grown["grid"]
        )


def test_a_step_that_depends_on_what_grows_is_computed_again(out):
    @tg.operation(grows="steps")
    def anneal(run, steps):
        return run.loop("cool", 0, lambda total: total + 1 / steps, limit=steps)

    for version in (None, "1"):
        assert [anneal(steps, out=out / str(version), version=version) for steps in (2, 4)] == [1, 1]


def test_no_limit_does_not_grow_to_a_limit(out):
    @tg.operation(grows="steps")
    def count(run, steps=None):
        return run.loop("count", 0, lambda total: total + 1, limit=steps or 9)

    assert count(out=out) == 9
    with pytest.raises(tg.StoreError, match="steps=null, not 2"):
        count(2, out=out)


def test_a_job_inside_a_task_runs_there(one_worker):
    runs = tg.map(lambda k: tg.pca(X[:50], k).explained_variance, [1, 2], client=one_worker)
    assert_array_equal(runs[1], tg.pca(X[:50], 2).explained_variance)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tg.operation(lambda data: 0)(X), "positional argument"),
        (lambda: tg.operation(lambda: 0), "must be the run"),
        (lambda: tg.operation(lambda run, out: 0), '"out" is a keyword of every job'),
        (lambda: tg.operation(grows=["n"])(lambda run: 0), 'grows names "n"'),
        (lambda: tg.operation(lambda run: run.fold(X, len, len))(), "begins with its name"),
        (lambda: tg.fold(X, 3), "leaf must be a function"),
        (lambda: tg.map(abs, {1, 2}), "in an order"),
        (lambda: tg.map(abs, FRAME), "to_dict"),
        (lambda: tg.map(abs, range(10**12)), "the limit"),
        (lambda: tg.map(abs, [1], errors="ignore"), "errors must be"),
        (lambda: tg.map(abs, [1], retries=-1), "retries must be"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises((tg.InputError, TypeError), match=message):
        call()


def test_importing_everything_leaves_the_builtin_map():
    names = {}
    exec("from tallgrass import *", names)
    assert "fold" in names
    assert "map" not in names


MODULE = """
from dataclasses import dataclass
import tallgrass as tg

@dataclass
class Total:
    value: float

def leaf(block):
    return Total(block.sum() * {factor})

def merge(one, other):
    return Total(one.value + other.value)

@tg.operation
def total(run, data: tg.Table):
    return run.fold("sum", data, leaf, merge)
"""
SCRIPT = """
import sys, numpy as np, tallgrass as tg, own_module as own
job = {"client": sys.argv[1], "overwrite": True}
found = [
    own.total(np.ones(3), out="called", **job),
    tg.submit(own.total, np.ones(3), out="submitted", **job).result(60),
    tg.map(own.leaf, [np.ones(3)], client=sys.argv[1])[0],
]
print(*(each.value for each in found if type(each) is own.Total))
"""


@pytest.mark.slow
def test_a_module_reaches_workers_that_lack_it_or_have_an_older_edit(one_worker, tmp_path):
    def printed(factor):
        (tmp_path / "own_module.py").write_text(MODULE.format(factor=factor))
        command = [sys.executable, "-B", "-c", SCRIPT, one_worker.scheduler.address]
        return subprocess.run(
            command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True
        ).stdout.split()

    assert printed(2) == ["6.0"] * 3
    one_worker.run(lambda: sys.path.append(str(tmp_path)) or (__import__("own_module") and None))
    assert printed(30) == ["90.0"] * 3


def test_a_notebook_runs_its_cells_again(out, tmp_path):
    cells = [
        "import numpy as np, tallgrass as tg\nfrom dataclasses import dataclass",
        "calls, scale = [], 2",
        "@dataclass\nclass Sum:\n    value: float",
        "@tg.operation\ndef total(run, data: tg.Table):\n    calls.append(1)\n"
        "    return Sum(run.fold('sum', data, lambda block: np.sum(block) * scale))",
        f"found = total(np.ones(3), out={str(out)!r})\nassert found == Sum(6)",
    ]
    script = f"""
from IPython.core.interactiveshell import InteractiveShell
shell, cells = InteractiveShell(), {cells!r}
for at in (0, 1, 2, 3, 4, 4, 2, 3, 4):
    shell.run_cell(cells[at], store_history=True).raise_error()
assert shell.user_ns["calls"] == [1]
shell.run_cell("scale = 3")
assert '"scale"' in str(shell.run_cell(cells[4]).error_in_exec)
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"IPYTHONDIR": str(tmp_path)})


@pytest.mark.slow
def test_public_names_have_real_types(tmp_path):
    names = [name for name in dir(tg) if name != "bounds"]
    lines = ["import tallgrass as tg", *(f"reveal_type(tg.{name})" for name in names)]
    lines += ['reveal_type(tg.pca("a.npy", 2, out="b").components)', 'tg.pca("a.npy", kk=2)', "tg.pcaa"]
    (tmp_path / "user.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", str(tmp_path / "user.py")]
    printed = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True).stdout
    *revealed, components = [line for line in printed.splitlines() if "Revealed type" in line]
    assert len(revealed) == len(names)
    assert not [line for line in revealed if line.endswith('"Any"')]
    assert "numpy.ndarray" in components
    assert ('"kk"' in printed, '"pcaa"' in printed) == (True, True)
