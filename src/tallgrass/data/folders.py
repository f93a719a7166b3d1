"""Which files in a folder, or among a glob's matches, are the parts of a table."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from urllib.parse import unquote

from tallgrass.data.files import find_paths, in_natural_order, is_zarr
from tallgrass.data.formats import by_suffix, known_format
from tallgrass.data.options import Options
from tallgrass.data.source import quoted
from tallgrass.errors import InputError, TallgrassError, warn_of_input
from tallgrass.store.listing import file_states
from tallgrass.store.remote import AnyPath, as_path

_OF_WRITERS = re.compile(r"\.|_(temp|tmp|delta_log|spark_metadata|change_data|staging|symlink)")
_NOT_DATA = re.compile(
    r"(?i)(^|/)(readme|licen[cs]e|notes?|changelog|manifest)[^/]*$|\.(md|json|ya?ml|log|crc|py|ini|pdf)$"
)
_TEXT_PART = re.compile(r"(?i)(\.(txt|dat|tab)|(^|/)part-[\w-]+)(\.(gz|bz2|xz))?$")
_DELTA_LOG = "_delta_log"


def matches_of(location: str | os.PathLike[str]) -> list[AnyPath]:
    """The path itself or, of a glob, its matches less what writers leave beside their parts."""
    found, pattern = find_paths(location), os.fspath(location)
    fixed = re.split(r"[*?[]", pattern)[0].rpartition("/")[0]
    names_hidden = re.search("(^|/)[._]", pattern[len(fixed) :])
    if not re.search(r"[*?[]", pattern) or names_hidden or "::" in pattern or as_path(pattern).exists():
        return found
    root = find_paths(fixed or ("/" if pattern.startswith("/") else "."))[0]
    if not all(str(path).startswith(str(root)) for path in found):  # Links lead elsewhere.
        return found
    names = {str(path).removeprefix(str(root)).lstrip("/"): path for path in found}
    hidden = {name: each[2] for name in names if (each := re.search(r"(^|/)([._][^/=]*)/", name))}
    for folder in sorted({each for each in hidden.values() if not _OF_WRITERS.match(each)}):
        warn_of_input(
            f"{location}: the folder {folder} is left out, being hidden by its name. To read it, name it."
        )
    kept = [
        name
        for name, path in names.items()
        if name not in hidden and (by_suffix(path) or not re.search(r"(^|/)[._][^/=]*$", name))
    ]
    if not (kept := _live(root, kept)):
        raise InputError(
            f"{location} matches only files that writers leave beside their data. Check the path."
        )
    return [names[name] for name in kept]


def parts_in(path: AnyPath, options: Options) -> list[AnyPath]:
    """Of a file or a Zarr store, itself."""
    if not path.is_dir() or is_zarr(path):
        return [path]
    everything = list(file_states(path))
    for name in everything:
        if name.startswith(".hoodie/") or re.fullmatch(r"metadata/.*\.metadata\.json", name):
            kind = "a Hudi" if name.startswith(".") else "an Iceberg"
            raise InputError(
                f"{path} is {kind} table, not all of whose files are live. Export it to Parquet."
            )
    names = _live(path, [name for name in everything if not re.search(r"(^|/)[._]", name)])
    kinds = {name: by_suffix(path / name) or known_format(path / name) for name in names}
    parts = [name for name, kind in kinds.items() if kind]
    others = [name for name, kind in kinds.items() if not (kind or _NOT_DATA.search(name))]
    if not parts or "text" in kinds.values():
        parts += [
            name for name in others if _TEXT_PART.search(name) and _may_continue(path, name, parts, options)
        ]
    if not parts:
        raise InputError(
            f"{path} is not a Zarr store, and holds no Parquet, CSV or .npy files. Check the path."
        )
    if left := sorted(set(others) - set(parts)):
        warn_of_input(
            f"{path}: {quoted(left)} can't be among its parts, and is left out. Name the parts, as in *.csv."
        )
    return in_natural_order(path / name for name in parts)


def _may_continue(folder: AnyPath, name: str, parts: Sequence[str], options: Options) -> bool:
    from tallgrass.data.text.layout import find_layout

    try:
        return len({find_layout(folder / each, options).fields for each in (name, *parts[:1])}) == 1
    except TallgrassError:
        return False


def _live(folder: AnyPath, names: list[str]) -> list[str]:
    """Of the files in a Delta table or a partition of it, those that its log has added and not removed."""
    root = as_path(re.sub(r"(/[^/=]+=[^/]*)+$", "", str(folder)))
    if not (root / _DELTA_LOG).is_dir():
        return names
    commits, live = (
        sorted(name for name in file_states(root / _DELTA_LOG) if re.fullmatch(r"\d+\.json", name)),
        set[str](),
    )
    try:
        if not commits or [int(name[:-5]) for name in commits] != list(range(len(commits))):
            raise ValueError("its log is not whole")
        for commit in commits:
            with (root / _DELTA_LOG / commit).open("rb") as file:
                actions = [json.loads(line) for line in file if line.strip()]
            live -= {unquote(each["remove"]["path"]) for each in actions if each.get("remove")}
            live |= {unquote(each["add"]["path"]) for each in actions if each.get("add")}
            for action in actions:
                mapping = ((action.get("metaData") or {}).get("configuration") or {}).get(
                    "delta.columnMapping.mode"
                )
                if (action.get("add") or {}).get("deletionVector") or mapping not in (None, "none"):
                    raise ValueError("it deletes rows or renames columns in its log")
        for name in sorted(live - set(file_states(root)))[:1]:
            raise ValueError(f"{name} is not in it")
    except (ValueError, KeyError, AttributeError) as error:
        raise InputError(
            f"{root} is a Delta table that can't be read by its files ({error}). Open it with the deltalake "
            "package, and pass to_pyarrow_dataset()."
        ) from None
    inside = {
        each.removeprefix(f"{folder}/")
        for name in live
        if (each := f"{root}/{name}").startswith(f"{folder}/")
    }
    inside |= {str(parent) for name in inside for parent in PurePosixPath(name).parents}
    return [name for name in names if name in inside]
