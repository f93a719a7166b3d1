"""The identity of a job's code, and digests of the values that its steps are given."""

import sys
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from tallgrass.identity.code import Walker
from tallgrass.identity.digest import Digest, joined, solid
from tallgrass.identity.findings import Findings
from tallgrass.store.records import Json

KEY_BYTES = 8
# Raise it whenever the same code or value comes to have another digest, as when a class of ours that a model
# holds is moved. A job with older digests is then computed again, and not taken for an edited one.
DIGEST_VERSION = 1


class Identity(NamedTuple):
    variables: Json
    findings: Findings

    def versions(self) -> dict[str, str]:
        """Of the libraries that the code names."""
        packages = {name.partition(".")[0] for name in self.findings.libraries} - sys.stdlib_module_names
        found: dict[str, Any] = {
            name: getattr(sys.modules.get(name), "__dict__", {}).get("__version__") for name in packages
        }
        return {name: found[name] for name in sorted(found) if isinstance(found[name], str)}


class _DataWalker(Walker):
    reads_code = False


def identify(code: Mapping[str, object]) -> Identity:
    """Of functions and lazy inputs, by the names that the user knows them under."""
    walker = _walked(Walker, code)
    return Identity(walker.variables.as_json(), walker.findings)


def survey(code: object, known: Findings | None = None) -> Findings:
    """What it is made of, without hashing anything large."""
    walker = Walker(None, known)
    walker.variable("", code)
    return walker.findings


def digest_of_code(code: object) -> str:
    """Of its code and its constants, without its state."""
    return _walked(Walker, {"": code}).variables.constants().full.hex()


def digest_of_data(value: object, known: Findings | None = None) -> str:
    """Of a value, and of what any function in it captures. Code, state and what is `known` don't count."""
    return _walked(_DataWalker, {"": value}, known).variables.constants().full.hex()


def keys_of_items(items: Sequence[Any], with_code: bool) -> list[bytes]:
    """A short digest of each."""
    code: dict[int, Digest] = {}

    class ItemWalker(_DataWalker):
        def _code(self, value: Any) -> Digest | None:
            if not (with_code and isinstance(value, FunctionType | type)):
                return super()._code(value)
            # Many items share a class, which is read once.
            if id(value) not in code:
                code[id(value)] = solid(Digest(digest_of_code(value).encode()))
            return code[id(value)]

    unused = Findings()
    plain = ItemWalker(unused)

    def key(item: object) -> bytes:
        if type(item) in (int, float, str):
            return joined("", [plain.walk(item)]).full[:KEY_BYTES]
        walker = ItemWalker(unused)
        walker.variable("", item)
        return walker.variables.constants().full[:KEY_BYTES]

    return list(map(key, items))


def _walked(kind: type[Walker], values: Mapping[str, object], known: Findings | None = None) -> Walker:
    found = None
    for _ in range(2):
        walker = kind(found, known)
        for name, value in values.items():
            walker.variable(name, value)
        found = walker.findings
    return walker
