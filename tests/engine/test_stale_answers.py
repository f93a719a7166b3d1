"""What a job depends on beside its code and its tables: files, the environment, packages and other jobs."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import dask
import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from numpy.testing import assert_allclose
from parts.interrupts import at_step

import tallgrass as tg
from tallgrass.cli.main import main

pytestmark = pytest.mark.filterwarnings("error::tallgrass.errors.ResumeWarning")
ran = []


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ran.clear()


def write_hdf5(path, value):
    with h5py.File(path, "w") as file:
        file["x"] = value


def read_hdf5(path):
    with h5py.File(path) as file:
        return int(file["x"][()])


def write_parts(path, value):
    Path(path).mkdir(exist_ok=True)
    pd.DataFrame({"x": [value]}).to_parquet(Path(path, "part.parquet"))


FORMATS = {
    "txt": (lambda path, value: Path(path).write_text(str(value)), lambda path: int(Path(path).read_text())),
    "h5": (write_hdf5, read_hdf5),
    "zarr": (
        lambda path, value: zarr.create_array(path, data=np.array([value]), overwrite=True),
        lambda path: int(zarr.open_array(path, mode="r")[0]),
    ),
    "parts": (write_parts, lambda path: int(pd.read_parquet(path).x[0])),
}


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    "form", [str, Path, lambda path: {"input": path, "k": 1}], ids=["str", "Path", "dict"]
)
@pytest.mark.parametrize("version", [None, "1"])
def test_only_the_item_whose_file_has_changed_runs_again(suffix, form, version):
    write, read = FORMATS[suffix]
    paths = [f"{at}.{suffix}" for at in (1, 2, 3)]

    def load(item):
        ran.append(item)
        return read(item["input"] if isinstance(item, dict) else item)

    def run():
        ran.clear()
        return list(tg.map(load, list(map(form, paths)), out="job", version=version))

    for value, path in enumerate(paths, 1):
        write(path, value)
    assert run() == [1, 2, 3]
    assert (run(), ran) == ([1, 2, 3], [])
    write(paths[2], 300)
    assert (run(), ran) == ([1, 2, 300], [form(paths[2])])
    assert (run(), ran, list(tg.load("job"))) == ([1, 2, 300], [], [1, 2, 300])


def test_an_item_with_no_suffix_follows_its_file():
    for value in (1, 2):
        write_hdf5("first", value)
        assert list(tg.map(read_hdf5, ["first"], out="job")) == [value]


@pytest.mark.parametrize("parent", ["/dev/shm", "_work"])
def test_a_file_counts_in_a_folder_that_is_named_like_the_systems_or_ours(parent):
    if parent == "_work":
        Path(parent).mkdir()
    elif not os.access(parent, os.W_OK):
        pytest.skip(f"this machine has no {parent}")
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        for value in (1, 2):
            (path := Path(folder, "a.txt")).write_text(str(value))
            assert list(tg.map(factor_in, [path], out="job")) == [value]


def test_an_unfinished_map_runs_an_item_again_whose_file_has_changed(two_workers, tmp_path):
    paths = [tmp_path / f"{at}.txt" for at in range(3)]
    for path, text in zip(paths, ["1", "2", "broken"], strict=True):
        path.write_text(text)
    job = {"out": tmp_path / "job", "client": two_workers}
    with pytest.raises(ValueError, match="broken"):
        tg.map(lambda path: int(path.read_text()), paths, **job)
    paths[0].write_text("10")
    paths[2].write_text("3")
    assert list(tg.map(lambda path: int(path.read_text()), paths, **job)) == [10, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".txt", ""])
def test_items_on_s3_follow_their_objects(suffix, s3, s3_server):
    def load(url):
        import fsspec

        ran.append(url)
        return int(fsspec.filesystem("s3").cat_file(url))

    urls = [f"{s3}/{at}{suffix}" for at in range(2)]
    s3_server.files.pipe(dict.fromkeys(urls, b"1"))
    assert list(tg.map(load, urls, out="job")) == [1, 1]
    s3_server.files.pipe_file(urls[1], b"2")
    assert (list(tg.map(load, urls, out="job")), ran[2:]) == ([1, 2], urls[1:])


@pytest.mark.parametrize("existed", [False, True])
def test_what_a_job_writes_is_no_change(existed):
    def convert(item):
        ran.append(item)
        Path(item).write_text(str(len(Path("scratch.txt").read_text())))
        with Path("log.txt").open("a") as log:
            log.write(item)
        subprocess.run(f"echo {item} > simulated.txt", shell=True, check=True)
        return Path("simulated.txt").read_text().strip()

    Path("scratch.txt").write_text("abc")
    items = ["a.out", "b.out", "c.out"]
    for name in [*items, "log.txt", "simulated.txt"] if existed else ():
        Path(name).write_text("old")
    for count in (1, 2, 2, 3):
        with dask.config.set(num_workers=1):
            assert list(tg.map(convert, items[:count], out="job")) == items[:count]
    assert ran == items


def factor_in(name):
    return float(Path(name).read_text())


# Each reads a factor that `change` sets.
READERS = {
    "a literal path": lambda: factor_in("factor.txt"),
    "a computed path": lambda: factor_in("fac" + str(Path("tor")) + ".txt"),
    "a library's reader": lambda: float(np.loadtxt("".join(["factor", ".txt"]))),
    "a C library by a literal path": lambda: read_hdf5("factor.h5"),
    "a glob": lambda: len(list(Path("parts").glob("*.txt"))),
    "a listing": lambda: len(os.listdir("parts")),  # noqa: PTH208
    "os.environ": lambda: float(os.environ["FACTOR"]),
    "os.getenv": lambda: float(os.getenv("FACTOR", "1")),
}


@pytest.fixture
def change(monkeypatch):
    def change(factor):
        Path("factor.txt").write_text(str(factor))
        write_hdf5("factor.h5", factor)
        shutil.rmtree("parts", ignore_errors=True)
        Path("parts").mkdir()
        for at in range(factor):
            Path("parts", f"{at}.txt").touch()
        monkeypatch.setenv("FACTOR", str(factor))

    return change


def operations(read):
    @tg.operation
    def in_body(run):
        return run.fold("sum", np.ones(3), np.sum) * read()

    return {
        "map": lambda **job: sum(tg.map(lambda x: x * read(), [1, 2], **job)),
        "fold": lambda **job: tg.fold(np.ones(3), lambda block: block.sum() * read(), **job),
        "body": in_body,
        "table": lambda **job: tg.describe(tg.read(np.full(4, 3.0)).map(lambda b: b * read()), **job).mean[0],
    }


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("name", operations(None))
def test_a_job_is_refused_once_what_its_code_reads_has_changed(name, reader, change):
    job = operations(READERS[reader])[name]
    change(2)
    assert job(out="job") == job(out="job") == 6
    change(3)
    with pytest.raises(tg.StoreError, match=r"(factor\.|parts|FACTOR).*version="):
        job(out="job")
    assert job(out="job", version="1") == 6
    assert job(out="job", overwrite=True) == job(out="job") == 9


def test_a_file_that_is_read_on_a_worker_counts_for_an_unfinished_job(two_workers, tmp_path):
    @tg.operation
    def twice(run):
        return [run.map(name, lambda at: factor_in(f"{tmp_path}/{at}.txt"), [0]) for name in "ab"]

    (tmp_path / "0.txt").write_text("2")
    with at_step(1), pytest.raises(KeyboardInterrupt):
        twice(out="job", client=two_workers)
    (tmp_path / "0.txt").write_text("3")
    with pytest.raises(tg.StoreError, match=r"0\.txt, which has changed"):
        twice(out="job", client=two_workers)
    (tmp_path / "0.txt").write_text("2")
    assert twice(out="job", client=two_workers) == [[2], [2]]


def test_a_file_that_changes_during_a_job_is_never_mixed_in():
    @tg.operation
    def twice(run):
        return [run.map(name, lambda at: factor_in(f"{at}.txt"), [0]) for name in "ab"]

    Path("0.txt").write_text("2")
    edit = lambda: os.spawnlp(os.P_WAIT, "sh", "sh", "-c", "echo 3 > 0.txt")  # noqa: E731
    with at_step(1, edit), pytest.raises(tg.StoreError, match="changed while the job was reading it"):
        twice(out="job")
    Path("0.txt").write_text("2")
    assert twice(out="job") == [[2], [2]]


def elsewhere(action):
    """As someone else would do it."""
    thread = threading.Thread(target=action)
    thread.start()
    thread.join()


@pytest.mark.parametrize("edit", [lambda path: path.write_text("3"), Path.unlink], ids=["edit", "removal"])
def test_a_file_that_changes_during_the_only_task_that_reads_it_is_refused(edit):
    def load(at):
        value = factor_in(f"{at}.txt")
        elsewhere(lambda: edit(Path(f"{at}.txt")))
        return value

    Path("0.txt").write_text("2")
    time.sleep(0.05)
    with pytest.raises(tg.StoreError, match=r"0\.txt changed while the job was reading it"):
        tg.map(load, [0], out="job")


def test_temporary_files_of_a_c_library_are_no_change():
    def convert(value):
        with tempfile.TemporaryDirectory() as folder:
            write_hdf5(f"{folder}/a.h5", value)
            return [len(path.read_bytes()) > 0 for path in Path(folder).glob("*.h5")]

    for count in (1, 2):
        assert list(tg.map(convert, range(count), out="job")) == [[True]] * count


def rewrite(path):
    path.write_text(str(value := 2 * int(path.read_text())))
    return value


def update_in_place(path):
    with path.open("r+") as file:
        value = 2 * int(file.read())
        file.seek(0)
        file.write(str(value))
    return value


def consume(path):
    value = 2 * int(path.read_text())
    path.unlink()
    return value


def write_beside(path):
    value = sum(2 * int(each.read_text()) for each in path.parent.glob("*.txt"))
    path.with_name("sum.txt").write_text(str(value))
    return value


@pytest.mark.parametrize("use", [rewrite, update_in_place, consume, write_beside])
def test_an_input_that_the_job_also_writes_counts_as_it_was_left(use):
    def run():
        return list(tg.map(lambda at: use(Path(f"{at}.txt")), [0], out="job"))

    Path("0.txt").write_text("2")
    time.sleep(0.05)
    assert run() == run() == [4]
    Path("1.txt" if use is write_beside else "0.txt").write_text("50")
    with pytest.raises(tg.StoreError, match=r"txt, which has changed"):
        run()


def test_an_unfinished_job_follows_an_input_that_it_also_writes():
    @tg.operation
    def twice(run):
        return [run.map(name, lambda at: rewrite(Path(f"{at}.txt")), [0]) for name in "ab"]

    Path("0.txt").write_text("2")
    with at_step(1), pytest.raises(KeyboardInterrupt):
        twice(out="job")
    Path("0.txt").write_text("50")
    with pytest.raises(tg.StoreError, match=r"0\.txt, which has changed"):
        twice(out="job")
    Path("0.txt").write_text("4")
    assert twice(out="job") == [[4], [8]]


def test_a_cache_that_the_job_made_may_be_removed():
    def load(at):
        if not (cache := Path("cache" + ".txt")).exists():
            cache.write_text("2")
        return at * factor_in(cache)

    assert list(tg.map(load, range(3), out="job")) == [0, 2, 4]
    Path("cache.txt").unlink()
    assert list(tg.map(load, range(3), out="job")) == [0, 2, 4]


def test_the_file_of_a_failed_item_may_be_corrected():
    def load(at):
        ran.append(at)
        return factor_in(f"{at}.txt")

    for at, text in enumerate(["1", "broken"]):
        Path(f"{at}.txt").write_text(text)
    assert list(tg.map(load, range(2), errors="keep", out="job")) == [1, None]
    Path("1.txt").write_text("2")
    assert (list(tg.map(load, range(2), out="job")), ran[2:]) == ([1, 2], [1])


def test_a_version_never_excuses_a_file_among_the_arguments():
    @tg.operation
    def load(run, settings):
        return read_hdf5(settings["path"])

    write_hdf5("a.h5", 1)
    assert load({"path": "a.h5"}, out="job", version="1") == 1
    write_hdf5("a.h5", 2)
    with pytest.raises(tg.StoreError, match=r"a\.h5, which has changed"):
        load({"path": "a.h5"}, out="job", version="1")


def test_a_worker_with_another_environment_is_refused(one_worker, monkeypatch):
    monkeypatch.setenv("FACTOR", "2")
    with pytest.raises(tg.JobError, match="no value of FACTOR"):
        tg.map(lambda x: x * float(os.getenv("FACTOR", "1")), [1], client=one_worker)


def test_an_argument_that_is_gained_under_a_version_is_refused():
    assert tg.operation(lambda run, x: x)(1, out="job", version="1") == 1
    with pytest.raises(tg.StoreError, match="scale=null, not 10"):
        tg.operation(lambda run, x, scale=10: x * scale)(1, out="job", version="1")


PACKAGE = """
class {name}:
    def __init__(self, value):
        self.value = value

