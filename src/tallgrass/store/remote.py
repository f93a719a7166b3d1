"""Files behind a URL, with the part of `pathlib.Path` that reading needs.

A path is its URL and nothing more: each process finds its own credentials, so none travels in a task.
"""

import io
import os
import re
import time
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, TypeVar, cast
from urllib.parse import urlsplit

from tallgrass.credentials import host_with_secret
from tallgrass.errors import InputError, StorageFault, Unavailable, missing_extra

T = TypeVar("T")
Item = TypeVar("Item")

# A server that has answered is given time to restart. One that never has is more likely misnamed.
PATIENCE_SECONDS = 120.0
FIRST_PATIENCE_SECONDS = 5.0
_REQUEST_BYTES = 1 << 23
REQUESTS_AHEAD = 4
_AT_ONCE = 16
_SKIPPED_BYTES = 1 << 18
_ANSWERS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)
_NETWORK_LIBRARIES = ("aiobotocore", "aiohttp", "azure", "botocore", "fsspec", "gcsfs", "google", "urllib3")
_PASSING_STATUSES = (408, 409, 425, 429)
# Of S3, whose status for these is 400.
_PASSING_CODES = ("RequestTimeout", "IncompleteBody", "BadDigest", "Throttling", "ThrottlingException")
_ADDRESS_KEYS = ("host", "port", "account_name", "connection_string", "profile", "fo", "path")
_STAMPS = ("ETag", "etag", "md5Hash", "LastModified", "Last-Modified", "mtime", "created", "CRC")

_answering: set[str] = set()
_directory = ContextVar("directory", default=Path())


@dataclass(frozen=True, order=True)
class RemotePath:
    url: str
    # Only of a file system that the user's own Dask graph carries, with these settings, into its tasks.
    settings: dict[str, Any] | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "RemotePath":
        before, own, after = self._links()
        address, mark, query = own.partition("?") if self.is_web else (own, "", "")
        joint = "" if address.endswith("/") else "/"
        return replace(self, url=f"{before}{address}{joint}{name}{mark}{query}{after}") if name else self

    @property
    def is_web(self) -> bool:
        return self._links()[1].startswith(("http://", "https://"))

    @property
    def name(self) -> str:
        return self._pure.name

    @property
    def suffix(self) -> str:
        return self._pure.suffix

    @property
    def suffixes(self) -> list[str]:
        return self._pure.suffixes

    def call(self, action: Callable[[Any, str], T]) -> T:
        """`action(filesystem, path)`, tried again while the fault may pass."""
        server, began, pause = urlsplit(self.url).netloc, time.monotonic(), 0.1
        while True:
            try:
                value = action(*self._filesystem())
            except _ANSWERS:
                _answering.add(server)
                raise
            except Exception as error:
                if not isinstance(error, OSError) and not type(error).__module__.startswith(
                    _NETWORK_LIBRARIES
                ):
                    raise
                status = _http_status(error)
                if _is_refusal(error, status):
                    raise Unavailable(
                        f"{self}: access is refused ({error}). Put valid credentials in the environment or "
                        "the home folder of every machine, such as AWS_ACCESS_KEY_ID and "
                        "AWS_SECRET_ACCESS_KEY. Temporary ones may have expired."
                    ) from None
                if status == 501 or (400 < status < 500 and status not in _PASSING_STATUSES):
                    raise StorageFault(
                        f"{self}: the server does not take this request ({error}). A job folder needs one "
                        "with conditional writes (If-None-Match)."
                    ) from None
                patience = PATIENCE_SECONDS if server in _answering else FIRST_PATIENCE_SECONDS
                if time.monotonic() - began > patience:
                    raise StorageFault(
                        f"{self} can't be reached ({error}). "
                        "Finished work is kept: once the server answers, run the same command again."
                    ) from None
                time.sleep(pause)
                pause = min(2 * pause, 2.0)
            else:
                _answering.add(server)
                return value

    def exists(self) -> bool:
        return self._info() is not None

    def is_file(self) -> bool:
        return (self._info() or {}).get("type") == "file"

    def is_dir(self) -> bool:
        return (self._info() or {}).get("type") == "directory"

    def states(self) -> dict[str, tuple[int, str]]:
        """The size and the ETag or time of each file under this path, by its name from here."""
        own = self._info() or {}
        if own.get("type") == "directory":
            root, found = self.call(lambda fs, path: (path.rstrip("/"), fs.find(path, detail=True)))
            infos = {name.removeprefix(root).lstrip("/"): info for name, info in found.items()}
        else:
            infos = {"": own} if own else {}
        return {
            name: (info.get("size") or 0, next((str(info[key]) for key in _STAMPS if key in info), ""))
            for name, info in infos.items()
            if not name.endswith("/")
        }

    def iterdir(self) -> list["RemotePath"]:
        root, found = self.call(lambda fs, path: (path.rstrip("/"), fs.ls(path, detail=False)))
        return [self / name for each in found if (name := each.removeprefix(root).strip("/"))]

    def folders(self) -> list["RemotePath"]:
        """Those directly under this path."""
        root, found = self.call(lambda fs, path: (path.rstrip("/"), fs.ls(path, detail=True)))
        names = (each["name"].removeprefix(root).strip("/") for each in found if each["type"] == "directory")
        return [self / name for name in names if name]

    def matches(self) -> list["RemotePath"]:
        """The paths that this one matches as a glob."""
        before, own, after = self._links()
        fixed = re.split(r"[*?[]", own)[0]
        if fixed == own or self.is_web:
            return []
        folder = RemotePath(before + fixed[: fixed.rindex("/") + 1] + after)
        root = folder._filesystem()[1]
        found = self.call(lambda fs, path: fs.glob(path))
        return [folder / name.removeprefix(root).lstrip("/") for name in found]

    def open(self, mode: str = "rb", buffering: int = _REQUEST_BYTES) -> BinaryIO:
        return io.BufferedReader(_RemoteFile(self), buffering)

    def _info(self) -> dict[str, Any] | None:
        try:
            return dict(self.call(_info))
        except _ANSWERS:
            return None

    def _filesystem(self) -> tuple[Any, str]:
        import fsspec

        try:
            # Other machines write here too, so no listing may be remembered.
            filesystem, path = fsspec.url_to_fs(
                self.url, **(self.settings or {}) | {"use_listings_cache": False}
            )
        except ImportError as error:
            if self.is_web or self.url.startswith("s3://"):
                raise missing_extra(self.url, "s3") from None
            raise InputError(f"{self}: {error}.") from None
        except ValueError as error:
            raise InputError(f"{self} can't be opened: {error}. Check the URL.") from None
        return filesystem, path

    def _links(self) -> tuple[str, str, str]:
        """Of a chain such as `zip://a.csv::s3://bucket/b.zip`, the path's link and what is around it."""
        match = re.fullmatch(r"((?:\w+::)*)(.*?)(::\w+(?:://|::).*)?", self.url, re.DOTALL)
        assert match is not None
        return match[1], match[2], match[3] or ""

    @property
    def _pure(self) -> PurePosixPath:
        own = self._links()[1]
        return PurePosixPath(urlsplit(own).path if self.is_web else own)


