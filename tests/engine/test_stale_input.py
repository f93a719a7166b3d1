"""No answer is computed from anything but the input that its job records."""

import itertools
import shutil
import threading
import zipfile

import anndata
import dask
import dask.array as da
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray
import zarr
from engine.toy import add_up
from numpy.testing import assert_allclose
from parts.interrupts import at_step
from scipy import sparse

import tallgrass as tg
from tallgrass.store.remote import as_path

X = 100 + np.random.default_rng(0).normal(size=(64, 4))
FRAME = pd.DataFrame(X, columns=list("abcd"))

pytestmark = pytest.mark.usefixtures("one_thread")


def to_zarr(**options):
    return lambda path, x: zarr.create_array(path, data=x, overwrite=True, **{"chunks": (8, 4)} | options)


def to_hdf5(path, x):
    path.unlink(missing_ok=True)
    with h5py.File(path, "w") as file:
        file["x"] = x


def to_zip(path, x):
    with zarr.storage.ZipStore(path, mode="w") as store:
        zarr.create_array(store, data=x, chunks=(8, 4))


def to_zipped_csv(path, x):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x.csv", pd.DataFrame(x).to_csv(index=False, header=False, float_format="%.12e"))


def to_frame(method):
    return lambda path, x: getattr(pd.DataFrame(x, columns=list("abcd")), method)(path, index=False)


def to_xarray(method, **options):
    return lambda path, x: getattr(xarray.Dataset({"x": (("t", "c"), x)}), method)(path, mode="w", **options)


def to_anndata(path, x):
    anndata.AnnData(sparse.csr_matrix(x)).write_zarr(path)


def virtual(path):
    layout = h5py.VirtualLayout(X.shape, "f8")
    layout[:] = h5py.VirtualSource(path.name, "x", X.shape)
    if not (outer := path.with_name("virtual.h5")).exists():
        with h5py.File(outer, "w") as file:
            file.create_virtual_dataset("x", layout)
    return outer


def linked(path):
    if not (outer := path.with_name("linked.h5")).exists():
        with h5py.File(outer, "w") as file:
            file["x"] = h5py.ExternalLink(path.name, "x")
    return outer


def same(path):
    return path


# A file's name, how to write it, and how to give it to a job.
INPUTS = {
    "plain zarr": ("x.zarr", to_zarr(compressors=None), same),
    "compressed zarr": ("x.zarr", to_zarr(), same),
    "zarr in strips": ("x.zarr", to_zarr(chunks=(8, 2)), same),
    "sharded zarr": ("x.zarr", to_zarr(shards=(16, 4)), same),
    "zarr 2": ("x.zarr", to_zarr(zarr_format=2), same),
    "anndata": ("x.zarr", to_anndata, same),
    "npy": ("x.npy", np.save, same),
    "hdf5": ("x.h5", to_hdf5, same),
    "virtual hdf5": ("x.h5", to_hdf5, virtual),
    "linked hdf5": ("x.h5", to_hdf5, linked),
    "parquet": ("x.parquet", to_frame("to_parquet"), same),
    "csv": ("x.csv", to_frame("to_csv"), same),
    "csv in a zip": ("x.zip", to_zipped_csv, lambda path: f"zip://x.csv::file://{path}"),
    "npz": ("x.npz", lambda path, x: sparse.save_npz(path, sparse.csr_array(x)), same),
    "from_zarr": ("x.zarr", to_zarr(), lambda path: da.from_zarr(path)),
    "from_zarr inlined": ("x.zarr", to_zarr(), lambda path: da.from_zarr(path, inline_array=True) + 0),
    "zarr in a closure": ("x.zarr", to_zarr(), lambda path: by_closure(zarr.open(path, mode="r"))),
    "zip store": ("x.zip", to_zip, lambda path: zarr.open(zarr.storage.ZipStore(path), mode="r")),
    "xarray on zarr": ("x.zarr", to_xarray("to_zarr", consolidated=False), lambda path: opened(path, "zarr")),
    "xarray on netcdf": (
        "x.nc",
        to_xarray("to_netcdf", engine="h5netcdf"),
        lambda path: opened(path, "h5netcdf"),
    ),
    "h5py in dask": ("x.h5", to_hdf5, lambda path: da.from_array(h5py.File(path)["x"], chunks=(8, 4))),
    "delayed load": (
        "x.npy",
        np.save,
        lambda path: da.from_delayed(dask.delayed(np.load)(str(path)), X.shape, float),
    ),
    "read_parquet": ("x.parquet", to_frame("to_parquet"), lambda path: dd.read_parquet(path)),
    "read_parquet by arrow": (
        "x.parquet",
        to_frame("to_parquet"),
        lambda path: dd.read_parquet(str(path), filesystem="arrow"),
    ),
    "read_csv": ("x.csv", to_frame("to_csv"), lambda path: dd.read_csv(path)),
    "our lazy array": ("x.zarr", to_zarr(compressors=None), lambda path: tg.read(path).array + 0),
    "our lazy text": ("x.csv", to_frame("to_csv"), lambda path: tg.read(path).array),
}