def scale(x):
    return x * {factor}
"""
SCRIPT = """
import sys, tallgrass as tg, installed
thing = getattr(installed, sys.argv[1])(int(sys.argv[2]))
version = sys.argv[3] if sys.argv[3:] else None
try:
    print(*tg.map(lambda x: installed.scale(x) * thing.value, [1], out="job", version=version))
except tg.StoreError as error:
    print(error)
"""


def install(version, factor, name):
    """As `pip install --target` does."""
    shutil.rmtree("target", ignore_errors=True)
    (info := Path(f"target/some_name-{version}.dist-info")).mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: some-name\nVersion: {version}\n")
    (info / "RECORD").write_text("installed.py,,\n")
    Path("target/installed.py").write_text(PACKAGE.format(name=name, factor=factor))


def run_script(*words):
    command = [sys.executable, "-B", "-c", SCRIPT, *map(str, words)]
    path = os.pathsep.join(["target", os.environ.get("PYTHONPATH", "")]).strip(os.pathsep)
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("name", ["InitialCondition", "Block"])
def test_an_installed_package_counts_with_its_version_and_its_objects_with_their_values(name):
    install("1.0", 2, name)
    assert run_script(name, 1) == "2"
    assert 'has changed since, in "thing"' in run_script(name, 100)
    install("2.0", 3, name)
    assert "ran under installed 1.0" in run_script(name, 1)
    assert run_script(name, 1, "1") == "2"


@pytest.mark.parametrize("rows", [100, 1_000_000])
@pytest.mark.parametrize("is_linked", [False, True])
def test_other_numbers_of_the_same_size_and_time_are_refused(rows, is_linked):
    for name, value in (("a.npy", 1.0), ("b.npy", 2.0)):
        np.save(name, np.full(rows, value))
    shutil.copystat("a.npy", "b.npy")

    def point_at(name):
        Path("x.npy").unlink(missing_ok=True)
        Path("x.npy").symlink_to(name) if is_linked else shutil.copy2(name, "x.npy")

    point_at("a.npy")
    assert tg.describe("x.npy", out="job").mean == 1
    point_at("b.npy")
    with pytest.raises(tg.StoreError, match="input has changed"):
        tg.describe("x.npy", out="job")
    point_at("a.npy")
    assert tg.describe("x.npy", out="job").mean == 1


def test_a_frame_in_another_zone_or_with_another_order_of_categories_is_refused():
    times = pd.date_range("2024-01-01", periods=24, freq="h", tz="UTC")
    frame = pd.DataFrame({"t": times, "y": np.arange(24.0) ** 2, "g": pd.Categorical(list("abc") * 8)})
    for at, other in enumerate(
        [
            frame.assign(t=frame.t.dt.tz_convert("Asia/Tokyo")),
            frame.assign(g=frame.g.cat.reorder_categories(list("cba"))),
        ]
    ):
        tg.regress(frame, "y ~ g", where="hour(t) < 9", out=f"job {at}")
        with pytest.raises(tg.StoreError, match="input has changed"):
            tg.regress(other, "y ~ g", where="hour(t) < 9", out=f"job {at}")


def jax_model():
    settings = {"mean": 0.0}
    model = tg.Model.from_jax(lambda x: -((x[0] - settings["mean"]) ** 2) / 2, 1)
    return model, lambda mean: settings.update(mean=mean)


def numpyro_model():
    import numpyro

    mean = np.zeros(1)
    model = tg.Model.from_numpyro(lambda mean: numpyro.sample("x", numpyro.distributions.Normal(mean)), mean)
    return model, mean.fill


def pymc_model():
    import pymc

    with pymc.Model() as model:
        pymc.Normal("x", pymc.Data("mean", 0.0))
    return tg.Model.from_pymc(model), lambda mean: pymc.set_data({"mean": mean}, model)


@pytest.mark.filterwarnings("ignore::tallgrass.errors.ConvergenceWarning")
@pytest.mark.parametrize(
    "make", [jax_model, *(pytest.param(each, marks=pytest.mark.slow) for each in (numpyro_model, pymc_model))]
)
def test_a_model_is_sampled_as_it_is_now(make, one_thread):
    model, set_mean = make()
    assert_allclose(tg.sample(model, 16, 100, out="job").mean, 0, atol=0.3)
    set_mean(10.0)
    assert_allclose(tg.sample(model, 16, 100).mean, 10, atol=0.3)
    with pytest.raises(tg.StoreError, match="model has changed"):
        tg.sample(model, 16, 100, out="job")


def test_a_failed_verdict_passes_to_all_that_takes_the_result(one_worker, capsys):
    np.save("x.npy", np.random.default_rng(0).normal(size=(300, 2)))
    with pytest.warns(tg.ConvergenceWarning) as first:
        fit = tg.mixture("x.npy", 3, max_iter=1, keep=["labels"], out="fit")
    cause = str(first[0].message)
    for words in ("describe fit/labels --out next", "apply fit x.npy a.csv", "export fit b.csv", "wait next"):
        assert main(words.split()) == 3
        printed = capsys.readouterr()
        assert " ".join(cause.split()) in " ".join((printed.out + printed.err).split())
    assert Path("a.csv").exists() and Path("b.csv").exists()
    assert tg.Job("next").status().verdict.startswith("not converged. It rests on the job in")
    with pytest.warns(tg.ConvergenceWarning, match="rests on its model"):
        tg.apply(fit, "x.npy", "c.csv")
    job = tg.submit(tg.describe, tg.Job("next")["mean"], out="last", client=one_worker)
    with pytest.warns(tg.ConvergenceWarning, match=r"next, which did not converge.*fit, which did not"):
        job.result(60)
    with warnings.catch_warnings(action="error", category=tg.ConvergenceWarning):
        tg.submit(tg.describe, "x.npy", after="fit", out="unrelated", client=one_worker).result(60)
    assert main(["show", "last", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)
