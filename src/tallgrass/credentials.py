"""Finding passwords and keys in users' values and errors, so that no folder, page or log shows one."""

import dataclasses
import os
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FrameType, SimpleNamespace, TracebackType
from typing import Any
from urllib.parse import parse_qs, urlsplit

HIDDEN = "(hidden)"

_PASSWORD = r"pass(?:word|wd|phrase)|pwd|secret|credential|(?:api|access|account|private)[_-]?key"
# These have other meanings too: a token of a text, a pass over the rows.
_AMBIGUOUS = r"token|authorization|(?<![a-z])(?:pass|pw|auth|cookie)"
_PASSWORD_NAME = re.compile(_PASSWORD, re.IGNORECASE)
_AMBIGUOUS_NAME = re.compile(rf"(?:{_AMBIGUOUS})$", re.IGNORECASE)
_QUERY_KEY = re.compile(rf"{_PASSWORD}|sig|token|key", re.IGNORECASE)

_NAME = rf"(?:(?:{_PASSWORD})[\w-]{{0,40}}|{_AMBIGUOUS})"
_QUOTED = r"""(?:"[^"\n]+"|'[^'\n]+'|\{[^}\n]+\})"""
_VALUE = rf"""(?:{_QUOTED}|[^\s=]\S*)"""
# In each, the first group leads up to the credential, which is the second.
_IN_TEXT = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"({_NAME}[ \t]*=[ \t]*)({_VALUE})",
        rf"""({_NAME}["'][ \t]*:[ \t]*)({_QUOTED})""",
        r"(authorization:[ \t]*\w+ +|\bbearer +(?=\S{8}))(\S+)",
        rf"((?:{_PASSWORD})(?:_key)?:[ \t]*)({_VALUE})",
        rf"(--[\w-]{{0,40}}{_NAME} +)({_VALUE})",
        r"(://[^\s/:@]*:)([^\s/]+)(?=@)",
        r"([?&][\w-]{0,40}(?:sig|key)[\w-]{0,40}=)([^\s&]+)",
    )
]
_MOST_MEMBERS, _DEPTH = 256, 4
# A shorter credential is hidden only where it is a whole word. In the environment it is taken for a setting.
_LONG = 8


def host_with_secret(url: str) -> str | None:
    """The URL's host, if it has a password or a signature."""
    for link in map(urlsplit, re.split(r"::(?=\w+://)", url)):
        if link.password is not None or any(map(_QUERY_KEY.search, parse_qs(link.query))):
            return str(link.hostname)
    return None


def is_credential(value: object, name: object = None) -> bool:
    """By the name that it is given under, or by what its text holds."""
    if value is None or isinstance(value, bool):
        return False
    if isinstance(name, str) and _PASSWORD_NAME.search(name):
        return True
    if not isinstance(value, str | os.PathLike):
        return False
    text = os.fsdecode(value)
    if isinstance(name, str) and _AMBIGUOUS_NAME.search(name):
        return True
    return not text.isalnum() and any(pattern.search(text) for pattern in _IN_TEXT)


def format_error(error: BaseException, frames: TracebackType | None = None) -> str:
    """Its traceback without credentials, from these `frames` on if they are given."""
    lines = traceback.format_exception(type(error), error, frames or error.__traceback__)
    return redact_text("".join(lines), error)


def redact_text(text: str, error: BaseException) -> str:
    """Without credentials, those that lie near the error included."""
    return _redact(text, _credentials_near(error))


def redact_error(error: BaseException) -> None:
    """Take the credentials out of its message and its causes', since Dask logs and shows a task's error."""
    known = _credentials_near(error)

    def redacted(value: Any) -> Any:
        with suppress(Exception):
            text = value if isinstance(value, str) else repr(value)
            if (clean := _redact(text, known)) != text:
                return list(map(redacted, value)) if type(value) is list else clean
        return value

    for each in _chain(error):
        message = "".join(traceback.format_exception_only(each))
        if _redact(message, known) == message:
            continue
        each.args = tuple(map(redacted, each.args))
        for name in [*vars(each), "filename", "filename2", "strerror"]:
            if (value := getattr(each, name, None)) is not (clean := redacted(value)):
                setattr(each, name, clean)


def _redact(text: str, known: set[str]) -> str:
    spellings = {spelling for each in known for spelling in (each, repr(each)[1:-1])}
    for each in sorted(spellings, key=len, reverse=True):
        pattern = re.escape(each) if len(each) >= _LONG else rf"(?<!\w){re.escape(each)}(?!\w)"
        text = re.sub(pattern, HIDDEN, text)
    for in_text in _IN_TEXT:
        text = in_text.sub(lambda found: found[0] if HIDDEN in found[2] else found[1] + HIDDEN, text)
    return text


def _credentials_near(error: BaseException) -> set[str]:
    """Those in the environment, and in the variables of the functions that the error came through."""
    known = {
        value
        for name, value in os.environ.items()
        if len(value) >= _LONG and name not in ("PWD", "OLDPWD") and is_credential("", name)
    }
    for each in _chain(error):
        for frame, _ in traceback.walk_tb(each.__traceback__):
            for name, value in _variables_of(frame):
                with suppress(Exception):  # Other people's objects may resent being looked into.
                    known.update(_credentials_in(value, name, _DEPTH))
    return {each for each in known if each.strip() and each != HIDDEN}


def _variables_of(frame: FrameType) -> Iterator[tuple[str | None, object]]:
    """Each without its name, where that says nothing of credentials."""
    code, is_ours = frame.f_code, str(frame.f_globals.get("__name__")).startswith("tallgrass.")
    given = {*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_freevars}
    for name, value in dict(frame.f_locals).items():
        is_telling = not is_ours and (name in given or _PASSWORD_NAME.search(name))
        yield name if is_telling else None, value
    if not is_ours:
        yield from ((name, frame.f_globals.get(name)) for name in code.co_names)


def _credentials_in(value: Any, name: object, depth: int) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        text = os.fsdecode(value)
        if is_credential("", name):
            yield text
        for pattern in _IN_TEXT if len(text) <= 1 << 12 else ():
            for found in pattern.finditer(text):
                # Where it ends depends on the kind of text: a connection string, a URL, a command.
                yield from (found[2].strip("\"'{}"), re.split("[;&,]", found[2])[0])
    elif isinstance(value, int | bytes):
        if is_credential(value, name):
            yield os.fsdecode(value) if isinstance(value, bytes) else str(value)
    elif depth:
        for key, member in _members(value):
            yield from _credentials_in(member, name if is_credential(value, name) else key, depth - 1)


def _members(value: Any) -> list[tuple[object, object]]:
    """With their names. In a list, as of a command's words, the one before stands for that."""
    if dataclasses.is_dataclass(type(value)):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, SimpleNamespace):
        return list(vars(value).items())
    if not isinstance(value, dict | list | tuple) or len(value) > _MOST_MEMBERS:
        return []
    if isinstance(value, Mapping):
        return list(value.items())
    return list(zip(getattr(value, "_fields", None) or names_in_list(value), value, strict=True))


def names_in_list(values: list[Any] | tuple[Any, ...]) -> list[str | None]:
    """For each, the word before it, as in ["--password", "..."] or ("pwd", "...")."""
    words = [each if isinstance(each, str) and re.fullmatch(r"[\w-]+", each) else None for each in values]
    return [None, *words][: len(values)]


def _chain(error: BaseException) -> list[BaseException]:
    found = [error]
    for each in found:
        linked = [each.__cause__, each.__context__]
        linked += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        found += [other for other in linked if other is not None and not any(other is it for it in found)]
    return found
