"""What a function's compiled code does and names, apart from its comments, lines and file."""

import dis
from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

import xxhash

# They follow from the layout of the source, or from whether a module was imported in the same cell.
_IDLE = {"NOP", "RESUME", "EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOT_TAKEN"}
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_SCOPES = {"GLOBAL": "global", "NAME": "global", "FAST": "local", "DEREF": "local", "ATTR": "attribute"}
_SET_UP = ("__init__", "__post_init__", "__new__", "__setstate__")

# Beside these, a use may be the name of a method that is called on the variable.
READ, SET, ADDED_TO, FILLED = "is read", "is set", "is added to", "is filled"


class Bytecode(NamedTuple):
    """`uses` holds (scope, name, use), and `words` all that may name an attribute of a module.

    `texts` are the strings that it loads.
    """

    digest: bytes
    globals: tuple[str, ...]
    words: frozenset[str]
    imports: tuple[tuple[str, int], ...]
    uses: frozenset[tuple[str, str, str]]
    texts: tuple[str, ...]


def read_code(code: CodeType) -> Bytecode:
    return _read(code, code.co_name in _SET_UP)


@lru_cache(maxsize=4096)
def _read(code: CodeType, sets_up: bool) -> Bytecode:
    names, texts = dict[str, None](), dict[str, None]()
    words, imports, uses = set[str](), [], set[tuple[str, str, str]]()
    for part in _nested(code):
        steps = _steps(part)
        words.update(part.co_names, (each for each in part.co_consts if isinstance(each, str)))
        names |= {step.argval: None for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        texts |= dict.fromkeys(_texts_in([step.argval for step in steps if step.opcode in dis.hasconst]))
        imports += [
            (step.argval, steps[at - 2].argval)
            for at, step in enumerate(steps)
            if step.opname == "IMPORT_NAME"
        ]
        uses.update(
            (scope, name, use)
            for scope, name, use in _uses(part, steps, code.co_freevars)
            if not (sets_up and scope == "attribute" and use in (SET, ADDED_TO, FILLED))
        )
    return Bytecode(
        _digest(code), tuple(names), frozenset(words), tuple(imports), frozenset(uses), tuple(texts)
    )


def _texts_in(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, list | tuple | frozenset):
        for each in sorted(constant, key=ascii) if isinstance(constant, frozenset) else constant:
            yield from _texts_in(each)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in _IDLE]


def _digest(code: CodeType) -> bytes:
    steps = _steps(code)

    def place(offset: int) -> int:
        return bisect_left(steps, offset, key=lambda step: step.offset)

    def operand(step: dis.Instruction) -> object:
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            return place(step.argval)
        if step.opcode in dis.hasconst:
            return _constant(code.co_consts[step.arg or 0])
        return step.argval if step.opcode in dis.hasname else step.arg

    count = code.co_argcount + code.co_kwonlyargcount
    handlers: Any = vars(dis.Bytecode(code))["exception_entries"]
    shape = (
        [(step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), operand(step)) for step in steps],
        [(place(each.start), place(each.end), place(each.target)) for each in handlers],
        (code.co_varnames[:count], code.co_argcount, code.co_flags & 0xC),
    )
    return xxhash.xxh3_128_digest(ascii(shape).encode())


def _constant(value: object) -> object:
    if isinstance(value, CodeType):
        return _digest(value)
    if isinstance(value, frozenset):
        return sorted(map(ascii, value))
    return hex(value) if type(value) is int else value


def _uses(
    code: CodeType, steps: list[dis.Instruction], free: tuple[str, ...]
) -> Iterator[tuple[str, str, str]]:
    """The target of an assignment is found by its place in the source, which its loads share."""
    stores = {step.positions for step in steps if step.opname.startswith("STORE_")}
    loads = {step.positions for step in steps if step.opname.startswith("LOAD_")}
    indexed = {
        _start(step) for step in steps if step.opname in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
    }
    for at, step in enumerate(steps):
        verb, _, kind = step.opname.replace("LOAD_METHOD", "LOAD_ATTR").partition("_")
        scope = _SCOPES.get(kind.partition("_")[0])
        if scope is None or verb not in ("LOAD", "STORE"):
            continue
        name, after = step.argval if isinstance(step.argval, str) else step.argval[-1], steps[at + 1]
        if verb == "STORE":
            if kind in ("GLOBAL", "ATTR") or (kind == "DEREF" and name in free):
                yield scope, name, ADDED_TO if step.positions in loads else SET
            continue
        if not isinstance(step.argval, str):  # Two loads in one instruction.
            yield scope, step.argval[0], READ
        if after.opname in _ATTRIBUTE:
            yield scope, name, after.argval
        elif _start(step) in indexed:
            yield scope, name, FILLED
        elif step.positions in stores and not kind.startswith("FAST"):
            yield scope, name, ADDED_TO
        else:
            yield scope, name, READ
            if after.opcode in dis.hasconst and _ends_with_out(code.co_consts[after.arg or 0]):
                yield scope, name, SET


def _ends_with_out(keywords: object) -> bool:
    """As in `np.negative(x, out=buffer)`."""
    return isinstance(keywords, tuple) and keywords[-1:] == ("out",)


def _start(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)
