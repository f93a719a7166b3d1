"""How to read a source, where the source does not say."""

import codecs
from typing import NamedTuple

from tallgrass.errors import InputError

_SPELLED = {"\\t": "\t", "tab": "\t", "space": " ", "\\s+": " "}


class Options(NamedTuple):
    """See `read`. `as_text` are the positions of columns that are wanted as written, even if numbers."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    skip_rows: int | None = None
    header: bool | None = None
    variable: str | None = None
    as_text: tuple[int, ...] = ()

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
        try:
            encoding = codecs.lookup(self.encoding or "utf-8").name
            "".encode(encoding)
        except LookupError:
            raise InputError(
                f'There is no encoding "{self.encoding}". Try cp1252, utf-16 or shift_jis.'
            ) from None
        return self._replace(delimiter=delimiter, encoding=None if encoding.startswith("utf-8") else encoding)
