"""Parquet files, stacked by rows. A segment is a row group."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tallgrass.data.columns import ColumnSource, is_number
from tallgrass.data.files import FileSet
from tallgrass.data.source import matched_columns
from tallgrass.errors import InputError
from tallgrass.store.records import Json
from tallgrass.store.remote import AnyPath, RemotePath

_BATCH_BYTES = 1 << 23
_BUFFER_BYTES = 1 << 16
# What pandas and Dask call an index that has no name.
_ROW_LABELS = re.compile(r"__index_level_\d+__|__null_dask_index__")


class ParquetSource(ColumnSource):
    def __init__(self, files: FileSet) -> None:
        self._files, self.label, self.locator = files, files.label, files.locator
        self._groups: list[tuple[AnyPath, int, int]] = []
        sizes: list[int] = []
        seen: dict[int, dict[Any, AnyPath]] = {}
        for path in files.paths:
            with _opened(path) as file:
                schema, metadata = file.schema_arrow, file.metadata
            fields = [field for field in schema if not _ROW_LABELS.fullmatch(field.name)]
            names = tuple(field.name for field in fields)
            if len(set(names)) < len(names):
                raise InputError(f"{path} has several columns of one name. Rename them.")
            if path == files.paths[0]:
                self.names = names
            for at, place in enumerate(matched_columns(self.names, str(files.paths[0]), names, str(path))):
                seen.setdefault(at, {}).setdefault(fields[place].type, path)
            first = 0
            for group in range(metadata.num_row_groups):
                self._groups.append((path, group, first))
                sizes.append(metadata.row_group(group).num_rows)
                first += sizes[-1]
        types, faults = [], {}
        for at, kinds in seen.items():
            # A part in which a column is empty may not have known its type.
            known = [kind for kind in kinds if not pa.types.is_null(kind)] or list(kinds)
            if other := [kind for kind in known if not is_number(kind)]:
                faults[at] = (
                    f'{kinds[other[0]]}, column "{self.names[at]}": {other[0]} values are not numbers.'
                )
            types.append(max(known, key=lambda kind: (pa.types.is_integer(kind), kind != pa.float32())))
        self.declare(types, faults, sizes)

    def segment(self, index: int, whole: bool) -> object:
        return _RowGroup(*self._groups[index], self.names)

    def held_bytes(self, rows: int) -> int:
        return rows * self.row_bytes() if isinstance(self._files.paths[0], RemotePath) else 2 * _BATCH_BYTES

    def fingerprint(self) -> Json:
        return self._files.fingerprint()


@dataclass(frozen=True)
class _RowGroup:
    path: AnyPath
    group: int
    first: int
    names: tuple[str, ...]

    def batches(self, start: int, stop: int, columns: Sequence[int], text: bool) -> Iterator[list[Any]]:
        names = [self.names[at] for at in columns]
        size = max(1024, _BATCH_BYTES // (8 * len(names)))
        with _opened(self.path) as file:
            row = 0
            for batch in file.iter_batches(size, [self.group], list(dict.fromkeys(names)), use_threads=False):
                low, high = max(start - row, 0), min(stop - row, batch.num_rows)
                if low < high:
                    yield [batch.column(name)[low:high] for name in names]
                row += batch.num_rows
                if row >= stop:
                    return

    def where(self, row: int) -> str:
        return f"{self.path}, row {self.first + row}"


@contextmanager
def _opened(path: AnyPath) -> Iterator[Any]:
    try:
        # Buffered, so that a large row group is never whole in memory, unless each read is a request.
        with (
            path.open("rb", _BUFFER_BYTES) if isinstance(path, RemotePath) else nullcontext(path) as source,
            pq.ParquetFile(
                source,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=isinstance(path, RemotePath),
                page_checksum_verification=True,
            ) as file,
        ):
            yield file
    except (OSError, pa.ArrowException) as error:
        raise InputError(
            f"{path} can't be read as Parquet ({str(error).strip()}). Restore it, or write it again."
        ) from error
