"""A text file as bytes, cut into whole records. A quoted field may hold line ends."""

import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
from fsspec.compression import compr
from fsspec.utils import infer_compression
from numpy.typing import NDArray

from tallgrass.errors import InputError
from tallgrass.store.listing import reaching
from tallgrass.store.remote import AnyPath

PART_BYTES = 1 << 23
MOST_RECORD_BYTES = 1 << 25
_STRETCH = 1 << 19

_QUOTE, _CR, _LF = b'"\r\n'
_WEIGHT = rb"\{[^\r\n]*'weight': (?:[\w.]+\()?([^,)}\r\n]+)[^\r\n]*\}"


@contextmanager
def open_bytes(path: AnyPath, encoding: str | None = None) -> Iterator[Any]:
    """The text as UTF-8."""
    try:
        with reaching(path), ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            compression = infer_compression(path.name)
            member = {"filename": _only_member(path, file)} if compression == "zip" else {}
            file = stack.enter_context(compr[compression](file, mode="rb", **member))
            yield (
                pa.transcoding_input_stream(pa.PythonFile(file, "r"), encoding, "utf-8") if encoding else file
            )
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding} text ({error}). Pass another encoding (--encoding)."
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError) as error:
        raise InputError(f"{path} can't be read ({error}). Check the file, or save it again.") from error


def is_compressed(path: AnyPath) -> bool:
    return infer_compression(path.name) is not None


def _skip(file: Any, size: int) -> None:
    if file.seekable():
        file.seek(size)
        return
    for start in range(0, size, PART_BYTES):
        file.read(min(PART_BYTES, size - start))


def decode(data: bytes, path: AnyPath, line: int) -> str:
    """`line` is the number of the first."""
    try:
        text = data.decode()
        bad = data.find(b"\0")
    except UnicodeDecodeError as error:
        bad = error.start
    if bad >= 0:
        line += len(line_ends(data[:bad]))
        fault = "is not UTF-8" if data[bad] else "has a NUL byte, so it is damaged or not UTF-8"
        raise InputError(
            f'{path}, line {line}: the text {fault}. Save the file as "CSV UTF-8", or name its '
            "encoding, such as cp1252 or utf-16 (--encoding)."
        )
    return text


def read_at(path: AnyPath, encoding: str | None, offset: int, size: int) -> bytes:
    with open_bytes(path, encoding) as file:
        _skip(file, offset)
        return bytes(file.read(size))


def lines_from(path: AnyPath, offset: int, size: int, first: int) -> bytes:
    """The lines of a plain file that begin in these bytes. The data begins at `first`."""
    with open_bytes(path) as file:
        edges = []
        for edge in (offset, offset + size):
            file.seek(edge - (edge > first))
            if edge > first and len(file.readline(MOST_RECORD_BYTES)) == MOST_RECORD_BYTES:
                raise too_long(path, 0)
            edges.append(file.tell())
        file.seek(edges[0])
        return bytes(file.read(edges[1] - edges[0]))


def runs(
    path: AnyPath, encoding: str | None, delimiter: str, offset: int, line: int
) -> Iterator[tuple[int, int, memoryview]]:
    """The offset, the first line and the bytes of runs of whole records, from this offset and line on."""
    with open_bytes(path, encoding) as file:
        _skip(file, offset)
        data = b""
        while more := file.read(PART_BYTES):
            data += more
            if len(more) < PART_BYTES:
                break
            size, lines = whole_records(data, delimiter)
            if size:
                yield offset, line, memoryview(data)[:size]
                offset, line, data = offset + size, line + lines, data[size:]
            elif len(data) > MOST_RECORD_BYTES:
                raise too_long(path, line)
        if data:
            yield offset, line, memoryview(data)


def whole_records(data: bytes, delimiter: str) -> tuple[int, int]:
    """The bytes and the lines up to the end of the last. Last carriage returns may be half a line end."""
    if b'"' not in data and b"\r" not in data:
        return data.rfind(b"\n") + 1, line_feeds(data)
    ends = line_ends(data[:-2] + data[-2:].rstrip(b"\r"))
    is_whole = ~are_quoted(ends, field_quotes(data, delimiter))
    count = len(ends) - int(is_whole[::-1].argmax()) if is_whole.any() else 0
    return (int(ends[count - 1]) + 1, count) if count else (0, 0)


