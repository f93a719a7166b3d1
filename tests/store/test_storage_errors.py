"""Storage that refuses, or lacks something: what may pass is tried again, and the rest is named at once."""

import errno
import http.client
import http.server
import os
import shutil
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose

import tallgrass as tg
from tallgrass.store.attempts import OWNERS, latest_claim
from tallgrass.store.job import open_folder
from tallgrass.store.remote import RemotePath

X = np.random.default_rng(0).normal(size=(60, 3))


class Proxy(http.server.BaseHTTPRequestHandler):
    """Passes requests on to the test's S3 server, unless the server's `fault` answers for it."""

    protocol_version = "HTTP/1.1"

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests += 1
        if fault := self.server.fault(self):
            status, code = fault
            answer = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode() if code else b""
            headers = {"Content-Length": len(answer)}
        else:
            connection = http.client.HTTPConnection("127.0.0.1", self.server.target)
            connection.request(self.command, self.path, body, dict(self.headers))
            found = connection.getresponse()
            status, headers, answer = found.status, dict(found.getheaders()), found.read()
            headers.pop("Transfer-Encoding", None)
            headers.setdefault("Content-Length", len(answer))
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else answer)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *words):
        pass


@pytest.fixture
def proxy(s3, s3_server, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        server.target, server.requests = s3_server.port, 0
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
    s3_server.s3fs.S3FileSystem.clear_instance_cache()


def test_an_expired_token_is_refused_at_once(proxy, s3):
    proxy.fault = lambda request: (400, "ExpiredToken")
    with pytest.raises(tg.InputError, match=r"access is refused.*expired"):
        tg.pca(f"{s3}/a.npy")
    assert proxy.requests < 10


@pytest.mark.parametrize("answer", [(501, "NotImplemented"), (200, None)], ids=["refuses", "ignores"])
@pytest.mark.slow
def test_a_server_without_conditional_writes_holds_no_job(answer, proxy, s3, s3_server):
    def fault(request):
        is_there = request.command == "PUT" and s3_server.files.exists(request.path.lstrip("/"))
        return answer if "If-None-Match" in request.headers and (answer[0] != 200 or is_there) else None

    proxy.fault = fault
    with pytest.raises(tg.StoreError, match="If-None-Match"):
        tg.pca(X, out=s3)
    assert proxy.requests < 30
    assert not s3_server.files.find(s3)


def test_an_array_that_another_client_adds_to_a_group_is_found(s3, s3_server, tmp_path):
    for name in "ab":
        zarr.open_group(tmp_path / "g.zarr").create_array(name, data=X)
        s3_server.files.put(f"{tmp_path}/g.zarr/", f"{s3}/g.zarr", recursive=True)
        assert_allclose(tg.describe(f"{s3}/g.zarr", variable=name).mean, X.mean(axis=0))


def error_of(module, **attributes):
    return type("HttpError", (Exception,), {"__module__": module, **attributes})()


@pytest.mark.parametrize(
    ("error", "is_retried"),
    [
        (OSError("Forbidden: b/bucket/o"), False),
        (error_of("gcsfs.retry", code=401), False),
        (error_of("gcsfs.retry", code=429), True),
        (error_of("gcsfs.retry", code=503), True),
        (error_of("azure.core.exceptions", status_code=403), False),
        (error_of("azure.core.exceptions", status_code=500), True),
    ],
)
def test_other_clouds_errors_are_told_apart_as_their_libraries_raise_them(error, is_retried):
    errors = [error]

    def action(filesystem, path):
        if errors:
            raise errors.pop()
        return "answered"

    if is_retried:
        assert RemotePath("memory://a").call(action) == "answered"
    else:
        with pytest.raises(tg.InputError, match="access is refused"):
            RemotePath("memory://a").call(action)


def test_a_stale_handle_is_read_again(tmp_path, monkeypatch):
    fit, read, seen = tg.pca(X, out=tmp_path), Path.read_bytes, set()

    def stale_at_first(path):
        if path not in seen:
            seen.add(path)
            raise OSError(errno.ESTALE, "Stale file handle")
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", stale_at_first)
    assert tg.Job(tmp_path).result().to_dict() == fit.to_dict()


def test_links_are_needed_only_within_a_folder(tmp_path, monkeypatch):
    link, has_links = Path.hardlink_to, True

    def within_a_folder(path, target):
        if not has_links or path.parent != target.parent:
            raise OSError(errno.EXDEV if has_links else errno.EPERM, "No link")
        link(path, target)

    monkeypatch.setattr(Path, "hardlink_to", within_a_folder)
    tg.pca(X, 1, out=tmp_path / "job")
    assert tg.pca(X, 2, out=tmp_path / "job", overwrite=True).to_dict() == tg.pca(X, 2).to_dict()
    assert tg.Job(tmp_path / "job").verify() == []
    has_links = False
    with pytest.raises(tg.StoreError, match="has no hard links"):
        tg.pca(X, out=tmp_path / "other")


READ_ONLY = """
import subprocess, tallgrass as tg
tg.map(lambda at: subprocess.run(["chmod", "-R", "a-w", "job"]).returncode, [0], out="job")
"""


def test_a_folder_that_turns_read_only_ends_the_job_in_a_sentence(tmp_path):
    if not os.geteuid() and not shutil.which("setpriv"):
        pytest.skip("root can write anywhere, unless setpriv takes that away")
    prefix = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override"]
    done = subprocess.run(
        [*prefix, sys.executable, "-c", READ_ONLY], cwd=tmp_path, capture_output=True, text=True
    )
    subprocess.run(["chmod", "-R", "u+w", tmp_path], check=True)
    lines = done.stderr.splitlines()
    assert len(lines) < 10, done.stderr
    assert "Permission denied. Finished work is kept" in lines[-1]


@pytest.mark.parametrize("behind", [0, 20])
def test_a_cancel_that_the_owner_has_not_seen_says_so(behind, tmp_path, monkeypatch):
    monkeypatch.setattr("tallgrass.api.jobs._CANCEL_SECONDS", 0.5)
    with pytest.raises(ZeroDivisionError):
        tg.map(lambda at: 1 / at, [0], out=tmp_path)
    folder = open_folder(tmp_path)
    claim = replace(latest_claim(folder), state="running", machine="elsewhere", beat=time.time() - behind)
    folder.post(f"{OWNERS}/{claim.number}", claim.to_bytes())
    with pytest.raises(tg.JobError, match="may still be running"):
        tg.Job(tmp_path).cancel()
    folder.post(f"{OWNERS}/{claim.number}", replace(claim, state="cancelled").to_bytes())
    tg.Job(tmp_path).cancel()
    assert tg.Job(tmp_path).status().state == "cancelled"
