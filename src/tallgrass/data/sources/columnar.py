"""Parquet or Arrow files, stacked by rows. A segment is a row group or a record batch."""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tallgrass.data.files import FileSet
from tallgrass.data.source import Extremes, matched_columns
from tallgrass.data.sources.columns import ColumnSource, is_list, is_number, overlaps
from tallgrass.data.sources.partitions import partitions_of
from tallgrass.errors import Changed, InputError
from tallgrass.store.listing import Listing, reaching
from tallgrass.store.remote import AnyPath, RemotePath, fetched

_BATCH_BYTES = 1 << 23
_GLANCE = 256
_BUFFER_BYTES = 1 << 16
# What pandas and Dask call an index that has no name.
_ROW_LABELS = re.compile(r"__index_level_\d+__|__null_dask_index__")


class ColumnarSource(ColumnSource):
    def __init__(self, files: FileSet, kind: "type[RowGroup] | type[RecordBatch]") -> None:
        self._files, self.label, self.locator = files, files.label, files.locator
        self.listings = files.listings
        self._listed = {listing.root: listing for listing in self.listings}
        self._segments: list[RowGroup | RecordBatch] = []
        sizes: list[int] = []
        seen: dict[int, dict[Any, AnyPath]] = {}
        surveys = files.of_each(lambda path: kind.survey(self._listed[path]))
        for listing, partition, (schema, counts) in zip(
            self.listings, partitions_of(files), surveys, strict=True
        ):
            path = listing.root
            partition = {name: value for name, value in partition.items() if name not in schema.names}
            fields = [field for field in schema if not _ROW_LABELS.fullmatch(field.name)]
            fields += [pa.field(name, value.type) for name, value in partition.items()]
            names = tuple(field.name for field in fields)
            if len(set(names)) < len(names):
                raise InputError(f"{path} has several columns of one name. Rename them.")
            if path == files.paths[0]:
                self.names, self._schema = names, schema
            for at, place in enumerate(matched_columns(self.names, str(files.paths[0]), names, str(path))):
                seen.setdefault(at, {}).setdefault(fields[place].type, path)
            for group, first in enumerate(itertools.accumulate(counts[:-1], initial=0) if counts else ()):
                self._segments.append(kind(listing, group, first, self.names, partition))
            sizes += counts
        types, faults = [], {}
        self._mixed = {self.names[at] for at, kinds in seen.items() if len(kinds.keys() - {pa.null()}) > 1}
        for at, kinds in seen.items():
            # A part in which a column is empty may not have known its type.
            known = [kind for kind in kinds if not pa.types.is_null(kind)] or list(kinds)
            if other := [kind for kind in known if not is_number(kind)]:
                faults[at] = (
                    f'{kinds[other[0]]}, column "{self.names[at]}": {other[0]} values are not numbers.'
                )
            types.append(
                max(known, key=lambda kind: (pa.types.is_integer(kind), kind != pa.float32(), is_list(kind)))
            )
        lengths = {at: self._length(at, sizes) for at, each in enumerate(types) if is_list(each)}
        self.declare(types, faults, sizes, {at: length for at, length in lengths.items() if length})
        self._kind, self._of_pandas = kind, self._schema.pandas_metadata or {}
        labels = self._of_pandas.get("index_columns", ())
        names = tuple(str(each["name"] or "") if isinstance(each, dict) else each for each in labels)
        self.index_names = tuple("" if _ROW_LABELS.fullmatch(name) else name for name in names)
        shown = tuple(at for at, name in enumerate(self.names) if name not in labels)
        self.shown = shown if 0 < len(shown) < self.width else None

    def index(self) -> Any:
        stored = [each for each in self._of_pandas["index_columns"] if isinstance(each, str)]
        first, *others = (self._kind.whole(each, stored).to_pandas().index for each in self.listings)
        return first.append(others)

    def level_order(self, column: int) -> list[str] | None:
        """As in the first rows. Writers other than pandas may number the levels just as they come."""
        name = self.names[column]
        kind = self._schema.field(name).type if name in self._schema.names else pa.null()
        if not (pa.types.is_dictionary(kind) and (kind.ordered or self._of_pandas)):
            return None
        at = self.stored_names.index(name)
        firsts = (each for segment in self._segments for (each,) in segment.batches(0, 1, [at], False))
        levels = next(
            (list(map(str, each.dictionary.to_pylist())) for each in firsts if hasattr(each, "dictionary")),
            [],
        )
        return [] if levels == sorted(levels) else levels

    def extremes(self, column: int) -> Extremes | None:
        name, kind = self.names[column], self._types[column]
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        # A clock that is set back would put its times out of order.
        if (
            name not in self.stored_names
            or name in self._mixed
            or pa.types.is_decimal(kind)
            or getattr(kind, "tz", None) not in (None, "UTC")
        ):
            return None
        pairs = []
        for _, run in itertools.groupby(self._segments, lambda segment: segment.path):
            first, *others = run
            if name in first.partition:
                pairs += [(first.partition[name].as_py(),) * 2] * (1 + len(others))
            else:
                pairs += self._kind.extremes(first.listing, name) or [(None, None)] * (1 + len(others))
        try:
            low, high = (pa.array([pair[at] for pair in pairs], kind) for at in (0, 1))
        except (pa.ArrowException, TypeError, OverflowError):
            return None
        return Extremes(self.edges, low, high)

    def segment(self, index: int, whole: bool) -> object:
        return self._segments[index]

    def _length(self, column: int, sizes: Sequence[int]) -> int:
        """That of the first list."""
        for segment, size in zip(self._segments, sizes, strict=True):
            for (lists,) in segment.batches(0, min(size, _GLANCE), [column], False):
                for each in lists.drop_null():
                    return len(each)
        return 0

    def held_bytes(self, rows: int) -> int:
        return rows * self.row_bytes() if isinstance(self._files.paths[0], RemotePath) else 2 * _BATCH_BYTES

    def watched(self, start: int, stop: int) -> Sequence[Listing]:
        paths = dict.fromkeys(self._segments[index].path for index, _, _ in overlaps(self.edges, start, stop))
        return [self._listed[path] for path in paths]


