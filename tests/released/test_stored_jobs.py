"""What a release stored opens, whole, in every later one. The same call on it is right, and never fails."""

import fcntl
import json
import shutil
import sys
import tarfile
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
from parts.interrupts import at_write
from released.jobs import FORMATS, HOME, INTERRUPTED, JOBS, MODEL, SAVED, SINCE_1, Call, X, at, square, weigh

import tallgrass as tg
from tallgrass.engine.jobs import call as calls
from tallgrass.engine.results.fields import Result
from tallgrass.identity.identify import DIGEST_VERSION, digest_of_code, digest_of_data, keys_of_items
from tallgrass.registry import OPERATIONS
from tallgrass.store.arrays import FORMAT_VERSION
from tallgrass.store.job import open_folder, published_job
from tallgrass.store.records import OLDER_RECORDS, _classes, record_name

# Together, since the inputs have one place.
pytestmark = pytest.mark.xdist_group("released")
EVERY_JOB = [(version, name) for version, jobs in JOBS.items() for name in jobs]
PYTHON = "{}.{}".format(*sys.version_info)
# Format 1's results that still stand. It misread some input of any other kind, or recorded no code.
STILL_RIGHT = {
    *("pca of rows.npy", "lstsq", "qr", "kept qr", "pinv", "svd", "sparse svd", "project"),
    *("sparse projection", "power", "ppca", "factors", "hits"),
}
# Of format 2's, one has lost its file. The others ran code whose files it did not follow, read text, or
# have a penalty or robust errors, could have missed part of a funnel, or centred sparse columns.
NOT_ENOUGH = {
    *("apply", "fold", "map", "failed map", "own operation", "pca of texts", "pca of columns", "ingest"),
    *("regress", "kept regress", "regress on a store", "absorb", "bayes", "pagerank", "pagerank of text"),
    *("communities", "prepared", "describe", "effects", "logit", "responses"),
    *("pca of csr.npz", "pca of csc.npz", "pca of sparse.mtx", "pca of cells.h5ad"),
    *(
        "regress on arrays",
        "ridge",
        "sample",
        "sample in JAX",
        "sample to a goal",
        "sample_each",
        "calibrate",
    ),
}
# The operations that no release has had, and their results.
UNRELEASED = {"loo": "mcmc.Loo", "mixed": "stats.Mixed", "lasso": "stats.Lasso", "scan": "stats.Scan"}


@pytest.fixture(scope="module")
def unpack():
    """Gives a function that puts a format's archive in its place."""
    if HOME.parent.resolve() != HOME.parent:
        pytest.skip(f"the stored jobs know their inputs under {HOME}")
    unpacked = None

    def unpack(version):
        nonlocal unpacked
        if unpacked != version:
            shutil.rmtree(HOME, ignore_errors=True)
            HOME.mkdir(mode=0o700)
            with tarfile.open(FORMATS / f"{version}.tar.gz") as archive:
                archive.extractall(HOME, filter="data")
            unpacked = version

    with HOME.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield unpack
        shutil.rmtree(HOME, ignore_errors=True)


@pytest.fixture
def stored(unpack, tmp_path):
    """Gives a copy of a folder that a format stored."""

    def copy(version, path):
        unpack(version)
        return shutil.copytree(HOME / path, tmp_path / path)

    return copy


def manifest_of(folder):
    return json.loads((folder / "zarr.json").read_text())["attributes"]["tallgrass_job"]


def require_its_python(folder):
    if manifest_of(folder)["versions"].get("Python", PYTHON) != PYTHON:
        pytest.skip("another Python compiles the user's code to something else, which is refused")


def assert_holds(now, then, place=""):
    """What is computed on reading may differ by another CPU's rounding."""
    if isinstance(then, dict):
        assert then.keys() <= now.keys(), place
        for name, each in then.items():
            assert_holds(now[name], each, f"{place}/{name}")
    elif json.dumps(now) != json.dumps(then):
        np.testing.assert_allclose(np.array(now, float), np.array(then, float), 1e-9, 1e-11, err_msg=place)


def as_read_then(name):
    return json.loads((HOME / "finished" / f"{name}.json").read_text())


@contextmanager
def resume_warnings():
    said = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield said
    said += [str(each.message) for each in caught if each.category is tg.ResumeWarning]


