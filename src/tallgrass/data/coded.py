"""Text columns as numbers, for operations that take categories: each value becomes a hash of itself.

A hash needs no pass to learn a dictionary. It has 61 bits, so that among a million values two are the same
with a chance of 2e-7.
"""

import unicodedata
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tallgrass.data.source import Batch, Piece


def codes_of(texts: Iterable[str]) -> NDArray[np.float64]:
    """Floats from 2^-255 to 2^257, whose squares are finite."""
    hashes = np.array([xxhash.xxh3_64_intdigest(text.encode()) for text in texts], np.uint64)
    return ((hashes >> np.uint64(3)) + np.uint64(768 << 52)).view(np.float64)


def folded(text: str) -> str:
    """Without what differs between typists: the case and the width of letters."""
    return unicodedata.normalize("NFKC", text).casefold()


def stored_columns(piece: Any, rows: int) -> list[Any]:
    """A piece's columns in their own types, as Arrow or NumPy arrays. It has at most so many `rows`."""
    if hasattr(piece, "columns_as_stored"):
        return list(piece.columns_as_stored())
    batches = [batch.copy() if len(batch) < rows else batch for batch in piece.batches(rows)]
    return list((batches[0] if len(batches) == 1 else np.concatenate(batches)).T)


class CodedRows:
    """The columns of `numbers` and of `text`, interleaved as `is_text` says. `typed` text is from a file."""

    def __init__(
        self,
        is_text: tuple[bool, ...],
        typed: bool,
        absent: tuple[str, ...],
        numbers: Piece | None,
        text: Any,
    ) -> None:
        self._is_text, self._numbers, self._text = np.array(is_text), numbers, text
        self._typed, self._absent = typed, frozenset(absent)

    def batches(self, rows: int) -> Iterator[Batch]:
        columns, start = [codes for codes, _ in self._coded], 0
        for numbers in self._numbers.batches(rows) if self._numbers else [np.empty((len(columns[0]), 0))]:
            slab = np.empty((len(self._is_text), len(numbers)))
            slab[~self._is_text] = numbers.T
            slab[self._is_text] = [codes[start : start + len(numbers)] for codes in columns]
            start += len(numbers)
            yield slab.T

    def columns_as_stored(self) -> list[Any]:
        """Each column as an Arrow or NumPy array, with no codes and no rounding."""
        texts = self._text.texts()
        text, others = (
            iter(texts),
            iter(stored_columns(self._numbers, len(texts[0])) if self._numbers else ()),
        )
        return [next(text if is_text else others) for is_text in self._is_text]

    def spellings(self) -> dict[float, str]:
        return {code: text for _, known in self._coded for code, text in zip(*known, strict=True)}

    def where(self, row: int, column: int) -> str:
        piece = self._text if self._is_text[column] else self._numbers
        assert piece is not None
        return str(piece.where(row, int((self._is_text[:column] == self._is_text[column]).sum())))

    @cached_property
    def _coded(self) -> list[tuple[NDArray[np.float64], tuple[list[float], list[str]]]]:
        coded = []
        for column in self._text.texts():
            encoded = column.dictionary_encode().combine_chunks()
            texts = encoded.dictionary.to_pylist()
            texts = [unicodedata.normalize("NFC", text.strip()) for text in texts] if self._typed else texts
            absent = [text in self._absent for text in texts]
            codes = np.where(absent, np.nan, codes_of(texts))
            coded.append((codes[encoded.indices.to_numpy()], (codes.tolist(), texts)))
        return coded
