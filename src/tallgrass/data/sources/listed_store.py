"""A Zarr store that holds each object against the listing. Zarr itself reads one that is gone as fill."""

import asyncio
import io
import pickle
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any, Self, TypeVar

import numpy as np
from zarr.storage import WrapperStore

from tallgrass.store.listing import Listing, unreachable
from tallgrass.store.remote import RemotePath

T = TypeVar("T")


class ListedStore(WrapperStore[Any]):
    """`listings` are by their paths in the store. A block checks the files of a partial one itself."""

    def __init__(self, store: Any, listings: Mapping[str, Listing]) -> None:
        super().__init__(store)
        self._listings = listings

    def _with_store(self, store: Any) -> Self:
        return type(self)(store, self._listings)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        found = await self._store.get(key, prototype, byte_range)
        for path, listing in self._listings.items():
            if key.startswith(prefix := f"{path}/".lstrip("/")):
                await self._hold(listing, key.removeprefix(prefix), found is not None)
        return found

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[tuple[str, Any]]) -> list[Any]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def _hold(self, listing: Listing, name: str, is_there: bool) -> None:
        is_listed = name in listing.states
        if is_listed and not is_there:
            raise unreachable(listing.root / name, "it is gone")
        if is_there and (listing.whole or not is_listed):
            if isinstance(listing.root, RemotePath):
                await asyncio.to_thread(listing.mark, name)
            else:
                listing.mark(name)


def with_listed_stores(value: T, stores: Mapping[int, tuple[Any, Mapping[str, Listing]]]) -> T:
    """A copy in which the stores with these ids are wrapped. `deepcopy` would stop at xarray's wrappers."""
    kept: dict[int, object] = {key: ListedStore(*each) for key, each in stores.items()}

    class Writer(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            if isinstance(part, FunctionType | type | np.ndarray):
                kept[id(part)] = part
            return id(part) if id(part) in kept else None

    class Reader(pickle.Unpickler):
        def persistent_load(self, key: int) -> Any:
            return kept[key]

    Writer(buffer := io.BytesIO()).dump(value)
    copied: T = Reader(io.BytesIO(buffer.getvalue())).load()
    return copied
