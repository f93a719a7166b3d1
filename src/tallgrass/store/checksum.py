"""CRC-32C as Zarr's `crc32c` codec lays it out: four little-endian bytes after the payload."""

from collections.abc import Iterable

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from tallgrass.errors import StorageFault

Bytes = bytes | NDArray[np.uint8]
TRAILER_BYTES = 4


class DamagedError(StorageFault):
    """A stored object is missing, cut short or fails its checksum."""

    def __init__(self, location: str, fault: str) -> None:
        super().__init__(location, fault)
        self.location = location
        self.fault = fault

    def __str__(self) -> str:
        return (
            f"{self.location} {self.fault}. "
            "To repair it, run the command that made it again, or restore it from a copy."
        )


def extend(crc: int, data: Bytes) -> int:
    return int(google_crc32c.extend(crc, data))


def trailer(crc: int) -> bytes:
    return crc.to_bytes(TRAILER_BYTES, "little")


def sealed(parts: Iterable[Bytes]) -> list[Bytes]:
    """The parts, followed by their checksum."""
    kept = list(parts)
    crc = 0
    for part in kept:
        crc = extend(crc, part)
    return [*kept, trailer(crc)]


def unsealed(data: bytes | None, location: str) -> NDArray[np.uint8]:
    """The payload of a sealed object, once its checksum holds."""
    if data is None:
        raise DamagedError(location, "is missing")
    payload = np.frombuffer(data, np.uint8)[:-TRAILER_BYTES]
    if trailer(extend(0, payload)) != data[-TRAILER_BYTES:]:
        raise DamagedError(location, "fails its checksum")
    return payload