def by_closure(array):
    def rows(block_id=None):
        return array[8 * block_id[0] : 8 * block_id[0] + 8]

    return da.map_blocks(rows, chunks=((8,) * 8, (4,)), meta=X[:0])


def opened(path, engine):
    options = {"consolidated": False} if engine == "zarr" else {}
    with xarray.open_dataset(path, engine=engine, chunks={"t": 8}, **options) as dataset:
        return dataset.x


@pytest.fixture(params=INPUTS)
def given(request, tmp_path):
    name, write, give = INPUTS[request.param]
    write(tmp_path / name, X)
    return tmp_path / name, write, give


@pytest.fixture
def out(tmp_path):
    return tmp_path / "job"


def replace(path, write, x):
    """As another program would, which has no handle open."""
    new = path.with_name(f"new{path.suffix}")
    write(new, x)
    shutil.rmtree(path) if path.is_dir() else None
    new.replace(path)


@pytest.mark.filterwarnings("error::tallgrass.errors.ResumeWarning")
def test_unchanged_input_is_known_again_and_rewritten_input_is_refused(given, out):
    path, write, give = given
    assert_allclose(add_up(give(path), out=out).sums, X.sum(axis=0))
    stored = (out / "zarr.json").read_bytes()
    add_up(give(path), out=out)
    assert (out / "zarr.json").read_bytes() == stored
    add_up(give(path), out=out.with_name("named"), version="1")
    replace(path, write, 2 * X)
    for job in [{"out": out}, {"out": out.with_name("named"), "version": "1"}]:
        with pytest.raises(tg.StoreError, match="has changed"):
            add_up(give(path), **job)


def test_input_that_is_away_for_one_step_gives_an_error_or_the_right_answer(given, out):
    path, _, give = given
    for number in range(1, 9):
        folder, away, data = out.with_name(f"job {number}"), path.with_name("away"), give(path)
        with at_step(number, lambda: path.rename(away)) as gone:  # noqa: B023
            try:
                with at_step(number + 1, lambda: away.rename(path)):  # noqa: B023
                    assert_allclose(add_up(data, 3, out=folder).sums, 3 * X.sum(axis=0))
            except tg.StoreError as error:
                assert path.name in str(error)
        if away.exists():
            away.rename(path)
        assert_allclose(add_up(give(path), 3, out=folder).sums, 3 * X.sum(axis=0))
        if not gone:
            break
    assert number > 3


@pytest.mark.parametrize(
    "kind", [name for name, (file, *_) in INPUTS.items() if file == "x.zarr" and "closure" not in name]
)
def test_a_store_whose_parent_folder_comes_and_goes_is_never_read_as_fill(kind, tmp_path):
    name, write, give = INPUTS[kind]
    here, away, stop = tmp_path / "mount", tmp_path / "away", threading.Event()
    write(here / name, X)
    table = tg.read(give(here / name))

    def flicker():
        for pause in itertools.takewhile(lambda _: not stop.is_set(), itertools.cycle([3, 30, 1, 10, 100])):
            stop.wait(pause / 1000)
            here.rename(away)
            stop.wait(0.0005)
            away.rename(here)

    flickering, outcomes = threading.Thread(target=flicker), []
    flickering.start()
    try:
        while outcomes.count("refused") < 8:
            try:
                assert_allclose(add_up(table).sums, X.sum(axis=0))
            except tg.StoreError:
                outcomes.append("refused")
    finally:
        stop.set()
        flickering.join()


