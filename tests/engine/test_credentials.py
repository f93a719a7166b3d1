"""No password or key reaches a job's folder, its pages, its report or a worker's log."""

import subprocess
from dataclasses import dataclass
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest

import tallgrass as tg
from tallgrass.credentials import format_error, is_credential

SECRET = "hunter2"


@dataclass
class Login:
    user: str
    pwd: str


# Each gives the secret back, as a library would that takes the item apart.
ITEMS = {
    "pwd": ({"pwd": SECRET}, lambda item: item["pwd"]),
    "in capitals": ({"DB_PASS": SECRET}, lambda item: item["DB_PASS"]),
    "field": (Login("me", SECRET), lambda item: item.pwd),
    "under a name": ({"credentials": ["me", SECRET]}, lambda item: item["credentials"][1]),
    "bytes": ({"passphrase": SECRET.encode()}, lambda item: item["passphrase"]),
    "settings": (f"host=db user=me password={SECRET}", lambda item: item.rpartition("=")[2]),
    "ODBC": ({"dsn": f"Server=db;Pwd={SECRET};Uid=me"}, lambda item: item["dsn"][14:21]),
    "JSON": (f'{{"api_key": "{SECRET}"}}', lambda item: item.split('"')[3]),
    "URL": (f"postgres://me:{SECRET}@db/a", lambda item: item[14:21]),
    "URL in text": (f"get https://host/a?X-Amz-Signature={SECRET}&b=1", lambda item: item),
    "header": ({"headers": f"Authorization: Bearer {SECRET}"}, lambda item: item["headers"][-7:]),
    "path": (Path(f"password={SECRET}"), str),
    "command": (["mysql", "--password", SECRET], lambda item: item[2]),
    "array": (np.array([f"password={SECRET}"]), lambda item: item[0]),
}


def files_with_secret(folder):
    spellings = SECRET.encode(), SECRET.encode("utf-32-le")
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [path for path in files if any(each in path.read_bytes() for each in spellings)]


@pytest.mark.parametrize("name", ITEMS)
def test_an_item_and_its_error_are_stored_without_it(name, tmp_path):
    item, taken_apart = ITEMS[name]

    def connect(item):
        if item is None:
            return 0
        assert SECRET in str(taken_apart(item))
        raise ConnectionError(f"could not log in with {taken_apart(item)} today")

    tg.map(lambda item: 1, [item], out=tmp_path / "done")
    kept = tg.map(connect, [None, item], errors="keep", out=tmp_path / "kept", version="1")
    assert "ConnectionError: could not log in with" in kept.failures[1]
    tg.export(tmp_path / "kept", tmp_path / "kept.csv")
    tg.report(tmp_path / "kept", output=tmp_path / "kept.html")
    with pytest.raises(ConnectionError):
        tg.map(connect, [item], out=tmp_path / "raised", version="1")
    assert "could not log in" in tg.Job(tmp_path / "raised").status().error
    assert files_with_secret(tmp_path) == []


@pytest.mark.parametrize("name", ITEMS)
def test_an_argument_is_stored_without_it_and_still_tells_jobs_apart(name, tmp_path):
    item, taken_apart = ITEMS[name]

    @tg.operation
    def fetch(run, given, pwd, fails):
        if fails:
            raise KeyError(taken_apart(given))
        return 1

    with pytest.raises(KeyError):
        fetch(item, "other", True, out=tmp_path / "failed", version="1")
    fetch(item, SECRET, False, out=tmp_path / "done", version="1")
    with pytest.raises(tg.StoreError, match="holds a job with pwd=") as refusal:
        fetch(item, "other", False, out=tmp_path / "done", version="1")
    assert SECRET not in str(refusal.value)
    assert files_with_secret(tmp_path) == []


def test_no_page_or_log_of_a_cluster_has_it(two_workers, tmp_path):
    @tg.operation
    def fetch(run, pwd):
        def connect(item):
            raise subprocess.CalledProcessError(1, ["login", pwd])

        return run.map("connect", connect, [1])

    with pytest.raises(tg.JobError, match="login") as failure:
        tg.submit(fetch, SECRET, out=tmp_path / "job", client=two_workers).result(60)
    pwd = SECRET
    with pytest.raises(FileNotFoundError):
        tg.fold(np.eye(3), lambda block: Path(pwd).read_text(), client=two_workers)

    def read(page):
        link = two_workers.dashboard_link.replace("status", page)
        return build_opener(ProxyHandler({})).open(link, timeout=30).read().decode()

    attempt = read("tallgrass").partition(f'">{tmp_path / "job"}<')[0].rpartition("job=")[2]
    texts = [read(f"tallgrass?job={attempt}"), str(two_workers.get_worker_logs()), str(failure.value)]
    assert "login" in texts[0]
    assert "FileNotFoundError" in texts[1]
    assert not any(SECRET in text for text in texts)
    assert files_with_secret(tmp_path) == []


def test_a_key_in_the_environment_or_in_a_cause_is_hidden(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", key := "wJalr/" + SECRET)
    monkeypatch.setenv("PWD", "/home/me/project")
    error = RuntimeError("in /home/me/project")
    error.__cause__ = OSError(f"{key} was refused")
    assert "OSError: (hidden) was refused" in format_error(error)
    assert "RuntimeError: in /home/me/project" in format_error(error)


@pytest.mark.parametrize(
    "text",
    [
        "data/2024/a.csv",
        "bypass=1",
        "pass 3: no",
        "https://host:8080/a?page=2",
        "unexpected token: )",
        "a == b",
    ],
)
def test_other_text_is_left_alone(text):
    assert not is_credential(text)
    assert format_error(ValueError(text)) == f"ValueError: {text}\n"


def test_a_word_of_a_text_stays_in_the_error():
    def count(line):
        for token in line.split():
            {}[token]

    with pytest.raises(KeyError, match="walrus"):
        tg.map(count, ["walrus"])
