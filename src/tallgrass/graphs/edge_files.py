"""What a text file of edges says of its header and its direction."""

import re
from collections.abc import Sequence

from tallgrass.data.options import Options
from tallgrass.data.text.layout import TextLayout, find_layout, is_number
from tallgrass.data.text.parsing import parse_head
from tallgrass.data.text.parts import whole_file
from tallgrass.data.text.records import read_at
from tallgrass.errors import InputError, warn_of_input
from tallgrass.store.remote import AnyPath

ROLES = (r"(source|src|from|tail|start)", r"(target|dst|dest\w*|to|head|end)", r"(weights?|w|value|count)")
_HEADING = re.compile(
    r"(?i)(\w*[_ ])?(id|node|vertex|user|follow\w+|cit\w+|origin|parent|child|sender|receiver"
    r"|recipient|caller|callee|ego|alter|protein|gene|author|actor|person)s?([_ ]?(id|[12ab]))?"
)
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
    head = parse_head(layout)
    columns = [
        [cell.strip() for cell in head.column(at).to_pylist()] for at in range(min(3, len(layout.names)))
    ]
    if len(columns) < 2 or not head.facts.rows:
        return options._replace(header=False)
    top, ids, line = [cells[0] for cells in columns], columns[0][1:] + columns[1][1:], int(head.lines[0])
    # A first row with the mark of a comment is left out if it may be the header.
    is_marked = top[0].startswith(layout.comment_marks)
    with_header = (
        options._replace(header=False, skip_rows=line) if is_marked else options._replace(header=True)
    )
    is_header = _is_header(top, ids)
    if is_header is None and not _recurs(layout, top[:2]):
        doubt = f"{path}, line {line}: the row could be the header or an edge, since its words never recur."
        remedy = (
            'pass comment="" to read it'
            if is_marked
            else "say which, with header=True or False (--header, --no-header)"
        )
        if len(top) == 2 and len(ids) >= 4 * len(set(ids)) > 0 and not is_marked:
            raise InputError(f"{doubt} To settle it, {remedy}.")
        warn_of_input(f"{doubt} It is taken for {'the header' if is_marked else 'an edge'}: {remedy}.")
        is_header = is_marked
    return with_header if is_header else options._replace(header=False)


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
            warn_of_input(
                f'{path} is read as directed, though a comment says "undirected". '
                "Pass directed (--directed, --no-directed)."
            )
    if len(found) > 1:
        raise InputError(
            f"{found[True]} is directed, and {found[False]} is not. Pass directed (--directed, "
            "--no-directed)."
        )
    return next(iter(found), None)


def _is_header(top: list[str], ids: list[str]) -> bool | None:
    """None where it is two words that the first rows don't repeat."""
    if not top[0]:  # That of row labels.
        return True
    if set(top[:2]) & set(ids):
        return False
    if len(top) > 2 and not is_number(top[2]):
        return not is_number(top[0])
    named = all(
        _HEADING.fullmatch(cell.lstrip("#%")) or re.fullmatch(rf"(?i)[#%]?{role}_?(node)?_?(id)?", cell)
        for cell, role in zip(top, ROLES[:2], strict=False)
    )
    if named or (ids and all(map(is_number, ids)) and not any(map(is_number, top))):
        return True
    return None if len(top) == 2 and ids and not any(map(is_number, top)) else False


def _recurs(layout: TextLayout, words: list[str]) -> bool:
    """Whether one of them is a whole word somewhere after the first row."""
    patterns, seen = [re.compile(re.escape(word.encode()) + rb"(?!\w)") for word in words], 0
    for _, _, run in whole_file(layout):
        data = b"\n" + run
        for match in (match for pattern in patterns for match in pattern.finditer(data)):
            seen += not data[match.start() - 1 : match.start()].isalnum()
            if seen > len(words) + 2 * (words[0] == words[1]):
                return True
    return False


def _head(path: AnyPath, options: Options) -> bytes:
    return read_at(path, options.encoding, 0, _HEAD_BYTES).removeprefix(b"\xef\xbb\xbf")
