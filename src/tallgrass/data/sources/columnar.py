"""Parquet or Arrow files, stacked by rows. A segment is a row group or a record batch."""

import copy
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce
from operator import and_
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tallgrass.data.arrow import common_type, describe_column, find_distinct, is_list, is_number, to_text
from tallgrass.data.files import FileSet
from tallgrass.data.source import Column, Origin, RowLabels, Runs, Source, match_columns, overlaps
from tallgrass.data.sources.columns import ColumnSource
from tallgrass.data.sources.partitions import find_partitions
from tallgrass.errors import Changed, InputError
from tallgrass.store.listing import Listing, reaching
from tallgrass.store.remote import AnyPath, RemotePath, fetched

_BATCH_BYTES = 1 << 23
_FIRST_ROWS = 256
_BUFFER_BYTES = 1 << 16
# What pandas and Dask call an index that has no name.
_ROW_LABELS = re.compile(r"__index_level_\d+__|__null_dask_index__")


# Spark's times would wrap around as nanoseconds.
_INT96_UNIT = "us"


class ColumnarSource(ColumnSource):
    def __init__(self, files: FileSet, kind: "type[RowGroup] | type[RecordBatch]") -> None:
        self._files, self._kind, self.label = files, kind, files.label
        self.origin = Origin(files.locator, files.listings)
        self._listed = {listing.root: listing for listing in files.listings}
        self._segments: list[RowGroup | RecordBatch] = []
        self._schemas, self._counts = zip(
            *files.of_each(lambda path: kind.survey(self._listed[path])), strict=True
        )
        partitions, self._id_partitions = (
            find_partitions(files),
            dict(zip(files.paths, find_partitions(files, True), strict=True)),
        )
        # For each column, a file that has it in each type.
        seen: dict[str, dict[Any, AnyPath]] = {}
        for listing, partition, schema, counts in zip(
            files.listings, partitions, self._schemas, self._counts, strict=True
        ):
            partition = {name: value for name, value in partition.items() if name not in schema.names}
            fields = [field for field in schema if not _ROW_LABELS.fullmatch(field.name)]
            fields += [pa.field(name, value.type) for name, value in partition.items()]
            names = tuple(field.name for field in fields)
            if len(set(names)) < len(names):
                raise InputError(f"{listing.root} has several columns of one name. Rename them.")
            match_columns(tuple(seen) or names, str(files.paths[0]), names, str(listing.root))
            for field in fields:
                own = pa.string() if _find_pandas_type(field) else field.type
                seen.setdefault(field.name, {}).setdefault(own, listing.root)
            for group, first in enumerate(itertools.accumulate(counts[:-1], initial=0) if counts else ()):
                self._segments.append(kind(listing, group, first, tuple(seen), partition))
        self._of_pandas = self._schemas[0].pandas_metadata or {}
        sizes = [count for counts in self._counts for count in counts]
        types = [common_type(list(kinds)) for kinds in seen.values()]
        lengths = {at: self._find_length(at, sizes) for at, each in enumerate(types) if is_list(each)}
        lengths = {at: length for at, length in lengths.items() if length}
        columns = [
            describe_column(types[at].value_type, None) if at in lengths else self._describe(at, name, kinds)
            for at, (name, kinds) in enumerate(seen.items())
        ]
        for at, name in enumerate(seen):
            as_id = (
                self._id_partitions[files.paths[0]].get(name) if name not in self._schemas[0].names else None
            )
            if as_id is not None and as_id.type != partitions[0][name].type:
                columns[at] = columns[at]._replace(spelling="leading zeros")
        self.declare(list(seen), columns, sizes, lengths)
        self._label_rows()

    def segment(self, index: int, whole: bool) -> object:
        return self._segments[index]

    def as_ids(self) -> Source:
        other = copy.copy(self)
        other._segments = [
            replace(each, partition={name: self._id_partitions[each.path][name] for name in each.partition})
            for each in self._segments
        ]
        return other

    def files(self, start: int, stop: int) -> Sequence[Listing]:
        return list(
            {self._segments[index].listing: None for index, _, _ in overlaps(self.edges, start, stop)}
        )

    def held_bytes(self, rows: int) -> int:
        return rows * self.row_bytes() if isinstance(self._files.paths[0], RemotePath) else 2 * _BATCH_BYTES

    def find_runs(self, condition: Callable[[Any], Any]) -> Runs | None:
        if self._kind is not RowGroup:
            return None
        partitions = {segment.path: segment.partition for segment in self._segments}
        schemas = dict(zip(self._files.paths, self._schemas, strict=True))

        def find_in(path: AnyPath) -> set[int] | None:
            return _find_groups(self._listed[path], schemas[path], partitions.get(path, {}), condition)

        found = dict(zip(self._files.paths, self._files.of_each(find_in), strict=True))
        live = [(groups := found[each.path]) is None or each.group in groups for each in self._segments]
        return None if all(live) else (self.edges, np.array(live))

    def _describe(self, column: int, name: str, kinds: dict[Any, AnyPath]) -> Column:
        # A part in which a column is empty may not have known its type.
        known = [kind for kind in kinds if not pa.types.is_null(kind)] or list(kinds)
        other, kind = next((each for each in known if not is_number(each)), None), common_type(known)
        if other is None:
            parts = [describe_column(each, None) for each in known]
            return describe_column(kind, None)._replace(
                epsilon=max(each.epsilon for each in parts), is_whole=any(each.is_whole for each in parts)
            )
        if pa.types.is_timestamp(kind) and len({bool(getattr(each, "tz", None)) for each in known}) > 1:
            kind = pa.string()  # Times with a zone and without can't be set against each other.
        described = describe_column(kind, f'{kinds[other]}, column "{name}": {other} values are not numbers.')
        # Writers other than pandas may number the levels just as they come.
        has_levels = pa.types.is_dictionary(known[0]) and (known[0].ordered or self._of_pandas)
        return described._replace(
            levels=partial(_read_levels, self._segments, column) if has_levels else None
        )

    def _find_length(self, column: int, sizes: Sequence[int]) -> int:
        """That of the first list."""
        for segment, size in zip(self._segments, sizes, strict=True):
            for (lists,) in segment.batches(0, min(size, _FIRST_ROWS), [column]):
                for each in lists.drop_null():
                    return len(each)
        return 0

    def _label_rows(self) -> None:
        labels = self._of_pandas.get("index_columns", ())
        names = tuple(str(each["name"] or "") if isinstance(each, dict) else each for each in labels)
        self.labels = RowLabels(
            tuple("" if _ROW_LABELS.fullmatch(name) else name for name in names),
            self._read_index,
            are_positions=all(map(_counts_rows, self._schemas)),
        )
        shown = tuple(at for at, name in enumerate(self.schema.names or ()) if name not in labels)
        self.schema = replace(self.schema, shown=shown if 0 < len(shown) < self.schema.width else None)

    def _read_index(self) -> Any:
        stored = [each for each in self._of_pandas["index_columns"] if isinstance(each, str)]
        first, *others = (self._kind.whole(each, stored).to_pandas().index for each in self.origin.listings)
        return first.append(others)


