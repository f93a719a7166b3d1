"""Telling the user's own code from installed packages, and the versions of those."""

import csv
import importlib
import importlib.metadata
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

# Their versions decide a result's bits. Under other ones a job goes on, with a warning.
CORE_PACKAGES = ("tallgrass", "numpy", "scipy", "zarr")


@cache
def core_versions() -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in CORE_PACKAGES}


def versions_of(modules: Iterable[str]) -> dict[str, str]:
    """Of the packages that they are in, by the names under which those are imported."""
    packages = {name.partition(".")[0] for name in modules} - {*sys.stdlib_module_names, *CORE_PACKAGES, ""}
    found = {name: _version_of(name) for name in sorted(packages)}
    return {name: version for name, version in found.items() if isinstance(version, str)}


def _version_of(package: str) -> object:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    with suppress(importlib.metadata.PackageNotFoundError):
        if distributions := _distributions(tuple(sys.path)).get(package):
            return " ".join(map(importlib.metadata.version, sorted(set(distributions))))
    return getattr(sys.modules.get(package), "__dict__", {}).get("__version__")


@cache
def _distributions(search_path: tuple[str, ...]) -> Mapping[str, list[str]]:
    return importlib.metadata.packages_distributions()


def is_users_module(module: ModuleType | None) -> bool:
    """A script, a notebook, or a file that was not installed as a package."""
    if module is None:
        return False
    names = vars(module)
    if file := names.get("__file__") or next(iter(names.get("__path__", ())), None):
        return module.__name__ == "__main__" or is_users_file(file)
    top, dot, _ = module.__name__.partition(".")
    return is_users_module(sys.modules.get(top)) if dot else top not in sys.stdlib_module_names


def is_users_function(function: FunctionType) -> bool:
    file = function.__code__.co_filename
    # Code that was compiled from a string belongs to the module that it was run in.
    if file.startswith("<"):
        module = function.__globals__.get("__name__", "")
        return module not in sys.modules or is_users_module(sys.modules[module])
    return is_users_file(file)


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    if module is not None:
        return is_users_module(module)
    return any(isinstance(each, FunctionType) for each in vars(kind).values())


def is_importable(thing: Any) -> bool:
    """Whether its module holds it under its name, so that the name says what it is."""
    found: Any = sys.modules.get(getattr(thing, "__module__", None) or "")
    for part in getattr(thing, "__qualname__", "<").split("."):
        found = getattr(found, part, None)
    return found is thing


def import_users_module(name: str, level: int, package: str | None) -> ModuleType | None:
    """The module that an import inside a function gives, if it is the user's. It is imported now."""
    with suppress(ImportError, ValueError):
        name = importlib.util.resolve_name("." * level + name, package)
        top = name.partition(".")[0]
        spec = None if top in sys.modules else importlib.util.find_spec(top)
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
        if is_users_module(sys.modules.get(top)) or any(is_users_file(each) for each in places if each):
            return importlib.import_module(name)
    return None


@lru_cache(maxsize=1 << 14)
def is_users_file(file: str) -> bool:
    if file in ("built-in", "frozen") or file.startswith("<frozen"):
        return False
    path = Path(file).resolve()
    if {"site-packages", "dist-packages"} & set(path.parts):
        return False
    return not any(
        each in _library_folders() or each in _installed_in(each.parent) for each in (path, *path.parents)
    )


@lru_cache(maxsize=1 << 10)
def _installed_in(folder: Path) -> set[Path]:
    """What an installer has put directly in a folder of the search path, as `pip --target` does."""
    if folder not in (Path(each).resolve() for each in sys.path):
        return set()
    records = (each.read_text("utf-8").splitlines() for each in folder.glob("*.dist-info/RECORD"))
    return {folder / row[0].partition("/")[0] for lines in records for row in csv.reader(lines) if row}


@cache
def _library_folders() -> list[Path]:
    folders = [sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"), site.getusersitepackages()]
    return [Path(__file__).resolve().parents[1], *(Path(each).resolve() for each in folders)]