AnyPath = Path | RemotePath


def as_path(location: str | os.PathLike[str] | RemotePath) -> AnyPath:
    if isinstance(location, RemotePath):
        return location
    text = os.fspath(location).removeprefix("file://")
    if "://" not in text:
        return _directory.get() / Path(text).expanduser()
    if (host := host_with_secret(text)) is not None:
        raise InputError(
            f"The URL on {host} holds a password or a signature, which would be copied into "
            "tasks and the job folder. Give it without, and put the credentials in fsspec's settings."
        )
    return RemotePath(text if text.endswith("://") else text.rstrip("/"))


@contextmanager
def relative_to(directory: str) -> Iterator[None]:
    """Where this thread's relative paths start. A worker's own directory belongs to all its tasks."""
    token = _directory.set(Path(directory))
    try:
        yield
    finally:
        _directory.reset(token)


def is_usual_server(filesystem: Any) -> bool:
    """Whether the URLs of an fsspec file system lead to it, without the settings that it was made with."""
    import fsspec.config

    def address(settings: dict[str, Any]) -> object:
        endpoint = settings.get("endpoint_url") or (settings.get("client_kwargs") or {}).get("endpoint_url")
        usual = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or ""
        return str(endpoint or usual).rstrip("/"), [settings.get(key) for key in _ADDRESS_KEYS]

    filesystem = getattr(filesystem, "sync_fs", filesystem)
    return address(filesystem.storage_options) == address(fsspec.config.apply_config(type(filesystem), {}))


def read_ahead(file: Any, stop: int) -> None:
    """Say that an open file will be read in order up to `stop`. Of a local one, the system knows."""
    if isinstance(raw := getattr(file, "raw", None), _RemoteFile):
        raw.wanted_until = stop


def fetched(path: RemotePath, size: int, spans: Iterable[tuple[int, int]]) -> BinaryIO:
    """The file, of which these spans are already on their way. Near ones share a request."""
    file, joined = _RemoteFile(path, size), list[list[int]]()
    for start, stop in sorted(spans):
        if joined and start <= joined[-1][1] + _SKIPPED_BYTES:
            joined[-1][1] = max(joined[-1][1], stop)
        else:
            joined.append([start, stop])
    for start, stop in () if path.is_web else joined:
        for at in range(start, stop, _REQUEST_BYTES):
            file.request(at, min(at + _REQUEST_BYTES, stop))
    return cast(BinaryIO, file)


