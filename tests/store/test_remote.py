import functools
import http.server
import logging
import threading

import cloudpickle
import fsspec.asyn
import numpy as np
import pandas as pd
import pytest
import xarray
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from parts.s3 import KEY, SECRET, S3Server

import tallgrass as tg
from tallgrass.engine.jobs.call import Call
from tallgrass.store import remote
from tallgrass.store.job import open_folder

DATA = np.random.default_rng(0).normal(size=(3000, 4))
VALUES = np.linalg.svd(DATA, compute_uv=False)
FILES = ["a.npy", "a.csv", "a.csv.gz", "a.parquet", "a.zarr"]


@pytest.fixture
def files(tmp_path):
    folder = tmp_path / "files"
    folder.mkdir()
    frame = pd.DataFrame(DATA, columns=list("abcd"))
    np.save(folder / "a.npy", DATA)
    frame.to_csv(folder / "a.csv", index=False)
    frame.to_csv(folder / "a.csv.gz", index=False)
    frame.to_parquet(folder / "a.parquet")
    frame[:1000].to_parquet(folder / "part1.parquet")
    frame[1000:].to_parquet(folder / "part2.parquet")
    zarr.create_array(folder / "a.zarr", data=DATA, chunks=(700, 4))
    return folder


@pytest.mark.slow
def test_every_format_is_read_from_s3_and_no_secret_is_kept(files, s3, s3_server, caplog):
    caplog.set_level(logging.INFO)
    s3_server.files.put(str(files), f"{s3}/in", recursive=True)
    for number, name in enumerate([*FILES, "part*.parquet"]):
        source, out = f"{s3}/in/{name}", f"{s3}/job{number}"
        found = tg.svd(source, out=out, keep=("u",))
        assert_allclose(found.s, VALUES)
        assert_array_equal(tg.load(out).u, found.u)
        assert SECRET.encode() not in cloudpickle.dumps(
            [Call(tg.svd, tg.svd._operation.bind(source, out=out)).for_driver(), found.u]
        )
    stored = s3_server.files.cat(s3_server.files.find(s3))
    assert not any(SECRET.encode() in data for data in stored.values())
    assert SECRET not in caplog.text


@pytest.mark.slow
def test_an_opened_array_is_read_from_its_own_server(s3, s3_server, tmp_path):
    (tmp_path / "other").mkdir()
    other = S3Server(tmp_path / "other")
    try:
        other.start()
        for server, values in ((s3_server, DATA), (other, -DATA)):
            settings = {"key": KEY, "secret": SECRET, "endpoint_url": server.environment["AWS_ENDPOINT_URL"]}
            array = zarr.create_array(f"{s3}/a", data=values, storage_options=settings)
            assert_array_equal(tg.read(array), values)
            assert bool(tg.read(array).locations) == (server is s3_server)
        tg.pca(array, out=tmp_path / "job")
    finally:
        other.kill()
    assert not any(
        SECRET.encode() in each.read_bytes() for each in (tmp_path / "job").rglob("*") if each.is_file()
    )


@pytest.mark.parametrize("name", ["a.nc", "classic.nc", "a.zarr"])
def test_a_field_on_s3_keeps_its_coordinates(s3, s3_server, tmp_path, name):
    field = xarray.DataArray(DATA[:6], {"time": range(6), "depth": [5, 10, 20, 40]}, name="v")
    if name == "a.zarr":
        field.to_zarr(tmp_path / name, consolidated=False)
    else:
        field.to_netcdf(tmp_path / name, engine="h5netcdf" if name == "a.nc" else "scipy")
    s3_server.files.put(str(tmp_path / name), f"{s3}/{name}", recursive=True)
    table = tg.read(f"{s3}/{name}")
    assert_array_equal(table, field)
    assert_array_equal(table.coords["depth"], field.depth)


def test_an_ingested_store_on_s3_is_an_input_and_a_changed_input_is_noticed(files, s3, s3_server):
    assert_allclose(tg.svd(tg.ingest(files / "a.csv", f"{s3}/table")).s, VALUES)
    s3_server.files.put_file(files / "a.npy", f"{s3}/a.npy")
    tg.svd(f"{s3}/a.npy", out=f"{s3}/job")
    np.save(files / "a.npy", -DATA)
    s3_server.files.put_file(files / "a.npy", f"{s3}/a.npy")
    with pytest.raises(tg.StoreError, match="input has changed"):
        tg.svd(f"{s3}/a.npy", out=f"{s3}/job")


def test_a_users_objects_on_s3_are_left_alone(s3, s3_server):
    s3_server.files.pipe_file(f"{s3}/notes.txt", b"mine")
    with pytest.raises(tg.StoreError, match="left alone"):
        tg.svd(DATA, out=s3, overwrite=True)
    assert len(s3_server.files.find(s3)) == 1


