"""What a text file of edges says of its header and its direction."""

import re
from collections.abc import Sequence

from tallgrass.data.options import Options
from tallgrass.data.text.header import is_header
from tallgrass.data.text.layout import TextLayout, find_layout
from tallgrass.data.text.parsing import find_line, parse_head
from tallgrass.data.text.parts import read_runs
from tallgrass.data.text.records import read_at
from tallgrass.errors import InputError
from tallgrass.store.remote import AnyPath

_HEAD_BYTES = 1 << 14


def edge_options(path: AnyPath, options: Options) -> Options:
    """Ids may be any text, so a first row is an edge unless something shows that it is not."""
    lines = _head(path, options).splitlines()[options.skip_rows or 0 :]
    first = next((line for line in map(bytes.strip, lines) if line[:1] not in b"#%"), b"")
    if re.search(rb"[\s,;|]\{('.*)?\}$", first):
        options = options._replace(attributes=True)
    if options.header is not None:
        return options
    layout = find_layout(path, options._replace(header=False))
    facts, batch = parse_head(layout)
    if len(layout.names) < 2 or not facts.rows:
        return options._replace(header=False)
    columns = (batch[f"{at} text"].fill_null("").to_pylist() for at in range(min(3, len(layout.names))))
    top, *below = map(list, zip(*columns, strict=True))
    found, line = is_header(top, below, are_edges=True), layout.line + find_line(batch, 0)
    is_marked = top[0].startswith(layout.comment_marks)
    if found is None and not _recurs(layout, top[:2]):
        raise InputError(
            f"{path}, line {line}: the row could be the header or an edge, since its words never recur. Say "
            "which, with header=True or False (--header, --no-header)."
        )
    if found and is_marked:
        return options._replace(header=False, skip_rows=line)
    return options._replace(header=bool(found))


def stated_direction(paths: Sequence[AnyPath], options: Options) -> bool | None:
    """As in the comments of SNAP and KONECT."""
    found = {}
    for path in paths:
        comments = b"\n".join(re.findall(rb"(?m)^[#%].*", _head(path, options).replace(b"\r", b"\n").lower()))
        if stated := re.search(
            rb"(?m)^[#%]+\s*(?:\w+:\s*)?(undirected|directed|sym|asym)\b(?!\s*[:=])", comments
        ):
            found[stated[1] in (b"directed", b"asym")] = path
        elif re.search(rb"\bundirected\b", comments):
            raise InputError(
                f'{path} has a comment with the word "undirected", which may or may not be said of it. '
                "Pass directed (--directed, --no-directed)."
            )
    if len(found) > 1:
        raise InputError(
            f"{found[True]} is directed, and {found[False]} is not. Pass directed (--directed, "
            "--no-directed)."
        )
    return next(iter(found), None)


def _recurs(layout: TextLayout, words: list[str]) -> bool:
    """Whether one of them is a whole word somewhere after the first row."""
    patterns, seen = [re.compile(re.escape(word.encode()) + rb"(?!\w)") for word in words], 0
    for _, _, run in read_runs(layout):
        data = b"\n" + run
        for match in (match for pattern in patterns for match in pattern.finditer(data)):
            seen += not data[match.start() - 1 : match.start()].isalnum()
            if seen > len(words) + 2 * (words[0] == words[1]):
                return True
    return False


def _head(path: AnyPath, options: Options) -> bytes:
    return read_at(path, options.encoding, 0, _HEAD_BYTES).removeprefix(b"\xef\xbb\xbf")