@pytest.mark.parametrize(("version", "name"), EVERY_JOB)
def test_a_folder_opens_whole_and_the_same_call_returns_it_or_computes_again(version, name, stored, tmp_path):
    folder, call = stored(version, f"finished/{name}"), JOBS[version][name]()
    if name == "mapped":
        require_its_python(folder)
    then, before = as_read_then(name), manifest_of(folder)
    if version == 1 and name == "pca of ranged.nc":
        # The file gives other rows today, so the scores would not be those of the fit.
        with pytest.raises(tg.StoreError, match="can't be computed"):
            _ = tg.load(folder).scores
        assert_holds(tg.load(folder).to_dict(), {"components": then["components"]})
    else:
        assert_holds(call.contents(tg.load(folder)), then)
    status = tg.Job(folder).status()
    assert (status.state, status.seconds > 0, tg.Job(folder).verify()) == ("done", True, [])

    require_its_python(folder)
    (HOME / "logpdf.csv").unlink(missing_ok=True)
    with resume_warnings() as said:
        found = call.contents(call.run(folder))
    if name in STILL_RIGHT if version == 1 else name not in NOT_ENOUGH:
        assert (said, manifest_of(folder)) == ([], before)
        assert_holds(found, then)
        return
    assert len(said) == 1
    assert f"under tallgrass 0.{version}.0" in said[0]
    assert "computed again" in said[0]
    with resume_warnings() as said:
        assert json.dumps(call.contents(call.run(folder))) == json.dumps(found)
    assert json.dumps(found) == json.dumps(call.contents(call.run(tmp_path / "fresh", overwrite=True)))
    assert (said, tg.Job(folder).verify()) == ([], [])


@pytest.mark.parametrize(("version", "name"), [(version, name) for version in JOBS for name in INTERRUPTED])
def test_an_interrupted_job_ends_as_a_fresh_one_does(version, name, stored, tmp_path):
    folders, call = stored(version, f"interrupted/{name}"), SINCE_1[name]()
    fresh = json.dumps(call.contents(call.run(tmp_path / "fresh")))
    for folder in folders.iterdir():
        require_its_python(folder)
        assert tg.Job(folder).verify() == []
        is_finished = manifest_of(folder)["result"] is not None
        with resume_warnings() as said:
            found = call.contents(call.run(folder))
        if is_finished:
            assert_holds(found, json.loads(fresh))
        else:
            assert (len(said), json.dumps(found)) == (1, fresh)
        assert tg.Job(folder).verify() == []


@pytest.mark.parametrize("version", JOBS)
def test_the_draws_of_an_interrupted_run_open(version, stored):
    draws = tg.load(stored(version, "interrupted/sample/9"))["x"].compute()
    assert draws.shape[1] > 0
    np.testing.assert_array_equal(draws, np.array(as_read_then("sample")["draws"]["x"])[:, : draws.shape[1]])


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_model_gives_what_its_job_gave(name, stored):
    found = JOBS[2][name]().contents(tg.load(stored(2, f"saved/{name}")))
    methods = found.keys() & {"predict", "transform"}
    assert methods
    assert_holds(found, {method: as_read_then(name)[method] for method in methods})


def test_a_run_that_format_2_carried_on_from_format_1_opens_and_is_drawn_again(stored):
    folder = stored(2, "extended")
    assert tg.load(folder)["x"].shape == (4, 400, 2)
    assert tg.Job(folder).verify() == []
    with pytest.warns(tg.ResumeWarning, match="computed again"):
        again = SINCE_1["sample"]().run(folder, draws=400)
    np.testing.assert_array_equal(again["x"], tg.sample(MODEL, 4, 400)["x"])


@pytest.mark.filterwarnings("ignore::tallgrass.ResumeWarning")
@pytest.mark.parametrize("version", JOBS)
def test_the_old_result_stays_until_the_new_one_is_whole_and_what_was_kept_is_kept(version, stored):
    folder = stored(version, "finished/kept regress")
    call, then = SINCE_1["kept regress"](), as_read_then("kept regress")
    (folder / "fitted/c/0").unlink()
    with at_write(4), pytest.raises(KeyboardInterrupt):
        call.run(folder, keep=())
    assert manifest_of(folder)["versions"]["tallgrass"] == f"0.{version}.0"
    assert_holds(tg.load(folder).residuals.compute().tolist(), then["residuals"])
    call.run(folder, keep=())
    assert_holds(call.contents(tg.load(folder)), {name: then[name] for name in ("fitted", "residuals")})