@dataclass(frozen=True)
class _Segment:
    """`partition` has the columns that the file's folders give, as in year=2013."""

    listing: Listing
    group: int
    first: int
    names: tuple[str, ...]
    partition: dict[str, Any]

    @property
    def path(self) -> AnyPath:
        return self.listing.root

    def batches(self, start: int, stop: int, columns: Sequence[int], text: bool) -> Iterator[list[Any]]:
        names = [self.names[at] for at in columns]
        if not (stored := [name for name in dict.fromkeys(names) if name not in self.partition]):
            return iter([[pa.repeat(self.partition[name], stop - start) for name in names]])
        return self._cut(self.read(stored, stop), names, start, stop)

    def _cut(self, batches: Iterator[Any], names: list[str], start: int, stop: int) -> Iterator[list[Any]]:
        row = 0
        for batch in batches:
            low, high = max(start - row, 0), min(stop - row, batch.num_rows)
            if low < high:
                yield [
                    pa.repeat(self.partition[name], high - low)
                    if name in self.partition
                    else batch.column(name)[low:high]
                    for name in names
                ]
            row += batch.num_rows
            if row >= stop:
                return

    def read(self, names: list[str], rows: int) -> Iterator[Any]:
        raise NotImplementedError

    @staticmethod
    def extremes(listing: Listing, name: str) -> list[tuple[Any, Any]]:
        """Of a column, in each segment of a file. Empty if the format does not record them."""
        return []

    def where(self, row: int) -> str:
        return f"{self.path}, row {self.first + row}"