def test_on_s3_one_creator_wins_and_a_superseded_writer_is_stopped(s3):
    folder = open_folder(s3)
    assert [folder.create("claim", data) for data in (b"first", b"second")] == [True, False]
    old, new = folder.fenced(), folder.fenced()
    new.write("value", [b"new"])
    with pytest.raises(tg.StoreError, match="no longer write"):
        old.write("value", [b"old"])
    assert folder.read("value") == b"new"


def test_wrong_keys_are_refused_without_being_shown(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    with pytest.raises(tg.InputError, match="access is refused") as caught:
        tg.svd(f"{s3}/a.npy")
    assert "not-the-secret" not in str(caught.value)


@pytest.mark.parametrize(
    "url", ["s3://me:hunter2@bucket/a.npy", "http://127.0.0.1/a.csv?X-Amz-Signature=hunter2"]
)
def test_a_url_with_a_secret_is_refused(url):
    with pytest.raises(tg.InputError, match="password or a signature") as caught:
        tg.read(url)
    assert "hunter2" not in str(caught.value)


class Flaky(http.server.SimpleHTTPRequestHandler):
    """Fails every third download."""

    downloads = 0

    def do_GET(self):
        Flaky.downloads += 1
        return self.send_error(503) if Flaky.downloads % 3 == 0 else super().do_GET()

    def log_message(self, *words):
        pass


def test_a_web_servers_passing_errors_are_retried(files):
    pytest.importorskip("aiohttp")
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Flaky, directory=files)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            for name in FILES[:4]:
                assert_allclose(tg.svd(f"http://127.0.0.1:{server.server_port}/{name}").s, VALUES)
        finally:
            server.shutdown()
    assert Flaky.downloads > 3


def test_reading_ahead_asks_for_each_byte_once_and_early(s3, s3_server, tmp_path, monkeypatch):
    values = np.random.default_rng(0).random((400_000, 10))
    np.save(tmp_path / "a.npy", values)
    s3_server.files.put_file(str(tmp_path / "a.npy"), f"{s3}/a.npy")
    table = tg.read(f"{s3}/a.npy").replanned(len(values))
    spans, get, together = [], remote._RemoteFile._get, threading.Barrier(4, timeout=30)

    def noting(self, start, stop):
        spans.append(stop - start)
        together.wait()
        return get(self, start, stop)

    monkeypatch.setattr(remote._RemoteFile, "_get", noting)
    assert np.allclose(tg.pca(table).mean, values.mean(axis=0))
    assert sum(spans) == values.nbytes


@pytest.fixture
def requests(s3_server, monkeypatch):
    """The name and the arguments of each request that this process sends."""
    sent, kind = [], s3_server.s3fs.S3FileSystem
    call = kind._call_s3

    async def counted(self, method, *rest, **arguments):
        sent.append((method, arguments))
        return await call(self, method, *rest, **arguments)

    monkeypatch.setattr(kind, "_call_s3", counted)
    monkeypatch.setattr(
        kind, "call_s3", lambda self, *rest, **more: fsspec.asyn.sync(self.loop, counted, self, *rest, **more)
    )
    return sent


def test_a_write_takes_three_requests_and_leaves_no_draft(s3, requests):
    folder = open_folder(s3).fenced()
    requests.clear()
    for at in range(150):
        folder.write(f"k/{at}", [b"%d" % at])
    assert len(requests) == 3 * 150 + 1
    folder.revoke()
    assert (len(folder.keys("k")), folder.read("k/149"), folder.names(folder.fence)) == (150, b"149", [])


def test_parquet_takes_a_request_for_each_row_group_and_only_the_columns_in_use(
    s3, s3_server, tmp_path, requests
):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(400_000, 4)), columns=list("abcd"))
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=50_000)
    s3_server.files.put(str(tmp_path / "a.parquet"), f"{s3}/a.parquet")
    table = tg.read(f"{s3}/a.parquet", ["a", "b"])
    requests.clear()
    assert_allclose(tg.fit_gaussian(table).mean, frame[["a", "b"]].mean())
    spans = [
        list(map(int, each["Range"][6:].split("-"))) for method, each in requests if method == "get_object"
    ]
    assert len(spans) == 8
    assert sum(last - first for first, last in spans) < 0.51 * (tmp_path / "a.parquet").stat().st_size


@pytest.mark.parametrize("output", ["scores.parquet", "scores.zarr"])
def test_a_model_is_saved_and_applied_on_s3(files, s3, s3_server, output):
    s3_server.files.put(str(files / "a.parquet"), f"{s3}/a.parquet")
    (fit := tg.pca(files / "a.parquet", 2)).save(f"{s3}/model")
    for overwrite in (False, False, True):
        tg.apply(f"{s3}/model", f"{s3}/a.parquet", f"{s3}/{output}", overwrite=overwrite)
    assert_allclose(tg.read(f"{s3}/{output}"), fit.scores)
