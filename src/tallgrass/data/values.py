"""From what a source reads to values: the one place for missing marks, the row mask and level codes."""

import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tallgrass.data.dates import DateFormat, days_of, days_of_stored, parse_date
from tallgrass.data.levels import codes_of, spell_level
from tallgrass.data.source import Batch, Reader
from tallgrass.errors import InputError

Mask = NDArray[np.bool_] | None
# What a column that is not numbers becomes: the code of each level, or days.
Target = Literal["code"] | DateFormat


class Conversion(NamedTuple):
    """`targets` go by the columns' places in the reader. `marks` stand for a missing value.

    `verbatim` is the Unicode form of text that keeps its spelling, or "" for none.
    """

    targets: Mapping[int, Target] = {}
    marks: tuple[str, ...] = ()
    numeric_marks: tuple[float, ...] = ()
    verbatim: Literal["NFC", ""] | None = None


class ComputedReader:
    """One whose rows are computed from others, and so only where they are wanted."""

    def compute(self, rows: int, chosen: Mask) -> Iterator[Batch]:
        raise NotImplementedError

    def batches(self, rows: int) -> Iterator[Batch]:
        return self.compute(rows, None)


class Values:
    """A reader's rows that are `chosen`. `spellings` has the text of each code that has been given."""

    def __init__(self, conversion: Conversion, reader: Reader) -> None:
        self._conversion, self.reader, self.spellings = conversion, reader, dict[float, str]()

    def batches(self, rows: int, chosen: Mask) -> Iterator[Batch]:
        """As numbers, with NaN where one is missing."""
        if isinstance(self.reader, ComputedReader):
            yield from self.reader.compute(rows, chosen)
            return
        for first, raw, wanted in self._select(rows, chosen):
            if isinstance(raw, list) or self._conversion.targets:
                raw = self._convert(raw if isinstance(raw, list) else list(raw.T), first, wanted)
            else:
                raw = self._mark_numbers(raw)
            yield raw if wanted is None else raw[wanted]

    def columns(self, rows: int, chosen: Mask, as_written: bool = False) -> list[Any]:
        """As chunked Arrow arrays of their own types. Marks become nulls, unless they stay `as_written`."""
        from tallgrass.data.arrow import concatenate

        if isinstance(self.reader, ComputedReader):
            batches = [self._to_arrow([each]) for each in self.reader.compute(rows, chosen)]
        else:
            batches = [
                [each if wanted is None else each.filter(wanted) for each in self._to_arrow(raw, as_written)]
                for _, raw, wanted in self._select(rows, chosen)
            ]
        return list(map(concatenate, zip(*batches, strict=True)))

    def _select(self, rows: int, chosen: Mask) -> Iterator[tuple[int, Any, Mask]]:
        """Each batch that has a chosen row, with its first row and, unless all are, those that are chosen."""
        stop = 0
        for raw in self.reader.batches(rows):
            first, stop = stop, stop + (len(raw[0]) if isinstance(raw, list) else raw.shape[0])
            wanted = None if chosen is None or chosen[first:stop].all() else chosen[first:stop]
            if wanted is None or wanted.any():
                yield first, raw, wanted

    def _to_arrow(self, raw: Any, as_written: bool = False) -> list[Any]:
        import pyarrow as pa

        columns = []
        for each in raw if isinstance(raw, list) else [raw]:
            if isinstance(each, np.ndarray):
                # A copy, since the reader may use its buffer again.
                matrix = each.reshape(len(each), -1).T.astype(each.dtype.newbyteorder("="), "C")
                columns += [pa.array(column, from_pandas=True) for column in matrix]
            else:
                columns.append(each)
        return list(map(self._mark, columns)) if self._conversion.marks and not as_written else columns

    def _convert(self, arrays: list[Any], first: int, wanted: Mask) -> Batch:
        from tallgrass.data.arrow import to_floats

        columns, width = [], 0
        for array in arrays:
            target = self._conversion.targets.get(width)
            if target is None:
                values = self._mark_numbers(to_floats(array))
            elif isinstance(target, DateFormat):
                values = self._find_days(self._to_arrow([array])[0], target, first, width, wanted)
            else:
                values = self._find_codes(self._to_arrow([array])[0])
            columns.append(values.reshape(len(values), -1))
            width += columns[-1].shape[1]
        if len(columns) == 1:
            return columns[0]
        is_single = all(each.dtype.itemsize <= 4 and each.dtype.kind == "f" for each in columns)
        order: Any = "F" if width == len(columns) else "C"
        batch = np.empty((len(columns[0]), width), np.float32 if is_single else np.float64, order)
        return np.concatenate(columns, axis=1, out=batch)

    def _mark_numbers(self, batch: Batch) -> Batch:
        if not self._conversion.numeric_marks:
            return batch
        copy = batch.astype(batch.dtype if batch.dtype.kind == "f" else float)
        values = copy if isinstance(copy, np.ndarray) else copy.data
        with np.errstate(over="ignore"):
            values[np.isin(values, np.array(self._conversion.numeric_marks, values.dtype))] = np.nan
        return copy

    def _mark(self, array: Any) -> Any:
        import pyarrow as pa
        import pyarrow.compute as pc

        from tallgrass.data.arrow import find_distinct, is_number, to_floats

        if is_number(array.type):
            is_marked = np.isnan(self._mark_numbers(to_floats(array)))
        elif array.type in (pa.string(), pa.large_string()):
            marks = pa.array(self._conversion.marks, array.type)
            is_marked = np.asarray(pc.is_in(pc.utf8_trim_whitespace(array), marks))
        else:
            distinct, places = find_distinct(array)
            spelled = set(map(spell_level, self._conversion.marks))
            is_marked = np.array([text in spelled for text in self._spell(distinct)], bool)[places]
        return array.take(pa.array(np.arange(len(array)), mask=is_marked)) if is_marked.any() else array

    def _spell(self, distinct: Any) -> list[str]:
        from tallgrass.data.arrow import cast_to_text, to_text

        if (form := self._conversion.verbatim) is None:
            return list(map(spell_level, to_text(distinct).to_pylist()))
        texts: list[str] = cast_to_text(distinct).to_pylist()
        return [unicodedata.normalize(form, text) for text in texts] if form else texts

    def _find_codes(self, array: Any) -> Any:
        from tallgrass.data.arrow import find_distinct

        distinct, places = find_distinct(array)
        texts = self._spell(distinct)
        codes = codes_of(texts)
        self.spellings |= zip(codes.tolist(), texts, strict=True)
        return np.where(list(map(bool, texts)), codes, np.nan)[places]

    def _find_days(self, array: Any, form: DateFormat, first: int, column: int, wanted: Mask) -> Any:
        import pyarrow as pa

        from tallgrass.data.arrow import decode_dictionary, find_distinct, is_date, to_text

        if is_date(getattr(array.type, "value_type", array.type)):
            return days_of_stored(decode_dictionary(array), form.utc)
        if wanted is not None:
            array = array.take(pa.array(np.arange(len(array)), mask=~wanted))
        distinct, places = find_distinct(array)
        days = np.full(len(distinct), np.nan)
        for at, text in enumerate(to_text(distinct).to_pylist()):
            try:
                days[at] = days_of(parse_date(text, form), form.utc) if text.strip() else np.nan
            except ValueError as error:
                cell = self.reader.locate(first + int((places == at).argmax()), column)
                raise InputError(f"{cell}: {text!r:.40} {error}") from None
        return days[places]