def each_at_once(is_remote: bool, function: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
    """Requests wait side by side. Local files gain nothing by it."""
    if not is_remote:
        return list(map(function, items))
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(function, items))


def buffered_bytes(path: AnyPath) -> int:
    return (REQUESTS_AHEAD + 2) * _REQUEST_BYTES if isinstance(path, RemotePath) else 0


class _RemoteFile(io.RawIOBase):
    """Each read is a request of its own, so a fault costs that read only."""

    def __init__(self, path: RemotePath, size: int | None = None) -> None:
        self._path, self._position = path, 0
        self._whole: bytes | None = None
        self.wanted_until = 0
        self._ahead: dict[int, Future[bytes]] = {}
        self._requests = ThreadPoolExecutor(REQUESTS_AHEAD + 1)
        self._spans: list[tuple[int, int, Future[bytes]]] = []
        size = size or path.call(_info).get("size")
        if size is None:
            self._whole = path.call(lambda fs, name: fs.cat_file(name))
        self._size = len(self._whole or b"") if size is None else size

    def request(self, start: int, stop: int) -> None:
        """Ask now for what will be read later. The spans must rise."""
        self._spans.append((start, stop, self._requests.submit(self._get, start, stop)))

    def read(self, size: int = -1) -> bytes:
        """Whole, and with one copy at most."""
        stop, parts = self._size if size < 0 else min(self._position + size, self._size), []
        while self._position < stop:
            at = self._position
            first, last, answer = (
                self._spans[bisect_right(self._spans, at, key=lambda span: span[0]) - 1]
                if self._spans
                else (0, 0, None)
            )
            if answer is not None and first <= at < last:
                parts.append(part := memoryview(answer.result())[at - first : stop - first])
                self._position += len(part)
            else:
                parts.append(part := memoryview(self._take(stop - at)))
            if not part:
                break
        return b"".join(parts)

    @property
    def name(self) -> str:
        return str(self._path)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readall(self) -> bytes:
        return self._take(self._size)

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._ahead.clear()
        self._spans.clear()
        self._requests.shutdown(wait=False, cancel_futures=True)
        super().close()

    def _take(self, count: int) -> bytes:
        start, stop = self._position, min(self._position + count, self._size)
        if start >= stop:
            return b""
        if self._whole is None:
            until = min(self.wanted_until, self._size)
            if start < until and count == _REQUEST_BYTES and not self._path.is_web:
                firsts = range(start, until, count)[: REQUESTS_AHEAD + 1]
                self._ahead = {
                    at: self._ahead.get(at) or self._requests.submit(self._get, at, min(at + count, until))
                    for at in firsts
                }
                data = self._ahead.pop(start).result()
            else:
                data = self._get(start, stop)
            if len(data) > stop - start:  # A web server that knows no ranges sends it all.
                self._whole = data
        if self._whole is not None:
            data = self._whole[start:stop]
        self._position += len(data)
        return data

    def _get(self, start: int, stop: int) -> bytes:
        return bytes(self._path.call(lambda fs, name: fs.cat_file(name, start=start, end=stop)))


def _info(filesystem: Any, path: str) -> Any:
    try:
        return filesystem.info(path)
    except FileNotFoundError as error:
        # fsspec reports every fault of a web server as a missing file.
        cause = error.__cause__
        if cause and type(cause).__module__.startswith("aiohttp") and getattr(cause, "status", 0) != 404:
            raise cause from None
        raise


def _http_status(error: Exception) -> int:
    """Of the answer behind the error, which each library keeps in its own place. 0 if there is none."""
    for each in (error, error.__cause__):
        if isinstance(response := getattr(each, "response", None), dict):
            is_passing = response.get("Error", {}).get("Code") in _PASSING_CODES
            return 0 if is_passing else int(response.get("ResponseMetadata", {}).get("HTTPStatusCode") or 0)
        for name in ("status", "status_code", "code"):
            if isinstance(status := getattr(each, name, None), int):
                return status
    return 403 if str(error).startswith("Forbidden") else 0  # As gcsfs says it.


def _is_refusal(error: Exception, status: int) -> bool:
    """S3 answers an expired token with 400, and to a HEAD request says no more than that."""
    is_unknown = "Credential" in type(error).__name__
    return is_unknown or isinstance(error, PermissionError) or status in (400, 401, 403)
