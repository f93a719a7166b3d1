"""A text file as bytes, cut into whole records. A quoted field may hold line ends."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallgrass.errors import InputError
from tallgrass.store.listing import reaching
from tallgrass.store.remote import AnyPath

PART_BYTES = 1 << 23
MOST_RECORD_BYTES = 1 << 25
_STRETCH = 1 << 19

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
COMPRESSED = (*_OPENERS, ".zip")
_QUOTE, _CR, _LF = b'"\r\n'
_WEIGHT = rb"\{[^\r\n]*'weight': (?:[\w.]+\()?([^,)}\r\n]+)[^\r\n]*\}"


@contextmanager
def open_bytes(path: AnyPath, encoding: str | None = None) -> Iterator[Any]:
    """The text as UTF-8. Unless it was so on disk, and uncompressed, it seeks only by reading on."""
    suffix = path.suffix.lower()
    try:
        with reaching(path), ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            if suffix == ".zip":
                archive = stack.enter_context(zipfile.ZipFile(file))
                file = stack.enter_context(archive.open(_only_member(path, archive)))
            elif suffix in _OPENERS:
                file = stack.enter_context(_OPENERS[suffix](file, "rb"))
            yield file if encoding is None else _Recoded(io.TextIOWrapper(file, encoding, newline=""))
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding} text ({error}). Pass another encoding (--encoding)."
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError) as error:
        raise InputError(f"{path} can't be read ({error}). Check the file, or save it again.") from error


class _Recoded:
    def __init__(self, text: io.TextIOWrapper) -> None:
        self._text, self._held, self._position = text, b"", 0

    def read(self, size: int) -> bytes:
        held = self._held + self._text.read(max(0, size - len(self._held))).encode()
        self._held, self._position = held[size:], self._position + min(size, len(held))
        return held[:size]

    def seek(self, offset: int) -> None:
        while self.read(min(offset - self._position, PART_BYTES)):
            pass


def decoded(data: bytes, path: AnyPath, line: int) -> str:
    """`line` is the number of the first."""
    try:
        text = data.decode()
        bad = data.find(b"\0")
    except UnicodeDecodeError as error:
        bad = error.start
    if bad >= 0:
        line += len(line_ends(data[:bad]))
        raise InputError(
            f'{path}, line {line}: the text is not UTF-8. Save the file as "CSV UTF-8", or name its '
            "encoding, such as cp1252 or utf-16 (--encoding)."
        )
    return text


def read_at(path: AnyPath, encoding: str | None, offset: int, size: int) -> bytes:
    with open_bytes(path, encoding) as file:
        file.seek(offset)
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
        file.seek(offset)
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
    """The bytes and the lines up to the end of the last. A last carriage return may be half a line end."""
    if b'"' not in data and b"\r" not in data:
        return data.rfind(b"\n") + 1, line_feeds(data)
    ends = line_ends(data)[: -1 if data.endswith(b"\r") else None]
    whole = np.flatnonzero(np.searchsorted(field_quotes(data, delimiter), ends) % 2 == 0)
    return (int(ends[whole[-1]]) + 1, int(whole[-1]) + 1) if len(whole) else (0, 0)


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
        is_space &= np.searchsorted(field_quotes(codes.tobytes(), " "), np.arange(len(codes))) % 2 == 0
    is_break = (codes == _LF) | (codes == _CR)
    kept = ~(is_space & np.append(True, (is_space | is_break)[:-1]))
    codes, is_space, is_break = codes[kept], is_space[kept], is_break[kept]
    return bytes(codes[~(is_space & np.append(is_break[1:], True))])


def line_ends(data: bytes) -> NDArray[np.intp]:
    codes, ends = np.frombuffer(data, np.uint8), _places(data, _LF)
    if b"\r" not in data:
        return ends
    returns = _places(data, _CR)
    lone = returns[codes[np.minimum(returns + 1, len(codes) - 1)] != _LF]
    return np.union1d(ends, lone) if len(lone) else ends


def _places(data: bytes, code: int) -> NDArray[np.intp]:
    found = [start + np.flatnonzero(codes == code) for start, codes in _stretches(data)]
    return np.concatenate([np.zeros(0, np.intp), *found])


def _stretches(data: bytes) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    """What is computed from each stays in the cache."""
    codes = np.frombuffer(data, np.uint8)
    return ((start, codes[start : start + _STRETCH]) for start in range(0, len(codes), _STRETCH))


def field_quotes(data: bytes, delimiter: str) -> NDArray[np.intp]:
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


def _only_member(path: AnyPath, archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    members = [
        member
        for member in archive.infolist()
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
    return members[0]
