"""How to read a source, where the source does not say."""

import codecs
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

from tallgrass.errors import InputError

_SPELLED = {"\\t": "\t", "tab": "\t", "space": " ", "\\s+": " "}
# The `dim` of an array that is all one row.
ONE_ROW = ""
# What is missing among text in a text file. "None" and "na" are not, being common names of levels.
TEXT_MARKS = ("NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NULL", "null", "\\N")


class Options(NamedTuple):
    """See `read`. `as_text` are the positions of columns that are wanted as written, even if numbers.

    `attributes` says that each line ends in a dict, as NetworkX writes edges. With a `label`, the source is
    only that label or annotation of the rows.
    """

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    skip_rows: int | None = None
    header: bool | None = None
    variable: str | None = None
    as_text: tuple[int, ...] = ()
    na: Any = None
    comment: Any = None
    dim: str | None = None
    attributes: bool | None = None
    label: str | None = None
    totals: bool | None = None
    has_index: bool | None = None
    units: str | None = None

    @classmethod
    def of_description(cls, described: dict[str, Any]) -> "Options":
        fields: dict[str, Any] = {
            key: tuple(each) if isinstance(each, list) else each for key, each in described.items()
        }
        return cls(**fields)

    def describe(self) -> dict[str, Any]:
        return {
            name: list(each) if isinstance(each, tuple) else each
            for name, each in self._asdict().items()
            if each is not None
        }

    def of_array(self) -> "Options":
        """Without those that only text has."""
        return Options(
            variable=self.variable, na=self.na, dim=self.dim, has_index=self.has_index, units=self.units
        )

    @property
    def missing_numbers(self) -> tuple[float, ...]:
        """The marks in `na` that are numbers, however a file spells them."""
        numbers = []
        for mark in self.na or ():
            with suppress(ValueError):
                numbers.append(float(mark))
        return tuple(numbers)

    def checked(self) -> "Options":
        delimiter = _SPELLED.get(self.delimiter or "", self.delimiter)
        if delimiter is not None and (len(delimiter.encode()) != 1 or delimiter in '"\r\n'):
            raise InputError(f'delimiter must be one character, or "tab" or "space", not {delimiter!r}.')
        if self.decimal not in (None, ".", ","):
            raise InputError(f'decimal must be "." or ",", not {self.decimal!r}.')
        if self.skip_rows is not None and not (isinstance(self.skip_rows, int) and self.skip_rows >= 0):
            raise InputError(f"skip_rows must be a whole number, 0 or more, not {self.skip_rows!r}.")
        if not isinstance(self.header, bool | None):
            raise InputError(
                f"header must be True or False, not {self.header!r}. To pass over lines, use skip_rows."
            )
        if not isinstance(self.totals, bool | None):
            raise InputError(f"totals must be True or False, not {self.totals!r:.60}.")
        try:
            encoding = codecs.lookup(self.encoding or "utf-8").name
            "".encode(encoding)
        except LookupError:
            raise InputError(
                f'There is no encoding "{self.encoding}". Try cp1252, utf-16 or shift_jis.'
            ) from None
        return self._replace(
            delimiter=delimiter,
            encoding=None if encoding.startswith("utf-8") else encoding,
            na=_marks("na", self.na),
            comment=_marks("comment", () if self.comment is False else self.comment),
        )


def _marks(name: str, given: Any) -> tuple[str, ...] | None:
    if given is None:
        return None
    marks = given if isinstance(given, list | tuple | set | frozenset) else [given]
    if not all(isinstance(mark, str | Real) and not isinstance(mark, bool) for mark in marks):
        raise InputError(f"{name} must be a mark, such as '#', or a list of them, not {given!r:.60}.")
    return tuple(sorted({str(mark).strip() for mark in marks} - {""}))