def are_quoted(places: Any, quotes: Any) -> NDArray[np.bool_]:
    return np.searchsorted(quotes, places) % 2 == 1 if len(quotes) else np.zeros(len(places), bool)


def line_feeds(data: bytes) -> int:
    return sum(int(np.count_nonzero(each == _LF)) for _, each in _stretches(data))


def too_long(path: AnyPath, line: int) -> InputError:
    return InputError(
        f"{path}, line {line}: the row is longer than {MOST_RECORD_BYTES >> 20} MiB. "
        "Look for a quotation mark that is never closed."
    )


def with_weights(data: bytes) -> bytes:
    """With each edge's weight, or 1, in place of the dict that NetworkX writes."""
    return re.sub(rb"\{[^\r\n]*\}", b"1", re.sub(_WEIGHT, rb"\1", data))


def single_spaced(data: bytes) -> bytes:
    """With one space between the cells of each line, where there were runs of spaces and tabs."""
    codes = np.frombuffer(data := data.replace(b"\t", b" "), np.uint8)
    is_gap = codes <= ord(" ")
    if not (is_gap[:1].any() or (is_gap[1:] & is_gap[:-1]).any() or data.endswith(b" ")):
        return data
    is_space = codes == ord(" ")
    if b'"' in data:
        is_space &= ~are_quoted(np.arange(len(codes)), field_quotes(data, " "))
    is_break = (codes == _LF) | (codes == _CR)
    kept = ~(is_space & np.append(True, (is_space | is_break)[:-1]))
    codes, is_space, is_break = codes[kept], is_space[kept], is_break[kept]
    return bytes(codes[~(is_space & np.append(is_break[1:], True))])


def line_ends(data: bytes) -> NDArray[np.int32]:
    """Python's csv module writes two carriage returns before a line feed, unless it is told not to."""
    if b"\r" not in data:
        return _places(data, _LF)
    return _places(data.replace(b"\r\r\n", b"  \n").replace(b"\r\n", b" \n").replace(b"\r", b"\n"), _LF)


def _places(data: bytes, code: int) -> NDArray[np.int32]:
    found = [(start + np.flatnonzero(codes == code)).astype(np.int32) for start, codes in _stretches(data)]
    return np.concatenate([np.zeros(0, np.int32), *found])


def _stretches(data: bytes) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    """What is computed from each stays in the cache."""
    codes = np.frombuffer(data, np.uint8)
    return ((start, codes[start : start + _STRETCH]) for start in range(0, len(codes), _STRETCH))


def field_quotes(data: bytes, delimiter: str) -> NDArray[np.integer[Any]]:
    """The quotation marks that open and close fields, without those inside a plain one, as in 5" pipe."""
    if b'"' not in data:
        return np.zeros(0, np.intp)
    quotes = _places(data, _QUOTE)
    before = np.frombuffer(data, np.uint8)[quotes[2 * (quotes[0] == 0) :: 2] - 1]
    if not before.tobytes().translate(None, f'{delimiter}"\r\n'.encode()):
        return quotes
    quoted = re.compile(rf'"(?<![^{re.escape(delimiter)}\r\n]")[^"]*(?:""[^"]*)*("|\Z)'.encode())
    return np.array(
        [at for field in quoted.finditer(data) for at in (field.start(), field.start(1))], np.intp
    )


def _only_member(path: AnyPath, file: Any) -> str:
    """fsspec would take the first of several."""
    members = [
        member
        for member in zipfile.ZipFile(file).infolist()
        if not member.is_dir()
        and not any(name.startswith((".", "__MACOSX")) for name in member.filename.split("/"))
    ]
    if len(members) != 1:
        listed = ", ".join(member.filename for member in members[:10]) or "nothing"
        raise InputError(
            f"{path} must hold one file, but holds {listed}. Unpack it, and name the file to read."
        )
    if members[0].flag_bits & 1:
        raise InputError(f"{path} needs a password. Unpack it first.")
    return members[0].filename
