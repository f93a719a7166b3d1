"""A store that `ingest` wrote: its numbers in one matrix, and each text column in an array of its own."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.task_spec import GraphNode, Task

from tallgrass.data.options import TEXT_MARKS
from tallgrass.data.source import Column, Columns, Origin, RowLabels, Schema, Source, find_epsilon, is_single
from tallgrass.data.sources.chunk_files import ChunkFileReader, ChunkFiles
from tallgrass.data.values import Conversion, Values
from tallgrass.errors import StoreError
from tallgrass.store.folder import Folder
from tallgrass.store.listing import Listing
from tallgrass.store.manifest import ROOT, Manifest
from tallgrass.store.migrations import has_mixed_up_rows
from tallgrass.store.records import decode
from tallgrass.store.remote import as_path, buffered_bytes
from tallgrass.store.stored_array import StoredArray

VALUES = "values"
TEXT_GROUP = "text"
SOURCE_ROW = "source_row"


class IngestedSource(Source):
    """A column of numbers whose spelling matters is kept as text too."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        if manifest.result is None or not manifest.is_settled:
            raise StoreError(
                f"The store {folder.location} is not finished. Run the same command again to resume it."
            )
        self.label, self._root, self._gives_ids = folder.location, as_path(folder.location), False
        listings = tuple(Listing.of(self._root / name) for name in (ROOT, VALUES, TEXT_GROUP))
        fields = decode(
            {"dict": manifest.result["fields"]},
            lambda leaf: StoredArray.of(folder, manifest, leaf["stored"]),
        )
        spec, self._names = fields["values"].spec, tuple(fields["columns"])
        self.rows, dtype = spec.shape[0], spec.numpy_dtype.newbyteorder("<")
        self._files = ChunkFiles(
            self._root / VALUES, "c/{}/0", spec.chunks[0], spec.shape[1], dtype, True, None
        )
        self._places = {name: place for place, name in enumerate(fields["numeric_columns"])}
        self._text: dict[str, StoredArray] = fields["text"]
        marks = tuple(TEXT_MARKS if fields.get("_absent") is None else fields["_absent"])
        self.origin = Origin(folder.location, listings, is_text=True, usual_marks=marks)
        labels = tuple(fields.get("_index_names") or ())
        self.labels = RowLabels(labels, self._read_index)
        self.schema = Schema(
            len(self._names),
            dtype,
            vector=fields["vector"],
            names=self._names,
            columns=[self._describe(name, fields) for name in self._names],
            shown=tuple(at for at, name in enumerate(self._names) if name not in labels) if labels else None,
        )
        has_numbers = SOURCE_ROW in manifest.arrays
        self.source_rows = numbers = StoredArray.of(folder, manifest, SOURCE_ROW) if has_numbers else None
        if numbers and has_mixed_up_rows(manifest, map(numbers.read_chunk, numbers.spec.indices())):
            raise StoreError(
                f"{self.label} holds some rows twice and lacks others, by a fault of the release that "
                "wrote it. Ingest its source again, and repeat what was computed from it."
            )

    def read(self, start: int, stop: int, columns: Columns) -> GraphNode:
        names = tuple(self._names[at] for at in columns or range(len(self._names)))
        indices = [(index,) for index in self._find_chunks(start, stop)]
        as_text = (
            name for name in names if name in self._text and (self._gives_ids or name not in self._places)
        )
        text = {name: self._text[name].part(indices) for name in as_text}
        places = tuple(self._places[name] for name in names if name not in text)
        numbers = ChunkFileReader(self._files, self.files(start, stop)[0], start, stop, places)
        whole = frozenset(
            name
            for name, column in zip(self._names, self.schema.columns or (), strict=True)
            if self._gives_ids and column.is_whole
        )
        return Task(None, _IngestedReader, self.label, names, numbers, text, whole)

    def as_ids(self) -> Source:
        other = copy.copy(self)
        other._gives_ids = True
        return other

    def files(self, start: int, stop: int) -> Sequence[Listing]:
        chunks = self._find_chunks(start, stop)
        return [listing.rows(chunks.start, chunks.stop) for listing in self.origin.listings[1:]]

    def row_bytes(self) -> int:
        return 8 * self._files.width

    def held_bytes(self, rows: int) -> int:
        return buffered_bytes(self._root)

    def chunks(self, block_rows: int) -> Sequence[int]:
        size = self._files.chunk_rows
        return range(0, self.rows, size * max(1, block_rows // size))

    def _describe(self, name: str, fields: dict[str, Any]) -> Column:
        if name in fields["faults"]:
            fault = f'{self.label} keeps the column "{name}" as text: {fields["faults"][name]}'
            levels = (fields.get("_levels") or {}).get(name)
            return Column("text", fault, levels=levels.copy if levels else None)
        spelling = (fields.get("_spellings") or {}).get(name, "long") if name in self._text else None
        is_whole = name in (fields.get("_whole") or ()) or spelling == "long"
        dtype = self._files.dtype
        epsilon = (fields.get("_epsilons") or {}).get(name, find_epsilon(dtype))
        return Column(is_single=is_single(dtype), epsilon=epsilon, is_whole=is_whole, spelling=spelling)

    def _find_chunks(self, start: int, stop: int) -> range:
        return range(start // self._files.chunk_rows, -(-stop // self._files.chunk_rows))

    def _read_index(self) -> Any:
        import pandas as pd

        names = list(self.labels.names)
        reader = self.as_ids().read(0, self.rows, tuple(map(self._names.index, names)))({})
        columns = (each.to_pandas() for each in Values(Conversion(), reader).columns(self.rows, None))
        return pd.DataFrame(dict(zip(names, columns, strict=True))).set_index(names).index


@dataclass(frozen=True)
class _IngestedReader:
    """The columns that are not in `text` are those of `numbers`. The `whole` ones are given as integers."""

    label: str
    names: tuple[str, ...]
    numbers: ChunkFileReader
    text: dict[str, StoredArray]
    whole: frozenset[str]

    def batches(self, rows: int) -> Iterator[Any]:
        if not self.text and self.whole.isdisjoint(self.names):
            yield from self.numbers.batches(rows)
            return
        text, first = {name: self._read_text(name) for name in self.text}, 0
        count = self.numbers.stop - self.numbers.start
        for batch in self.numbers.batches(rows) if self.numbers.columns else [np.empty((count, 0))]:
            numbers, span = iter(batch.T), slice(first, first := first + len(batch))
            columns = [text[name][span] if name in text else next(numbers) for name in self.names]
            yield [
                each.astype(np.int64) if name in self.whole and name not in text else each
                for name, each in zip(self.names, columns, strict=True)
            ]

    def locate(self, row: int, column: int) -> str:
        return f'{self.label}, row {self.numbers.start + row}, column "{self.names[column]}"'

    def _read_text(self, name: str) -> Any:
        import pyarrow as pa

        from tallgrass.data.arrow import trim_text

        start, stop, size = self.numbers.start, self.numbers.stop, self.numbers.files.chunk_rows
        chunks = [self.text[name].read_chunk((index,)) for index in range(start // size, -(-stop // size))]
        cells = np.concatenate(chunks)[start % size :][: stop - start]
        text = trim_text(pa.chunked_array([cells], pa.large_string()).combine_chunks())
        with suppress(pa.ArrowInvalid):  # Past 64 bits, ids stay text.
            return text.cast(pa.int64()) if name in self.whole else text
        return text