def test_a_store_that_zarr_found_missing_is_blamed_for_the_array_in_it(tmp_path):
    to_zarr()(path := tmp_path / "x.zarr" / "values", X)

    def leaf(block, missing):
        raise FileNotFoundError(f"{missing} does not exist")

    with pytest.raises(tg.StoreError, match="once it is back"):
        tg.fold(path, lambda block: leaf(block, path.parent))
    with pytest.raises(FileNotFoundError, match="mine"):
        tg.fold(path, lambda block: leaf(block, tmp_path / "mine"))


def test_a_frame_is_the_same_input_however_pandas_holds_its_text(out):
    def run(text, dtype):
        frame = pd.DataFrame({"y": range(6), "kind": pd.Series(text, dtype=dtype)})
        return tg.regress(frame.iloc[1:], "y ~ kind", missing="drop", out=out).coef

    first = run(["left out", "a", "bb", None, "a", "bb"], object)
    for dtype in ("string[python]", "string[pyarrow]"):
        assert_allclose(run(["other", "a", "bb", None, "a", "bb"], dtype), first)
    with pytest.raises(tg.StoreError, match="input"):
        run(["left out", "ab", "b", None, "a", "bb"], "string[pyarrow]")


def test_a_chunk_that_was_never_written_is_fill(tmp_path):
    for options in ({"compressors": None}, {}):
        array = zarr.create_array(
            tmp_path / f"{len(options)}", shape=(16, 2), chunks=(8, 2), dtype="f8", fill_value=3, **options
        )
        array[:8] = 1
        assert add_up(array).sums.tolist() == add_up(da.from_zarr(array)).sums.tolist() == [32, 32]


@pytest.mark.parametrize("harm", [lambda path: to_zarr()(path, 8 * X), shutil.rmtree])
@pytest.mark.parametrize("stored", [False, True])
def test_a_file_beside_data_in_memory_is_held_to_its_listing_too(harm, stored, tmp_path, out):
    to_zarr()(path := tmp_path / "x.zarr", X)
    with at_step(1, lambda: harm(path)), pytest.raises(tg.StoreError, match=r"x\.zarr"):
        tg.regress(path, X[:, 0] ** 2, cov="hc1", refine=False, out=out if stored else None)


@pytest.mark.parametrize("data", [X, FRAME, sparse.csr_array(X)], ids=["array", "frame", "sparse"])
def test_data_in_memory_that_changes_under_a_job_leaves_no_work_behind(data, out):
    changing = data.copy()
    values = changing.data if sparse.issparse(changing) else np.asarray(changing)

    def double():
        values.flags.writeable = True
        values[...] *= 2

    with at_step(2, double), pytest.raises(tg.StoreError, match="changed while"):
        add_up(changing, 3, out=out)
    assert_allclose(add_up(data, 3, out=out).sums, 3 * X.sum(axis=0))


def test_a_table_that_was_opened_before_its_file_grew_gives_the_new_rows(tmp_path, out):
    np.save(path := tmp_path / "a.npy", X)
    table = tg.read(path)
    np.save(path, np.vstack([X, 3 * X]))
    for data in (table, path):
        assert_allclose(tg.fit_gaussian(data, out=out).mean, 2 * X.mean(axis=0))
    assert table.array.shape == (128, 4)
    np.save(path, X[:, :2])
    with pytest.raises(tg.StoreError, match="has changed since it was opened"):
        tg.fit_gaussian(table)


def test_another_shape_of_the_same_numbers_is_other_input(out):
    tg.pca(X, 1, out=out)
    with pytest.raises(tg.StoreError, match="other input"):
        tg.pca(X.reshape(-1, 2, 2), 1, out=out)


def test_a_virtual_dataset_without_its_source_is_refused(tmp_path):
    with pytest.raises(tg.StoreError, match=r"x.h5, which is absent"):
        tg.read(virtual(tmp_path / "x.h5"))


def test_a_result_does_not_read_the_job_that_replaced_it(out):
    first = tg.pca(X, 2, keep=["scores"], out=out)
    taken = first.scores
    tg.pca(X**2, 2, keep=["scores"], out=out, overwrite=True)
    for read in (lambda: first.scores, taken.compute):
        with pytest.raises(tg.StoreError, match="has been replaced"):
            read()


