"""Matrix Market files. SciPy reads them, once they are known to hold nothing that it would trip over."""

import io
from functools import partial
from typing import Any

import numpy as np

from tallgrass.data.sources.sparse_parts import explain_faults
from tallgrass.data.text.records import PART_BYTES, open_bytes
from tallgrass.store.remote import AnyPath

_MOST_SIDE = 1 << 29
_MOST_ENTRY_BYTES = 256
# Checked while it is in the cache.
_PIECE_BYTES = 1 << 18
_IN_NUMBERS = b"0123456789+-.eE \t\r\nnaifNAIFtyTY"


def read_matrix_market(path: AnyPath) -> tuple[Any, bool]:
    """The matrix, and whether the file calls it symmetric."""
    import scipy.io

    with open_bytes(path) as file, explain_faults(path):
        banner = file.readline(200).decode("ascii", "replace").lower().split()
        if len(banner) != 5 or banner[:2] not in (["%%matrixmarket", "matrix"], ["%matrixmarket", "matrix"]):
            raise ValueError('its first line must be like "%%MatrixMarket matrix coordinate real general"')
        _, _, layout, field, symmetry = banner
        line = next(
            each for each in iter(partial(file.readline, 1 << 20), b"") if each.strip()[:1] not in b"%"
        )
        sizes = list(map(int, line.split()))
        if len(sizes) != 2 + (layout == "coordinate") or min(sizes[:2]) < 1 or sizes[-1] < 0:
            raise ValueError(
                "the line after the comments must give the rows, the columns and any count of entries"
            )
        if symmetry != "general" and sizes[0] != sizes[1]:
            raise ValueError(f"it is {symmetry}, but not square")
        entries = sizes[2] if len(sizes) > 2 else sizes[0] * sizes[1]
        field = "real" if field == "integer" else field
        text, words = io.BytesIO(), 0
        head = text.write(
            f"%%MatrixMarket matrix {layout} {field} {symmetry}\n{' '.join(map(str, sizes))}\n".encode()
        )
        while (
            piece := file.read(_PIECE_BYTES) + file.readline(_MOST_ENTRY_BYTES)
        ) and text.tell() < _MOST_ENTRY_BYTES * entries + PART_BYTES:
            # SciPy would read 1,5 as 1.
            for character in piece.translate(None, _IN_NUMBERS)[:1]:
                raise ValueError(f"its entries hold {chr(character)!r}, which is no part of a number")
            words += _words(piece)
            text.write(piece)
        if piece or entries > text.tell() - head + 1 or sizes[0] > _MOST_SIDE:
            raise ValueError(f"it declares far {'less' if piece else 'more'} than it holds")
        # SciPy would write a triangle past the end of its array, and read "1 1.5" as three numbers.
        if layout == "array" and symmetry != "general":
            wanted = sizes[0] * (sizes[0] + (-1 if symmetry == "skew-symmetric" else 1)) // 2
            if (found := sum(bool(line.strip()) for line in text.getvalue()[head:].split(b"\n"))) != wanted:
                raise ValueError(f"its triangle has {found:,} lines, and not {wanted:,}")
        elif layout == "coordinate" and words < entries * (2 + (field != "pattern")):
            raise ValueError("some of its entries are missing, or lack a number")
        text.write(b"\n")
        text.seek(0)
        return scipy.io.mmread(text, spmatrix=False), symmetry == "symmetric"


def _words(text: bytes) -> int:
    """One that is cut at the start counts again."""
    is_filled = np.frombuffer(text, np.uint8) > ord(" ")
    return int(np.count_nonzero(is_filled[1:] > is_filled[:-1]) + is_filled[:1].sum())
