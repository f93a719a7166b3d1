"""The root `zarr.json` of a job folder: the request, the arrays and, written last, the result.

Work that would disturb a published job is staged, under a manifest of its own, until it has a result.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np

from tallgrass.errors import InputError, StoreError
from tallgrass.hashes import hash_array, hash_json
from tallgrass.store.arrays import FORMAT_KEY, FORMAT_VERSION, ArraySpec, Index
from tallgrass.store.folder import WORK, Folder
from tallgrass.store.migrations import upgrade_job
from tallgrass.store.records import Json


@runtime_checkable
class Described(Protocol):
    """An argument, such as a model, that says for itself what identifies it."""

    def _description(self) -> Json: ...


@dataclass(frozen=True)
class Request:
    """`input` describes the table, with its `fingerprint`, and `other_inputs` any further ones.

    `code` is the identity of the user's functions and lazy inputs. The user's `version` stands in for it.
    `digest_version` is the scheme of its digests, and of those among the arguments and in the result. It is 0
    where no code is recorded.
    """

    operation: str
    arguments: dict[str, Json]
    input: Json = None
    other_inputs: list[Json] = field(default_factory=list)
    code: dict[str, Json] = field(default_factory=dict)
    version: str | None = None
    digest_version: int = 0

    @property
    def inputs(self) -> list[Json]:
        return [] if self.input is None else [self.input, *self.other_inputs]


def describe(value: object) -> Json:
    """An argument as JSON that is equal for equal arguments."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not np.isfinite(value):
        return repr(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Described):
        return describe(value._description())
    if isinstance(value, Mapping):
        return {str(name): describe(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, np.ndarray):
        return f"array {hash_array(value)}"
    raise InputError(
        f"A {type(value).__name__} can't be an argument here. Give numbers, text, lists or arrays."
    )


ROOT = "zarr.json"
BACKUP = f"{WORK}/manifest"
STAGED = f"{WORK}/staged"
STEPS = f"{WORK}/steps"
MARKERS = f"{WORK}/commits"
ACCESSES = f"{WORK}/accesses"


class DamagedManifest(StoreError):
    """The root can't be read, though the folder is a job's."""


@dataclass(frozen=True)
class Manifest:
    """`docs/format.md` explains each field."""

    request: Request
    kind: str
    versions: dict[str, str]
    id: str
    checkpoint_version: Json = None
    arrays: dict[str, ArraySpec] = field(default_factory=dict)
    writers: dict[str, str] = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)
    also_read: dict[str, str] = field(default_factory=dict)
    code_files: dict[str, str] = field(default_factory=dict)
    inherited_warnings: list[str] = field(default_factory=list)
    result: Json = None
    overwriting: bool = False
    replaceable: bool = False
    attempt: str = ""
    base: str | None = None
    staging: str = ""
    leftovers: list[str] = field(default_factory=list)
    call: dict[str, str] = field(default_factory=dict)

    @property
    def steps(self) -> str:
        return f"{STEPS}/{self.id}"

    @property
    def accesses(self) -> str:
        return f"{ACCESSES}/{self.id}"

    @property
    def is_staged(self) -> bool:
        return bool(self.staging) and self.result is None

    @property
    def is_settled(self) -> bool:
        """Whether the arrays at the root are this job's, and no others."""
        return not (self.staging or self.leftovers)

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
    if _parsed(folder, folder.read(BACKUP)) is not None:
        raise DamagedManifest(
            f"{folder.location}/{ROOT} is damaged. To repair it, run the command that made it again."
        )
    if b'"tallgrass_job"' in (data or b""):
        raise StoreError(
            f"{folder.location}/{ROOT} is damaged. "
            "Restore it from a copy, or delete the folder and run again."
        )
    return None


def manifest_or_backup(folder: Folder) -> Manifest | None:
    try:
        return read_manifest(folder)
    except DamagedManifest:
        return _parsed(folder, folder.read(BACKUP))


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