def test_draws_still_read_after_their_run_has_been_carried_on(out):
    def run(draws):
        return tg.run_chains(
            lambda _, rng: {"x": rng.random(8)[: len(_["x"])]},
            lambda rng, n: {"x": np.zeros(n)},
            8,
            draws,
            out=out,
        )

    short, long = run(200), run(400)
    assert np.array_equal(short["x"], long["x"][:, :200])


@pytest.mark.parametrize("kind", ["npy", "csv", "plain zarr", "from_zarr", "memory"])
def test_a_lazy_field_is_refused_once_its_input_has_changed(kind, tmp_path):
    name, write, give = INPUTS.get(kind) or ("", lambda _, x: np.copyto(values, x), lambda _: values)
    values = X.copy()
    write(tmp_path / name, X)
    fit = tg.pca(give(tmp_path / name), 2)
    lazy = [fit.scores, fit.transform(give(tmp_path / name))]
    write(tmp_path / name, 2 * X)
    for each in lazy:
        with pytest.raises(tg.StoreError, match="has changed"):
            each.compute()


def test_a_chunk_from_another_job_is_named_and_replaced(out, tmp_path):
    right = tg.project(X, 2, out=out).array.compute()
    tg.project(2 * X, 2, out=tmp_path / "other")
    shutil.copy(tmp_path / "other/array/c/0/0", out / "array/c/0/0")
    assert tg.Job(out).verify() == [f"{out}/array/c/0/0 is not the chunk that the job wrote"]
    with pytest.raises(tg.StoreError, match="array/c/0/0"):
        tg.load(out).array.compute()
    assert np.array_equal(tg.project(X, 2, out=out).array, right)


def test_a_chunk_from_another_job_is_not_taken_for_finished_work(out, tmp_path):
    tg.project(2 * X, 2, out=tmp_path / "other")
    with at_step(1), pytest.raises(KeyboardInterrupt):
        tg.project(X, 2, out=out)
    shutil.copytree(tmp_path / "other/array", out / "array")
    with pytest.raises(tg.StoreError, match="in the way"):
        tg.project(X, 2, out=out)
    shutil.rmtree(out / "array")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("tallgrass.engine.jobs.execute.save_result", lambda *_: 1 / 0)
        tg.project(X, 2, out=out)
    shutil.copy(tmp_path / "other/array/c/0/0", out / "array/c/0/0")
    assert np.array_equal(tg.project(X, 2, out=out).array, tg.project(X, 2).array)


@pytest.mark.slow
def test_s3_that_fails_to_delete_never_serves_the_old_job(s3, monkeypatch):
    tg.lstsq(X[:, :3], X[:, 3], out=s3)
    filesystem = as_path(s3)._filesystem()[0]
    real = filesystem.call_s3

    def refusing(method, *arguments, **options):
        if method == "delete_objects":
            return {"Errors": [each | {"Code": "InternalError"} for each in options["Delete"]["Objects"]]}
        return real(method, *arguments, **options)

    with (
        monkeypatch.context() as patch,
        pytest.raises(tg.StoreError, match=r"can't be deleted \(InternalError"),
    ):
        patch.setattr(filesystem, "call_s3", refusing)
        tg.lstsq(X[:, :3], -X[:, 3], out=s3, overwrite=True)
    right = np.linalg.lstsq(X[:, :3], -X[:, 3])[0]
    assert_allclose(tg.load(s3).coef, right)
    assert_allclose(tg.lstsq(X[:, :3], -X[:, 3], out=s3).coef, right)
    assert tg.Job(s3).verify() == []


@pytest.mark.parametrize("give", [same, da.from_zarr, lambda url: dd.read_parquet(f"{url}.parquet")])
def test_input_on_s3_that_is_rewritten_is_refused(give, s3, out):
    def write(x):
        to_zarr()(s3, x)
        to_frame("to_parquet")(f"{s3}.parquet", x)

    write(X)
    for _ in range(2):
        assert_allclose(add_up(give(s3), out=out).sums, X.sum(axis=0))
    with at_step(2, lambda: write(2 * X)), pytest.raises(tg.StoreError, match="has changed"):
        add_up(give(s3), 3, out=out)
    with pytest.raises(tg.StoreError, match="has changed"):
        add_up(give(s3), out=out)