class RowGroup(_Segment):
    @staticmethod
    def survey(listing: Listing) -> tuple[Any, list[int]]:
        with _opened(listing) as file:
            return file.schema_arrow, [
                file.metadata.row_group(at).num_rows for at in range(file.num_row_groups)
            ]

    @staticmethod
    def whole(listing: Listing, names: list[str]) -> Any:
        with _opened(listing) as file:
            return file.read(names or file.schema_arrow.names[:1])

    @staticmethod
    def extremes(listing: Listing, name: str) -> list[tuple[Any, Any]]:
        with _opened(listing) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            places = [at for at, each in enumerate(file.schema) if each.path == name]
            found = [group.column(at).statistics for group in groups for at in places[:1]]
            return [
                (each.min, each.max) if each is not None and each.has_min_max else (None, None)
                for each in found
            ]

    def read(self, names: list[str], rows: int) -> Iterator[Any]:
        source = None
        if isinstance(self.path, RemotePath):
            with _opened(self.listing) as file:
                chunks = self._chunks(file, names)
                starts = [each.dictionary_page_offset or each.data_page_offset for each in chunks]
            spans = [(at, at + each.total_compressed_size) for at, each in zip(starts, chunks, strict=True)]
            source = fetched(self.path, self.listing.size, spans)
        return self._decoded(source, names, rows)

    def _decoded(self, source: Any, names: list[str], rows: int) -> Iterator[Any]:
        with _opened(self.listing, source) as file:
            values = sum(each.num_values for each in self._chunks(file, names))
            fitting = _BATCH_BYTES * file.metadata.row_group(self.group).num_rows // (8 * max(values, 1))
            yield from file.iter_batches(max(64, min(rows, fitting)), [self.group], names, use_threads=False)

    def _chunks(self, file: Any, names: list[str]) -> list[Any]:
        group, wanted = file.metadata.row_group(self.group), set(names)
        columns = map(group.column, range(group.num_columns))
        return [each for each in columns if each.path_in_schema.partition(".list.")[0] in wanted]


class RecordBatch(_Segment):
    @staticmethod
    def survey(listing: Listing) -> tuple[Any, list[int]]:
        with _opened_arrow(listing.root) as reader:
            batches = (
                reader
                if hasattr(reader, "read_next_batch")
                else map(reader.get_batch, range(reader.num_record_batches))
            )
            return reader.schema, [batch.num_rows for batch in batches]

    @staticmethod
    def whole(listing: Listing, names: list[str]) -> Any:
        with _opened_arrow(listing.root) as reader:
            return reader.read_all().select(names or reader.schema.names[:1])

    def read(self, names: list[str], rows: int) -> Iterator[Any]:
        with _opened_arrow(self.path) as reader:
            is_stream = hasattr(reader, "read_next_batch")
            yield (
                next(itertools.islice(reader, self.group, None))
                if is_stream
                else reader.get_batch(self.group)
            )


@contextmanager
def _opened_arrow(path: AnyPath) -> Iterator[Any]:
    try:
        with (
            reaching(path),
            path.open("rb") if isinstance(path, RemotePath) else pa.memory_map(str(path)) as file,
        ):
            magic = file.read(6)
            file.seek(0)
            if magic.startswith(b"FEA1"):
                from pyarrow import feather

                yield feather.read_table(file).to_reader()
            else:
                yield (pa.ipc.open_file if magic == b"ARROW1" else pa.ipc.open_stream)(file)
    except (OSError, pa.ArrowException) as error:
        raise InputError(
            f"{path} can't be read as Arrow ({error}). Restore it, or write it again."
        ) from error


@contextmanager
def _opened(listing: Listing, source: Any = None) -> Iterator[Any]:
    path = listing.root
    try:
        with reaching(path), ExitStack() as stack:
            if isinstance(path, RemotePath):
                source = stack.enter_context(source or fetched(path, listing.size, ()))
            # Buffered, so that a large row group is never whole in memory, unless each read is a request.
            yield stack.enter_context(
                pq.ParquetFile(
                    source or path,
                    metadata=source and _footer(path, listing.size, listing.fingerprint),
                    buffer_size=0 if source else _BUFFER_BYTES,
                    pre_buffer=False,
                    page_checksum_verification=True,
                )
            )
    except (OSError, pa.ArrowException) as error:
        raise InputError(
            f"{path} can't be read as Parquet ({str(error).strip()}). Restore it, or write it again."
        ) from error


@lru_cache(maxsize=64)
def _footer(path: RemotePath, size: int, fingerprint: str) -> Any:
    """Of a remote file as it was listed. Each of its row groups would ask for it again."""
    with fetched(path, size, ()) as file:
        metadata = pq.read_metadata(file)
    if Listing.of(path).fingerprint != fingerprint and not path.is_web:
        raise Changed(f"{path} has changed since it was opened. Run the same command again.")
    return metadata