@pytest.mark.parametrize("version", JOBS)
def test_another_call_is_refused_and_replaces_nothing(version, stored):
    edited = tg.Model(lambda x: -(x**2).sum(axis=1), 2, lambda x: -2 * x)
    for name, other, message in [
        ("pca of rows.npy", lambda: Call(tg.pca, at("rows.npy"), 3), "k=2"),
        ("pca of rows.h5", lambda: Call(tg.pca, at("rows.zarr"), 2), "other input"),
        ("pca of parts", lambda: Call(tg.pca, tg.read(at("parts"), columns=["a", "b"]), 2), "other input"),
        (
            "pca of numbers.parquet",
            lambda: Call(tg.pca, at("numbers.parquet"), 2, where="a > 0"),
            "other input",
        ),
        ("kept qr", lambda: Call(tg.qr, X + 1), "other input"),
        # Format 1 recorded no code.
        *[("sample", lambda: Call(tg.sample, edited, 4, 300), "model has changed")][: version - 1],
    ]:
        folder = stored(version, f"finished/{name}")
        before = manifest_of(folder)
        with pytest.raises(tg.StoreError, match=message):
            other().run(folder)
        assert manifest_of(folder) == before


def test_a_password_that_format_2_stored_leaves_the_folder(stored):
    folder = stored(2, "finished/own operation")
    require_its_python(folder)
    assert "swordfish" in (folder / "zarr.json").read_text()
    with pytest.warns(tg.ResumeWarning):
        JOBS[2]["own operation"]().run(folder)
    assert not any(b"swordfish" in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_a_store_whose_rows_format_1_mixed_up_is_refused(tmp_path):
    with tarfile.open(FORMATS / "1-faulty.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    with pytest.raises(tg.StoreError, match="some rows twice"):
        tg.describe(tmp_path / "mixed")
    assert tg.read(tmp_path / "sound").rows == 99


def test_the_last_release_is_kept_with_every_operation_and_every_class_of_result(unpack):
    version = max(JOBS)
    assert FORMAT_VERSION - version <= 1
    unpack(version)
    manifests = [manifest_of(HOME / "finished" / name) for name in JOBS[version]]
    assert {each["request"]["operation"] for each in manifests} >= OPERATIONS.keys() - UNRELEASED.keys()
    for name in OPERATIONS:
        getattr(tg, name)
    ours = [kind for kind in _classes.values() if kind.__module__.startswith("tallgrass.")]
    # A job's kind is brought up to date as it is read. Its result may be of a narrower class.
    kept = {published_job(open_folder(HOME / "finished" / name)).kind for name in JOBS[version]}
    kept |= {each["result"]["record"] for each in manifests} | set(UNRELEASED.values())
    assert {record_name(kind) for kind in ours if issubclass(kind, Result)} == kept - OLDER_RECORDS.keys()


@pytest.mark.skipif(PYTHON != "3.11", reason="each Python compiles to other code")
def test_digests_change_only_with_their_version():
    """If this fails, raise DIGEST_VERSION, and put the new digests here."""
    model = tg.Model(square, {"a": tg.real(2), "b": tg.interval(0, 1)})
    values = [1, "a", 2.5, {"k": [np.arange(3)]}, range(3)]
    found = [*map(digest_of_code, (square, weigh, model)), digest_of_data(values)]
    found += [each.tobytes().hex() for each in keys_of_items([*values, square], True)]
    pinned = "6ee396 ff3251 fac544 87d272 39c713 517c69 1b0e5d 632a4d fe5c90 9f8cd3"
    assert (DIGEST_VERSION, [each[:6] for each in found]) == (2, pinned.split())


def test_a_job_with_digests_of_another_version_is_computed_again_and_not_refused(tmp_path, monkeypatch):
    def run(code):
        monkeypatch.setattr(calls, "DIGEST_VERSION", code)
        monkeypatch.setattr("tallgrass.engine.users.operation.digest_of_data", lambda value: f"{code:032x}")
        return tg.operation(weigh)(X, np.arange(4), None, out=tmp_path / "own")["total"]

    first, pca = run(2), tg.pca(X, out=tmp_path / "pca")
    with pytest.warns(tg.ResumeWarning, match="can't be compared"):
        np.testing.assert_array_equal(run(3), first)
    with warnings.catch_warnings(action="error", category=tg.ResumeWarning):
        run(3)
        np.testing.assert_array_equal(tg.pca(X, out=tmp_path / "pca").components, pca.components)
    with pytest.raises(tg.StoreError, match="pwd=null"):
        monkeypatch.setattr(calls, "DIGEST_VERSION", 4)
        tg.operation(weigh)(X, np.arange(4), False, out=tmp_path / "own")
