"""What a walk through a user's code and data meets, beside digests."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tallgrass.identity.digest import Uses
from tallgrass.store.listing import Listing
from tallgrass.store.records import Json
from tallgrass.store.remote import AnyPath


@dataclass
class Findings:
    uses: Uses = field(default_factory=Uses)
    # The user's dataclasses and named tuples, by their qualified names.
    classes: dict[str, type] = field(default_factory=dict)
    libraries: set[str] = field(default_factory=set)
    # What a worker would import from the user's modules, as (module, name).
    names: dict[tuple[str, str], None] = field(default_factory=dict)
    # A fingerprint of each file, store and stored array.
    inputs: list[Json] = field(default_factory=list)
    listings: dict[object, Listing] = field(default_factory=dict)
    # Each Zarr store that a graph holds outside the user's code, by id, with its arrays' listings by path.
    stores: dict[int, tuple[Any, dict[str, Listing]]] = field(default_factory=dict)
    # Every object, by id. Holding them keeps the ids from being used again.
    met: dict[int, object] = field(default_factory=dict)

    def listed(self, paths: Iterable[AnyPath | None]) -> frozenset[Listing]:
        """Of those that exist. Each is listed once."""
        found = []
        for path in filter(None, paths):
            if path not in self.listings and (listing := Listing.of(path)).states:
                self.listings[path] = listing
                self.inputs.append(listing.fingerprint)
            found += [self.listings[path]] if path in self.listings else []
        return frozenset(found)
