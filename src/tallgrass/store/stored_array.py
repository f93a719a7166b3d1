"""An array in a job folder, read and written a chunk at a time."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tallgrass.errors import Changed
from tallgrass.hashes import bytes_of
from tallgrass.store.arrays import TEXT, ArraySpec, Index
from tallgrass.store.checksum import TRAILER_BYTES, Bytes, DamagedError, sealed, unsealed
from tallgrass.store.folder import Folder
from tallgrass.store.manifest import Manifest, read_manifest
from tallgrass.store.records import Json

FOREIGN = "is not the chunk that the job wrote"


@dataclass(frozen=True)
class StoredArray:
    """`sums` has the checksum that each chunk was written with, so that no other chunk passes for it.

    A chunk is under the first of the `prefixes` that has it. `origin` names the job and step that wrote it.
    """

    folder: Folder
    spec: ArraySpec
    sums: Mapping[Index, int] = field(default_factory=dict)
    prefixes: tuple[str, ...] = ("",)
    origin: tuple[str, str] = ("", "")

    @classmethod
    def of(cls, folder: Folder, manifest: Manifest, path: str) -> Self:
        prefixes = (f"{manifest.staging}/", "") if manifest.staging else ("",)
        return cls(folder, manifest.arrays[path], manifest.sums(path) or {}, prefixes, manifest.origin(path))

    def part(self, indices: Iterable[Index]) -> Self:
        """For a task that reads only these chunks."""
        return replace(self, sums={index: self.sums[index] for index in indices if index in self.sums})

    def write_chunk(self, index: Index, values: NDArray[Any]) -> int:
        """Gives the chunk's checksum."""
        spec = self.spec
        expected = tuple(part.stop - part.start for part in spec.slices(index))
        if values.shape != expected:
            raise ValueError(f"chunk {spec.key(index)} has shape {values.shape}, not {expected}")
        chunk = values.astype(spec.numpy_dtype, copy=False)
        if chunk.shape != spec.chunks:
            # Zarr stores a chunk at the edge at full size.
            chunk = np.full(spec.chunks, "" if spec.dtype == TEXT else 0, spec.numpy_dtype)
            chunk[tuple(map(slice, expected))] = values
        payload: Bytes = bytes(_text_codec().encode(chunk)) if spec.dtype == TEXT else bytes_of(chunk)
        parts = sealed([payload])
        self.folder.write(self.prefixes[0] + spec.key(index), parts)
        return int.from_bytes(bytes(parts[-1]), "little")

    def read_chunk(self, index: Index) -> NDArray[Any]:
        """The chunk, cut to the array's edge and read-only. Raises `DamagedError` or `Changed`."""
        try:
            chunk, found = self._read(index)
        except DamagedError:
            self.published_sums()
            raise
        # A job that was carried further has written its last chunks again, with the same beginnings.
        if found != self.sums.get(index):
            published = self.published_sums().get(index, found)
            # What an unfinished job has written has no record to be held to.
            if index in self.sums and found != published:
                raise DamagedError(self.location(index), FOREIGN)
        return self._cut(index, chunk)

    def peek(self, index: Index) -> NDArray[Any]:
        """The chunk as it is now, whoever wrote it."""
        return self._cut(index, self._read(index)[0])

    def checksum(self, index: Index) -> int | str:
        """That of the chunk as it is now, or else a sentence on what is wrong with it."""
        try:
            return self._read(index)[1]
        except DamagedError as error:
            return f"{error.location} {error.fault}"

    def read(self) -> NDArray[Any]:
        whole = np.empty(self.spec.shape, self.spec.numpy_dtype)
        for index in self.spec.indices():
            whole[self.spec.slices(index)] = self.read_chunk(index)
        return whole

    def location(self, index: Index) -> str:
        return f"{self.folder.location}/{self.spec.key(index)}"

    def published_sums(self) -> Mapping[Index, int]:
        """Those that the folder now records. Raises `Changed` if the array is no longer this one."""
        manifest, path = read_manifest(self.folder), self.spec.path
        if manifest is None or path not in manifest.arrays or manifest.origin(path) != self.origin:
            raise Changed(
                f"{self.folder.location}/{path} has been replaced or removed since this result was opened. "
                "Open the folder again with tallgrass.load, or run the job again."
            )
        return manifest.sums(path) or {}

    def _as_input(self) -> Json:
        return [self.spec.path, list(self.sums.values()) or [self.folder.location, *self.origin]]

    def _cut(self, index: Index, chunk: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(chunk[tuple(slice(part.stop - part.start) for part in self.spec.slices(index))])

    def _read(self, index: Index) -> tuple[NDArray[Any], int]:
        spec = self.spec
        copies = (self.folder.read(prefix + spec.key(index)) for prefix in self.prefixes)
        data = next((each for each in copies if each is not None), None)
        payload = unsealed(data, self.location(index))
        assert data is not None
        try:
            flat = _text_codec().decode(payload) if spec.dtype == TEXT else payload.view(spec.dtype)
            return flat.reshape(spec.chunks), int.from_bytes(data[-TRAILER_BYTES:], "little")
        except ValueError:
            raise DamagedError(self.location(index), "has the wrong size") from None


def _text_codec() -> Any:
    from numcodecs import VLenUTF8  # Slow to import, and few jobs store text.

    return VLenUTF8()
