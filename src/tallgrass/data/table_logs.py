"""Tables with a log, not all of whose files are live. `deltalake` reads Delta's; others are refused."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from tallgrass.errors import InputError, Unavailable, missing_extra
from tallgrass.store.listing import file_states
from tallgrass.store.remote import AnyPath, RemotePath, as_path

_DELTA = "a Delta table"
# By what stands in the table's folder.
_MARKS = {
    _DELTA: r"_delta_log/",
    "a Hudi table": r"\.hoodie/",
    "an Iceberg table": r"metadata/[^/]*\.metadata\.json$",
    "the output of a Spark stream": r"_spark_metadata/",
    "the output of Databricks": r"_committed_\w+$",
}
_FOLDERS = ("_delta_log", ".hoodie", "metadata", "_spark_metadata")
# They leave the files' columns and rows as they are. A deletion vector is refused where there is one.
_READER_FEATURES = {"timestampNtz", "vacuumProtocolCheck", "v2Checkpoint", "deletionVectors", "columnMapping"}


class Logs:
    """Those in the folders around some files. Each folder is looked at once."""

    def __init__(self) -> None:
        self._kinds: dict[str, str | None] = {}
        self._listed: list[str] = []
        # For each Delta table, the partition of each live file.
        self._live: dict[str, dict[str, dict[str, Any]]] = {}

    def note_listing(self, root: AnyPath, names: Sequence[str]) -> None:
        """Of all the files under a folder, which spares looking into those below it."""
        for kind, mark in _MARKS.items():
            for found in filter(None, map(re.compile(f"(.*/)?{mark}").match, names)):
                self._kinds[f"{root}/{found[1] or ''}".rstrip("/")] = kind
        self._listed.append(f"{root}/")

    def keep_live(self, files: Sequence[AnyPath]) -> list[AnyPath]:
        return [file for file in files if (live := self._find_live(file)) is None or str(file) in live]

    def find_partitions(self, files: Sequence[AnyPath]) -> tuple[dict[str, Any], ...] | None:
        """By the logs, if every file is in one."""
        if not self._live and (len(files) == 1 or not any("=" in str(file) for file in files)):
            return None
        found = [(self._find_live(file, refuses=False) or {}).get(str(file)) for file in files]
        return None if None in found else tuple(each or {} for each in found)

    def _find_live(self, file: AnyPath, refuses: bool = True) -> dict[str, dict[str, Any]] | None:
        """Of the table that the file is in, if it is in one."""
        folder = "" if "::" in str(file) or getattr(file, "is_web", False) else str(file)
        while (folder := folder.rpartition("/")[0]) and not folder.endswith(":/"):
            if folder not in self._kinds:
                is_listed = f"{folder}/".startswith(tuple(self._listed))
                is_own = folder == str(file).rpartition("/")[0]
                self._kinds[folder] = None if is_listed else _find_kind(as_path(folder), is_own)
            if (kind := self._kinds[folder]) == _DELTA:
                if folder not in self._live:
                    self._live[folder] = _read_delta_log(folder)
                return self._live[folder]
            if kind and refuses:
                raise InputError(
                    f"{folder} is {kind}, not all of whose files may be live. Export it to plain Parquet, or "
                    "give the live files as a list."
                )
        return None


def _find_kind(folder: AnyPath, holds_parts: bool) -> str | None:
    """A folder further up may be huge, or closed to the user."""
    if not holds_parts and "=" in folder.name:
        return None
    with suppress(OSError, Unavailable):
        names = [each.name for each in folder.iterdir()] if holds_parts else list(_FOLDERS)
        for name in (each for each in _FOLDERS if each in names and (folder / each).is_dir()):
            names += [f"{name}/{each.name}" for each in (folder / name).iterdir()]
        return next(
            (kind for kind, mark in _MARKS.items() if any(re.match(mark, each) for each in names)), None
        )
    return None


def _read_delta_log(root: str) -> dict[str, dict[str, Any]]:
    try:
        import deltalake
    except ImportError:
        raise missing_extra(f"The Delta table {root}", "delta") from None
    import pyarrow as pa

    def refuse(cause: object) -> InputError:
        return InputError(
            f"{root} is a Delta table that can't be read by its files ({cause}). Export it to plain Parquet."
        )

    try:
        table = deltalake.DeltaTable(root, storage_options=_find_storage_options(as_path(root)))
        protocol, settings = table.protocol(), table.metadata()
        files, vectors = pa.table(table.get_add_actions(flatten=True)), pa.table(table.deletion_vectors())
    except (deltalake.exceptions.DeltaError, OSError, TypeError) as error:
        raise refuse(str(error).partition("\n")[0]) from None
    if unknown := sorted(set(protocol.reader_features or ()) - _READER_FEATURES):
        raise refuse(f"it needs the feature {unknown[0]}")
    if vectors.num_rows or settings.configuration.get("delta.columnMapping.mode", "none") != "none":
        raise refuse("it deletes rows or renames columns in its log")
    live = {
        f"{root}/{unquote(path)}": {
            name: files[f"partition.{name}"][at] for name in settings.partition_columns
        }
        for at, path in enumerate(files["path"].to_pylist())
    }
    for name in sorted(live.keys() - {f"{root}/{name}" for name in file_states(as_path(root))})[:1]:
        raise refuse(f"{name} is not in it")
    return live


def _find_storage_options(root: AnyPath) -> dict[str, str]:
    """deltalake does not read fsspec's settings, so it gets the server and the keys that those lead to."""
    if not (isinstance(root, RemotePath) and root.url.startswith(("s3://", "s3a://"))):
        return {}
    from fsspec.asyn import sync

    def read(filesystem: Any, path: str) -> dict[str, str]:
        server = filesystem.s3.meta
        options = {"aws_endpoint_url": server.endpoint_url, "aws_region": server.region_name}
        options["aws_allow_http"] = str(server.endpoint_url.startswith("http:")).lower()
        if filesystem.anon:
            return options | {"aws_skip_signature": "true"}
        keys = {"access_key": filesystem.key, "secret_key": filesystem.secret, "token": filesystem.token}
        if not filesystem.key:
            found = sync(filesystem.loop, filesystem.session.get_credentials)
            keys = sync(filesystem.loop, found.get_frozen_credentials)._asdict()
        names = {
            "access_key": "aws_access_key_id",
            "secret_key": "aws_secret_access_key",
            "token": "aws_token",
        }
        return options | {name: keys[key] for key, name in names.items() if keys[key]}

    return root.call(read)
