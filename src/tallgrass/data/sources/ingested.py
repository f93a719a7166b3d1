"""A store that `ingest` wrote: its numbers in one matrix, and each text column in an array of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.task_spec import GraphNode, Task

from tallgrass.data.coded import stored_columns
from tallgrass.data.source import Batch, Columns, NamedSource
from tallgrass.data.sources.chunk_files import ChunkFileRows, ChunkFiles
from tallgrass.errors import InputError, StoreError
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


class IngestedSource(NamedSource):
    typed = True

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        if manifest.result is None or not manifest.is_settled:
            raise StoreError(
                f"The store {folder.location} is not finished. Run the same command again to resume it."
            )
        self._root = as_path(folder.location)
        self.listings = tuple(Listing.of(self._root / name) for name in (ROOT, VALUES, TEXT_GROUP))
        fields = decode(
            {"dict": manifest.result["fields"]},
            lambda leaf: StoredArray.of(folder, manifest, leaf["stored"]),
        )
        spec = fields["values"].spec
        self.label = self.locator = folder.location
        self.names, self.vector = tuple(fields["columns"]), fields["vector"]
        self.rows, self.width = spec.shape[0], len(self.names)
        self.faults = {
            at: f'{self.label} keeps the column "{name}" as text: {fields["faults"][name]}'
            for at, name in enumerate(self.names)
            if name in fields["faults"]
        }
        self._absent: list[str] | None = fields.get("_absent")
        self.index_names = tuple(fields.get("_index_names") or ())
        shown = tuple(at for at, name in enumerate(self.names) if name not in self.index_names)
        self.shown = shown if self.index_names else None
        self._places = {name: place for place, name in enumerate(fields["numeric_columns"])}
        self._text: dict[str, StoredArray] = fields["text"]
        self.source_rows = (
            StoredArray.of(folder, manifest, SOURCE_ROW) if SOURCE_ROW in manifest.arrays else None
        )
        numbers = self.source_rows
        if numbers and has_mixed_up_rows(manifest, map(numbers.read_chunk, numbers.spec.indices())):
            raise StoreError(
                f"{self.label} holds some rows twice and lacks others, by a fault of the release that "
                "wrote it. Ingest its source again, and repeat what was computed from it."
            )
        dtype = spec.numpy_dtype.newbyteorder("<")
        self._files = ChunkFiles(
            self._root / VALUES, "c/{}/0", spec.chunks[0], spec.shape[1], dtype, True, None
        )

    @property
    def absent(self) -> tuple[str, ...]:
        return super().absent if self._absent is None or self.options.na is not None else tuple(self._absent)

    def index(self) -> Any:
        import pandas as pd

        columns = {}
        for name in self.index_names:
            piece = self.piece(0, self.rows, (self.names.index(name),))({})
            columns[name] = (
                piece.texts()[0].to_numpy() if name in self._text else stored_columns(piece, self.rows)[0]
            )
        return pd.DataFrame(columns).set_index(list(columns)).index

    def piece(self, start: int, stop: int, columns: Columns) -> GraphNode:
        names = tuple(self.names[at] for at in columns or range(self.width))
        places = tuple(self._places[name] for name in names if name in self._places)
        numbers = ChunkFileRows(self._files, self.watched(start, stop)[0], start, stop, places)
        indices = [(index,) for index in self._chunks(start, stop)]
        text = {name: self._text[name].part(indices) for name in names if name in self._text}
        return Task(None, _IngestedRows, self.label, names, numbers, text)

    def watched(self, start: int, stop: int) -> Sequence[Listing]:
        chunks = self._chunks(start, stop)
        return [listing.rows(chunks.start, chunks.stop) for listing in self.listings[1:]]

    def _chunks(self, start: int, stop: int) -> range:
        return range(start // self._files.chunk_rows, -(-stop // self._files.chunk_rows))

    def number_type(self, columns: Columns) -> np.dtype[Any]:
        return self._files.dtype

    def exact(self, column: int) -> bool:
        return self.names[column] in self._text

    def row_bytes(self) -> int:
        return 8 * self._files.width

    def held_bytes(self, rows: int) -> int:
        return buffered_bytes(self._root)

    def cuts(self, block_rows: int) -> Sequence[int]:
        size = self._files.chunk_rows
        return range(0, self.rows, size * max(1, block_rows // size))


@dataclass(frozen=True)
class _IngestedRows:
    label: str
    names: tuple[str, ...]
    numbers: ChunkFileRows
    text: dict[str, StoredArray]

    def batches(self, rows: int) -> Iterator[Batch]:
        return self.numbers.batches(rows)

    def texts(self) -> list[Any]:
        import pyarrow as pa

        return [pa.chunked_array([self._stored(name)], pa.large_string()) for name in self.names]

    def where(self, row: int, column: int) -> str:
        return f'{self.label}, row {self.numbers.start + row}, column "{self.names[column]}"'

    def _stored(self, name: str) -> Any:
        if name not in self.text:
            raise InputError(
                f'{self.label} keeps the column "{name}" as numbers, and another of the stores as text. '
                "Ingest their sources together."
            )
        start, stop, size = self.numbers.start, self.numbers.stop, self.numbers.files.chunk_rows
        chunks = [self.text[name].read_chunk((index,)) for index in range(start // size, -(-stop // size))]
        return np.concatenate(chunks)[start % size :][: stop - start]
