"""A column of dates, stored as such or as text, as days since 1970."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tallgrass.data.block import ComputedRows, Mask
from tallgrass.data.expressions.binding import Reading
from tallgrass.data.expressions.dates import days_of, days_of_stored, moment_of
from tallgrass.data.source import Batch
from tallgrass.errors import InputError


class DatedRows(ComputedRows):
    def __init__(self, reading: Reading, is_stored: bool, absent: tuple[str, ...], piece: Any) -> None:
        self._reading, self._is_stored, self._absent, self._piece = reading, is_stored, absent, piece

    def batches_of(self, rows: int, chosen: Mask) -> Iterator[Batch]:
        import pyarrow as pa

        (values,) = self._piece.columns_as_stored() if self._is_stored else self._piece.texts()
        values = values if chosen is None else values.filter(chosen)
        if pa.types.is_temporal(values.type):
            yield days_of_stored(values, self._reading.utc)[:, None]
            return
        encoded = values.dictionary_encode().combine_chunks()
        places, days = encoded.indices.to_numpy(), np.full(len(encoded.dictionary), np.nan)
        for at, text in enumerate(encoded.dictionary.to_pylist()):
            try:
                if text.strip() not in self._absent:
                    days[at] = days_of(moment_of(text, self._reading.form), self._reading.utc)
            except ValueError as error:
                row = int((places == at).argmax())
                row = row if chosen is None else int(np.flatnonzero(chosen)[row])
                raise InputError(f"{self.where(row, 0)}: {text!r:.40} {error}") from None
        yield days[places][:, None]

    def where(self, row: int, column: int) -> str:
        return str(self._piece.where(row, column))

    @staticmethod
    def day_or_nan(text: str, reading: Reading) -> float:
        try:
            return days_of(moment_of(text, reading.form), reading.utc)
        except ValueError:
            return np.nan
