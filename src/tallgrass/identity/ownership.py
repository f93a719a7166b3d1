"""Telling the user's own code from the libraries'."""

import importlib
import importlib.util
import site
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any


def is_users_module(module: ModuleType | None) -> bool:
    """A script, a notebook, or a file that was not installed as a package."""
    if module is None:
        return False
    names = vars(module)
    if file := names.get("__file__") or next(iter(names.get("__path__", ())), None):
        return module.__name__ == "__main__" or _is_users_file(file)
    top, dot, _ = module.__name__.partition(".")
    return is_users_module(sys.modules.get(top)) if dot else top not in sys.stdlib_module_names


def is_users_function(function: FunctionType) -> bool:
    file = function.__code__.co_filename
    # Code that was compiled from a string belongs to the module that it was run in.
    if file.startswith("<"):
        module = function.__globals__.get("__name__", "")
        return module not in sys.modules or is_users_module(sys.modules[module])
    return _is_users_file(file)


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


def imported_by_user(name: str, level: int, package: str | None) -> ModuleType | None:
    """The module that an import inside a function gives, if it is the user's. It is imported now."""
    with suppress(ImportError, ValueError):
        name = importlib.util.resolve_name("." * level + name, package)
        top = name.partition(".")[0]
        spec = None if top in sys.modules else importlib.util.find_spec(top)
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
        if is_users_module(sys.modules.get(top)) or any(_is_users_file(each) for each in places if each):
            return importlib.import_module(name)
    return None


@cache
def _is_users_file(file: str) -> bool:
    if file in ("built-in", "frozen"):
        return False
    path = Path(file).resolve()
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not (installed or any(map(path.is_relative_to, _library_folders())))


@cache
def _library_folders() -> list[Path]:
    folders = [sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"), site.getusersitepackages()]
    return [Path(__file__).resolve().parents[1], *(Path(each).resolve() for each in folders)]
