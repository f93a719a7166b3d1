"""Which files in a folder, or among a glob's matches, are the parts of a table."""

import os
import re
from collections.abc import Sequence

from tallgrass.data.files import FileSet, find_paths, in_natural_order, is_zarr
from tallgrass.data.formats import by_suffix, known_format
from tallgrass.data.options import Options
from tallgrass.data.source import quoted
from tallgrass.data.table_logs import Logs
from tallgrass.errors import InputError, TallgrassError
from tallgrass.store.listing import file_states
from tallgrass.store.remote import AnyPath, RemotePath, as_path, each_at_once

_OF_WRITERS = re.compile(r"\.|_(temp|tmp|delta_log|spark_metadata|change_data|staging|symlink)|__")
_NOT_DATA = re.compile(
    r"(?i)(^|/)(readme|licen[cs]e|notes?|changelog|manifest)[^/]*$|\.(md|json|ya?ml|log|crc|py|ini|pdf)$"
)
_TEXT_PART = re.compile(r"(?i)(\.(txt|dat|tab)|(^|/)part-[\w-]+)(\.(gz|bz2|xz))?$")
_WILDCARD = re.compile(r"[*?[]")


def find_files(locations: Sequence[str | os.PathLike[str]], options: Options) -> FileSet:
    """Of paths, globs and folders. A file that is named by itself is read, whatever stands around it."""
    logs, found = Logs(), list[AnyPath]()
    matched = [(path, _is_glob(each)) for each in locations for path in find_matches(each)]
    is_remote = isinstance(matched[0][0], RemotePath)
    inside = each_at_once(
        is_remote, lambda path: _find_parts(path, options, logs), [path for path, _ in matched]
    )
    for (path, is_match), parts in zip(matched, inside, strict=True):
        found += parts if parts is not None else logs.keep_live([path]) if is_match else [path]
    if not found:
        raise InputError(f"{locations[0]} has no file that its table's log counts as live. Check the path.")
    # Opened again, the same names must give the same partitions.
    is_folder = len(matched) == 1 and inside[0] is not None
    return FileSet(tuple(found), matched[0][0] if is_folder else None, logs.find_partitions(found))


def find_matches(location: str | os.PathLike[str]) -> list[AnyPath]:
    """The path itself or, of a glob, its matches less what writers leave beside their parts."""
    found, pattern = find_paths(location), os.fspath(location)
    fixed = _WILDCARD.split(pattern)[0].rpartition("/")[0]
    if not _is_glob(pattern) or re.search("(^|/)[._]", pattern[len(fixed) :]) or "::" in pattern:
        return found
    root = find_paths(fixed or ("/" if pattern.startswith("/") else "."))[0]
    if not all(str(path).startswith(str(root)) for path in found):  # Links lead elsewhere.
        return found
    names = {str(path).removeprefix(str(root)).lstrip("/"): path for path in found}
    if not (kept := _leave_out_hidden(root, list(names))):
        raise InputError(
            f"{location} matches only files that writers leave beside their data. Check the path."
        )
    return [names[name] for name in kept]


def _is_glob(location: str | os.PathLike[str]) -> bool:
    return bool(_WILDCARD.search(os.fspath(location))) and not as_path(location).exists()


def _leave_out_hidden(root: AnyPath, names: list[str]) -> list[str]:
    """Those that writers leave. Others that are hidden by their names may or may not be meant."""
    kept = []
    for name in names:
        hidden = [each for each in name.split("/") if each[0] in "._" and "=" not in each]
        if not hidden:
            kept.append(name)
        elif by_suffix(root / name) and not any(map(_OF_WRITERS.match, hidden)):
            raise InputError(
                f"{root / name} looks like data, but {hidden[0]} is hidden by its name. Give the parts as a "
                "list, with it or without."
            )
    return kept


def _find_parts(path: AnyPath, options: Options, logs: Logs) -> list[AnyPath] | None:
    """None for a file or a Zarr store."""
    if not path.is_dir() or is_zarr(path):
        return None
    everything = list(file_states(path))
    logs.note_listing(path, everything)
    names = {path / name: name for name in _leave_out_hidden(path, everything)}
    kinds = {names[each]: by_suffix(each) or known_format(each) for each in logs.keep_live(list(names))}
    parts = [name for name, kind in kinds.items() if kind]
    others = [name for name, kind in kinds.items() if not (kind or _NOT_DATA.search(name))]
    if not parts or "text" in kinds.values():
        parts += [
            name for name in others if _TEXT_PART.search(name) and _may_continue(path, name, parts, options)
        ]
    if not parts and names and not kinds:
        return []
    if not parts:
        raise InputError(
            f"{path} is not a Zarr store, and holds no Parquet, CSV or .npy files. Check the path."
        )
    if left := sorted(set(others) - set(parts)):
        raise InputError(
            f"{path}: {quoted(left)} may or may not be among its parts. Name those that are, as in "
            f"{path}/*{(path / parts[0]).suffix} or {path}/*."
        )
    return in_natural_order(path / name for name in parts)


def _may_continue(folder: AnyPath, name: str, parts: Sequence[str], options: Options) -> bool:
    from tallgrass.data.text.layout import find_layout

    try:
        return len({find_layout(folder / each, options).fields for each in (name, *parts[:1])}) == 1
    except TallgrassError:
        return False