def _counts_rows(schema: Any) -> bool:
    """Whether the file's row labels are 0, 1, 2 and so on."""
    labels = (schema.pandas_metadata or {}).get("index_columns", ())
    return all(isinstance(each, dict) and (each["start"], each["step"]) == (0, 1) for each in labels)


def _read_levels(segments: Sequence["_Segment"], column: int) -> list[str]:
    """As in the first rows."""
    firsts = (each for segment in segments for (each,) in segment.batches(0, 1, [column]))
    levels: list[str] = next(
        (to_text(each.dictionary).to_pylist() for each in firsts if hasattr(each, "dictionary")), []
    )
    return [] if levels == sorted(levels) else levels


def _find_groups(
    listing: Listing, schema: Any, partition: dict[str, Any], condition: Callable[[Any], Any]
) -> set[int] | None:
    """The row groups of a file in which Arrow can't rule the condition out. None for all."""
    from pyarrow import dataset

    fields = [*schema, *(pa.field(name, value.type) for name, value in partition.items())]
    schema = pa.schema(field for field in fields if not _find_pandas_type(field))
    if (wanted := condition(schema)) is None:
        return None
    facts = (
        pc.field(name) == each if each.is_valid else pc.field(name).is_null()
        for name, each in partition.items()
    )
    form = dataset.ParquetFileFormat(coerce_int96_timestamp_unit=_INT96_UNIT)
    path = listing.root
    with (
        reaching(path),
        fetched(path, listing.size, ()) if isinstance(path, RemotePath) else pa.OSFile(str(path)) as file,
    ):
        try:
            fragment = form.make_fragment(file, partition_expression=reduce(and_, facts, pc.scalar(True)))
            return {each.id for each in fragment.subset(wanted, schema).row_groups}
        except (pa.ArrowException, OverflowError):  # Such as text that is no date.
            return None


def _find_pandas_type(field: Any) -> tuple[str, Any] | None:
    """The name and settings of a period or an interval, which Arrow knows only once pandas has used one."""
    if isinstance(field.type, pa.ExtensionType):
        name, settings = field.type.extension_name, field.type.__arrow_ext_serialize__()
    else:
        name, settings = (
            (field.metadata or {}).get(b"ARROW:extension:" + key, b"") for key in (b"name", b"metadata")
        )
        name = name.decode()
    return (name, json.loads(settings)) if name in ("pandas.period", "pandas.interval") else None


def _take_column(batch: Any, name: str) -> Any:
    """A period or an interval as pandas spells it."""
    array = batch.column(name)
    if (found := _find_pandas_type(batch.schema.field(name))) is None:
        return array
    import pandas as pd

    (kind, settings), stored = found, getattr(array, "storage", array)
    if kind == "pandas.period":
        distinct, places = find_distinct(stored)
        texts = [
            each if each is None else str(pd.Period(ordinal=each, freq=settings["freq"]))
            for each in distinct.to_pylist()
        ]
        return pa.array(texts, pa.string()).take(places)
    ends = stored.to_pylist()
    intervals = (
        each and None not in each.values() and pd.Interval(*each.values(), settings["closed"])
        for each in ends
    )
    return pa.array([str(each) if each else None for each in intervals], pa.string())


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

    def batches(self, start: int, stop: int, columns: Sequence[int]) -> Iterator[list[Any]]:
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
                    else _take_column(batch, name)[low:high]
                    for name in names
                ]
            row += batch.num_rows
            if row >= stop:
                return

    def read(self, names: list[str], rows: int) -> Iterator[Any]:
        raise NotImplementedError

    def locate(self, row: int) -> str:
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
                    coerce_int96_timestamp_unit=_INT96_UNIT,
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
