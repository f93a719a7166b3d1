"""The identity of a job's code, and digests of the values that its steps are given."""

from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tallgrass.identity.code import Walker
from tallgrass.identity.digest import STATE_SUFFIX, Digest, Findings, combine

# Raise it whenever the same code or value comes to have another digest. A job with older digests is then
# computed again, and not taken for an edited one.
DIGEST_VERSION = 2


class Identity(NamedTuple):
    """A digest for each name in the code, and one for each variable of the environment that it reads."""

    digests: dict[str, str]
    environment: dict[str, str]
    findings: Findings


class _DataWalker(Walker):
    reads_code = False


def identify(code: Mapping[str, object]) -> Identity:
    """Of functions and lazy inputs, by the names that the user knows them under."""
    walker = _walk_twice(Walker, code)
    environment = walker.findings.environment()
    digests = walker.variables.by_name()
    digests |= {f"${name}{STATE_SUFFIX}": digest for name, digest in environment.items()}
    return Identity(digests, environment, walker.findings)


def survey(code: object, known: Findings | None = None) -> Findings:
    """What it is made of, without hashing anything large."""
    walker = Walker(None, known)
    walker.variable("", code)
    return walker.findings


def digest_of_code(code: object) -> str:
    """Of its code and its constants, without its state."""
    return _walk_twice(Walker, {"": code}).variables.hash_constants().hex()


def digest_of_data(value: object, known: Findings | None = None) -> str:
    """Of a value, and of what any function in it captures. Code, state and what is `known` don't count."""
    return _walk_twice(_DataWalker, {"": value}, known).variables.hash_constants().hex()


def keys_of_items(items: Sequence[Any], with_code: bool) -> NDArray[np.uint64]:
    """A short digest of each."""
    code: dict[int, Digest] = {}

    class ItemWalker(_DataWalker):
        def _code(self, value: Any) -> Digest | None:
            if not (with_code and isinstance(value, FunctionType | type)):
                return super()._code(value)
            # Many items share a class, which is read once.
            if id(value) not in code:
                code[id(value)] = Digest(digest_of_code(value).encode())
            return code[id(value)]

    unused = Findings()
    plain = ItemWalker(unused)

    def key(item: object) -> int:
        if type(item) in (int, float, str):
            digest = combine("", [plain.walk(item)]).hash
        else:
            walker = ItemWalker(unused)
            walker.variable("", item)
            digest = walker.variables.hash_constants()
        return int.from_bytes(digest[:8], "little")

    return np.fromiter(map(key, items), np.uint64, len(items))


def _walk_twice(kind: type[Walker], values: Mapping[str, object], known: Findings | None = None) -> Walker:
    """The first walk learns how each variable is used, which decides whether it counts."""
    found = None
    for _ in range(2):
        walker = kind(found, known)
        for name, value in values.items():
            walker.variable(name, value)
        found = walker.findings
    return walker
