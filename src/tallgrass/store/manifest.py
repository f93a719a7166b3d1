"""The root `zarr.json` of a job folder: the request, the arrays and, written last, the result."""

import json
from dataclasses import asdict, dataclass, field

from tallgrass.errors import StoreError
from tallgrass.store.arrays import FORMAT_KEY, FORMAT_VERSION, ArraySpec
from tallgrass.store.folder import Folder
from tallgrass.store.records import Json
from tallgrass.store.request import Request, hash_json

ROOT = "zarr.json"


@dataclass(frozen=True)
class Manifest:
    """`writers` names the step that fills each array. `result` is None until the job is done."""

    request: Request
    kind: str
    versions: dict[str, str]
    arrays: dict[str, ArraySpec] = field(default_factory=dict)
    writers: dict[str, str] = field(default_factory=dict)
    result: Json = None
    clearing: bool = False

    def to_bytes(self) -> bytes:
        job = asdict(self)
        return group_metadata(
            {FORMAT_KEY: FORMAT_VERSION, "tallgrass_job": job, "tallgrass_checksum": hash_json(job)}
        )


def group_metadata(attributes: Json) -> bytes:
    document = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    return json.dumps(document, indent=1, allow_nan=False).encode()


def read_manifest(folder: Folder) -> Manifest | None:
    """The folder's manifest, or None where the folder is not a Tallgrass job."""
    data = folder.read(ROOT)
    if data is None or b'"tallgrass_job"' not in data:
        return None
    damaged = StoreError(
        f"{folder.location}/{ROOT} is damaged. Restore it from a copy, or delete the folder and run again."
    )
    try:
        attributes = json.loads(data)["attributes"]
        newer = attributes[FORMAT_KEY] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError):
        raise damaged from None
    if newer:
        raise StoreError(
            f"{folder.location} has format {attributes[FORMAT_KEY]}, and this Tallgrass reads up to "
            f"{FORMAT_VERSION}. Upgrade Tallgrass to open it."
        )
    job = attributes.get("tallgrass_job")
    if hash_json(job) != attributes.get("tallgrass_checksum"):
        raise damaged
    arrays = {
        path: ArraySpec(path, tuple(spec["shape"]), tuple(spec["chunks"]), spec["dtype"], tuple(spec["dims"]))
        for path, spec in job["arrays"].items()
    }
    return Manifest(**{**job, "request": Request(**job["request"]), "arrays": arrays})
