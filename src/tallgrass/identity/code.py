"""The walk through functions, classes and modules: their code, and every value that the code names."""

import os
import re
import sys
from collections.abc import Hashable
from contextlib import AbstractContextManager, suppress
from functools import cached_property, partial
from pathlib import Path
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from tallgrass.identity import contents, graphs, packages
from tallgrass.identity.bytecode import read_code
from tallgrass.identity.digest import NOTHING, Digest, combine
from tallgrass.identity.walker import ValueWalker
from tallgrass.store.values import is_value_class

_ACCESSORS = (property, cached_property, staticmethod, classmethod)
_SETTINGS = (type(None), bool, int, float, str, tuple, np.ndarray)
# What Python puts in a class for its fields.
_MACHINERY = ("member_descriptor", "getset_descriptor", "_tuplegetter")


class Walker(ValueWalker):
    # If not, a function counts only for the values that it captures.
    reads_code = True

    def in_graph(self) -> AbstractContextManager[None]:
        return self._inside(_in_graph=True)

    def _see_text(self, text: str | os.PathLike[str]) -> None:
        if self.reads_code and not self._in_graph:
            self.findings.texts[text if isinstance(text, str) else Path(text)] = None

    def _code(self, value: Any) -> Digest | None:
        if isinstance(value, FunctionType):
            return (
                self._function(value) if packages.is_users_function(value) else self._library_function(value)
            )
        if isinstance(value, type):
            return self._class(value) if packages.is_users_class(value) else self._by_name(value)
        if isinstance(value, ModuleType):
            return self._module(value, frozenset())
        if isinstance(value, partial):
            return self._partial(value)
        if isinstance(value, MethodType):
            return combine("method", map(self.walk, (value.__func__, value.__self__)))
        if isinstance(value, _ACCESSORS):
            return self.walk(
                tuple(getattr(value, name, None) for name in ("fget", "fset", "func", "__func__"))
            )
        if isinstance(value, SimpleNamespace) or packages.is_users_class(type(value)):
            return self._instance(value)
        if graphs.is_lazy(value):
            with self.in_graph():
                return graphs.walk_lazy(self, value)
        return self._by_name(value) if isinstance(value, np.ufunc) or _is_from_library(value) else None

    def _function(self, function: FunctionType) -> Digest:
        self._note_name(function)
        code, names = read_code(function.__code__), function.__globals__
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

        def key(scope: str, name: str) -> Hashable:
            if scope == "local":
                return id(cells[name]) if name in cells else (id(function), name)
            return (id(names), name) if scope == "global" else name

        for scope, name, use in code.uses:
            self.findings.uses[key(scope, name)].add(use)
        own = self._in_order(Digest(code.digest if self.reads_code else b"function"))
        found = [(name, value, key("local", name)) for name, value in _defaults(function).items()]
        for name, cell in cells.items():
            self.findings.met[id(cell)] = cell
            with suppress(ValueError):  # It has no value yet.
                found += [(name, cell.cell_contents, id(cell))] * (id(cell) not in self._known)
        if self.reads_code:
            package = names.get("__package__")
            found += [(name, names[name], key("global", name)) for name in code.globals if name in names]
            texts = [*code.texts, *(each for _, each, _ in found if type(each) is str)]
            found += [
                (name, names[name], key("global", name))
                for name in _evaluated_names(texts, code.words)
                if name in names and name not in code.globals
            ]
            for name, up in code.imports:
                found.append((name, module := packages.import_users_module(name, up, package), None))
                if module is None and not up:
                    self.findings.libraries.add(name)
            if "argv" in code.words:
                found.append(("sys.argv", sys.argv[1:], None))
            self.findings.texts |= dict.fromkeys(code.texts)
            self.findings.reads_environment |= not code.words.isdisjoint(("environ", "getenv"))
            found += [(name, each, name) for name, each in vars(function).items()]
        parts = []
        with self._in_users_code():
            for name, value, uses in found:
                if isinstance(value, ModuleType):
                    with self._inside(_name=name):
                        parts.append(self._module(value, code.words))
                        self._record(parts[-1])
                elif name not in ("__name__", "__file__"):
                    parts.append(self.variable(name, value, uses))
        return own._replace(files=combine("", parts).files)

    def _module(self, module: ModuleType, words: frozenset[str], depth: int = 4) -> Digest:
        """Of the user's, the members that `words` may name; or all, if it is handed on whole."""
        if not packages.is_users_module(module):
            self.findings.libraries.add(module.__name__)
            return Digest(module.__name__.encode())
        members = {name: each for name, each in vars(module).items() if not name.startswith("__")}
        parts = []
        for name in sorted(members.keys() & words or members) if self.reads_code and depth else ():
            if isinstance(members[name], ModuleType):
                parts.append(self._module(members[name], words, depth - 1))
                continue
            self.findings.names[module.__name__, name] = None
            # Through its module, a variable is an attribute too.
            key, uses = (id(vars(module)), name), self._survey.uses if self._survey else self.findings.uses
            uses[key] |= uses[name]
            parts.append(self.variable(name, members[name], key))
        return Digest(b"module", files=combine("", parts).files)

    def _partial(self, call: partial[Any]) -> Digest:
        function, parts = call.func, [self.walk(call.func)]
        if not (isinstance(function, FunctionType) and packages.is_users_function(function)):
            return combine("partial", [*parts, self.walk((*call.args, *call.keywords.items()))])
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
        given = [(names[at] if at < len(names) else "arguments", each) for at, each in enumerate(call.args)]
        given += call.keywords.items()
        parts += [self.variable(name, each, (id(function), name)) for name, each in given]
        return self._in_order(combine(f"partial {[name for name, _ in given]}", parts))

    def _class(self, kind: type) -> Digest:
        self._note_name(kind)
        if is_value_class(kind):
            self.findings.classes[kind.__qualname__] = kind
        members = {
            name: each
            for name, each in vars(kind).items()
            if type(each).__name__ not in _MACHINERY
            and (not name.startswith("__") or isinstance(each, (FunctionType, *_ACCESSORS)))
        }
        with self._in_users_code():
            parts = list(map(self.walk, kind.__bases__))
            for name, each in members.items() if self.reads_code else ():
                parts.append(self.variable(name, each, None if isinstance(each, _ACCESSORS) else name))
        return self._in_order(combine("class", [each for each in parts if each != NOTHING]))

    def _instance(self, value: Any) -> Digest:
        with self._in_users_code():
            parts = [self.walk(type(value)), self._container(value) or NOTHING]
            if isinstance(value, int | float | str | bytes):
                parts.append(self.walk(value.__getnewargs__()))
            for name, each in contents.attributes_of(value).items():
                parts.append(self.variable(name, each, name))
        return self._in_order(combine("instance", [each for each in parts if each != NOTHING]))

    def _library_function(self, function: FunctionType) -> Digest:
        """One that a library made for the occasion, as a decorator does, is known by what it closes over."""
        if _is_from_library(function):
            return self._by_name(function)
        self._note_name(function)
        shown, inner = [function.__code__.co_name, vars(function).get("__wrapped__")], list[object]()
        for cell in function.__closure__ or ():
            with suppress(ValueError):
                each = cell.cell_contents
                (shown if callable(each) or isinstance(each, _SETTINGS) else inner).append(each)
        return combine("closure", [self.walk(tuple(shown)), self._private(inner)])

    def _by_name(self, thing: Any) -> Digest:
        module = getattr(thing, "__module__", None) or ""
        self.findings.libraries.add(module)
        # Without its private modules, between which a library moves things.
        public = "tallgrass" if module.startswith("tallgrass.") else module.partition("._")[0]
        return Digest(f"{public}:{getattr(thing, '__qualname__', thing.__name__)}".encode())

    def _note_name(self, thing: Any) -> None:
        if thing.__module__ != "__main__" and packages.is_importable(thing):
            self.findings.names[thing.__module__, thing.__qualname__] = None

    def _in_users_code(self) -> AbstractContextManager[None]:
        # It counts in full even where a library keeps it privately.
        return self._inside(_in_graph=False, _state=None if self._state and self._state[1] else self._state)


def _is_from_library(thing: Any) -> bool:
    """Whether it is something callable that a library holds under its name."""
    return (
        callable(thing)
        and packages.is_importable(thing)
        and not packages.is_users_module(sys.modules[thing.__module__])
    )


def _evaluated_names(texts: list[str], words: frozenset[str]) -> list[str]:
    """Those that a library may look up among the globals, as in `frame.query("x > @cut")` or a formula."""
    evaluates = not words.isdisjoint(("eval", "exec", "globals", "evaluate"))
    names = [
        name
        for text in texts
        for name in re.findall(r"\w+" if evaluates or "~" in text else r"(?<=@)\w+", text)
    ]
    return list(dict.fromkeys(names))


def _defaults(function: FunctionType) -> dict[str, Any]:
    code, values = function.__code__, function.__defaults__ or ()
    names = code.co_varnames[code.co_argcount - len(values) : code.co_argcount]
    return dict(zip(names, values, strict=False)) | (function.__kwdefaults__ or {})
