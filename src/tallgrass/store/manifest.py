"""The root `zarr.json` of a job folder: the request, the arrays and, written last, the result.

Work that would disturb a published job is staged, under a manifest of its own, until it has a result.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field

import numpy as np

from tallgrass.errors import StoreError
from tallgrass.store.arrays import FORMAT_KEY, FORMAT_VERSION, ArraySpec, Index
from tallgrass.store.folder import WORK, Folder
from tallgrass.store.hashes import hash_json
from tallgrass.store.migrations import upgrade_job
from tallgrass.store.records import Json
from tallgrass.store.request import Request

ROOT = "zarr.json"
SPARE = f"{WORK}/manifest"
STAGED = f"{WORK}/staged"
STEPS = f"{WORK}/steps"
RECEIPTS = f"{WORK}/receipts"


class DamagedManifest(StoreError):
    """The root can't be read, though the folder is a job's."""


@dataclass(frozen=True)
class Manifest:
    """`docs/format.md` explains each field."""

    request: Request
    kind: str
    versions: dict[str, str]
    id: str
    meaning: Json = None
    arrays: dict[str, ArraySpec] = field(default_factory=dict)
    writers: dict[str, str] = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)
    also_read: dict[str, str] = field(default_factory=dict)
    input_warnings: list[str] = field(default_factory=list)
    result: Json = None
    overwriting: bool = False
    vacant: bool = False
    attempt: str = ""
    base: str | None = None
    home: str = ""
    leftovers: list[str] = field(default_factory=list)

    @property
    def steps(self) -> str:
        return f"{STEPS}/{self.id}"

    @property
    def is_staged(self) -> bool:
        return bool(self.home) and self.result is None

    @property
    def is_settled(self) -> bool:
        """Whether the arrays at the root are this job's, and no others."""
        return not (self.home or self.leftovers)

    def origin(self, path: str) -> tuple[str, str]:
        return self.id, self.writers[path]

    def sums(self, path: str) -> dict[Index, int] | None:
        """The checksum of each chunk of a finished array. None where none is recorded."""
        text = self.checksums.get(path)
        if not text:
            return None if text == "" else {}
        found = np.frombuffer(bytes.fromhex(text), ">u4").tolist()
        return dict(zip(self.arrays[path].indices(), found, strict=True))

    def to_bytes(self) -> bytes:
        job = vars(self) | {
            "request": vars(self.request),
            "arrays": {path: asdict(spec) for path, spec in self.arrays.items()},
        }
        return group_metadata(
            {FORMAT_KEY: FORMAT_VERSION, "tallgrass_job": job, "tallgrass_checksum": hash_json(job)}
        )


def checksums_as_text(spec: ArraySpec, sums: Mapping[Index, int]) -> str:
    return "".join(f"{sums[index]:08x}" for index in spec.indices())


def group_metadata(attributes: Json) -> bytes:
    document = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    return json.dumps(document, indent=1, allow_nan=False).encode()


def read_manifest(folder: Folder) -> Manifest | None:
    """The folder's manifest, or None where the folder is not a Tallgrass job."""
    data = folder.read(ROOT)
    if (manifest := _parsed(folder, data)) is not None:
        return manifest
    if b"tallgrass_" not in (data or b"") and _is_zarr_metadata(data):
        return None
    if _parsed(folder, folder.read(SPARE)) is not None:
        raise DamagedManifest(
            f"{folder.location}/{ROOT} is damaged. To repair it, run the command that made it again."
        )
    if b'"tallgrass_job"' in (data or b""):
        raise StoreError(
            f"{folder.location}/{ROOT} is damaged. "
            "Restore it from a copy, or delete the folder and run again."
        )
    return None


def manifest_or_spare(folder: Folder) -> Manifest | None:
    try:
        return read_manifest(folder)
    except DamagedManifest:
        return _parsed(folder, folder.read(SPARE))


def staged_manifests(folder: Folder, published: Manifest) -> list[Manifest]:
    """Of the work that is staged over the published job, the latest first."""
    found = (_parsed(folder, folder.read(staged_key(name))) for name in folder.names(STAGED))
    staged = [each for each in found if each is not None and each.base == published.id]
    return sorted(staged, key=lambda each: each.attempt, reverse=True)


def staged_key(job: str) -> str:
    return f"{STAGED}/{job}/{ROOT}"


def _is_zarr_metadata(data: bytes | None) -> bool:
    with suppress(ValueError, TypeError):
        return "node_type" in json.loads(data or b"")
    return False


def _parsed(folder: Folder, data: bytes | None) -> Manifest | None:
    try:
        attributes = json.loads(data or b"")["attributes"]
        version, job = attributes[FORMAT_KEY], attributes["tallgrass_job"]
        newer = version > FORMAT_VERSION
    except (ValueError, KeyError, TypeError):
        return None
    if newer:
        raise StoreError(
            f"{folder.location} has format {version}, and this Tallgrass reads up to {FORMAT_VERSION}. "
            "Upgrade Tallgrass to open it."
        )
    if hash_json(job) != attributes.get("tallgrass_checksum"):
        return None
    job = upgrade_job(job, version)
    arrays = {
        path: ArraySpec(path, tuple(spec["shape"]), tuple(spec["chunks"]), spec["dtype"], tuple(spec["dims"]))
        for path, spec in job["arrays"].items()
    }
    return Manifest(**{**job, "request": Request(**job["request"]), "arrays": arrays})
