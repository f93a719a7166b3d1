"""A result into its job folder, and out again."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallgrass.store.arrays import TEXT, ArraySpec
from tallgrass.store.folder import Folder
from tallgrass.store.job import OwnedJob
from tallgrass.store.manifest import Manifest
from tallgrass.store.records import Json, decode, encode
from tallgrass.store.results import Result
from tallgrass.store.stored_array import StoredArray

RESULT_WRITER = "result"
_CHUNK_BYTES = 1 << 26


def save_result(job: OwnedJob, result: Result) -> Manifest:
    """Write the array fields, and give the manifest that would vouch for them.

    A field may also hold arrays that steps have stored: anything with the `spec` of one.
    """
    dims = {field.name: field.metadata.get("dims") for field in dataclasses.fields(result)}
    pending: dict[ArraySpec, NDArray[Any]] = {}

    def put(path: str, leaf: Any) -> Json:
        if not isinstance(leaf, np.ndarray):
            return {"stored": leaf.spec.path}
        spec = whole_spec(f"{result._group}/{path}".lstrip("/"), leaf, dims.get(path))
        pending[spec] = leaf
        # Memory order decides which BLAS routine runs, and so the bits of what is computed later.
        order = "F" if leaf.flags.f_contiguous and not leaf.flags.c_contiguous else "C"
        return {"array": spec.path, "order": order, "unicode": leaf.dtype.kind == "U"}

    tree = encode(result, put)
    write_whole(job, pending, RESULT_WRITER)
    return job.concluded(tree)


def write_whole(job: OwnedJob, arrays: Mapping[ArraySpec, NDArray[Any]], writer: str) -> list[StoredArray]:
    whole = []
    for stored in job.declare(arrays, writer):
        spec, values = stored.spec, arrays[stored.spec]
        sums = {
            index: stored.write_chunk(index, np.asarray(values[spec.slices(index)]))
            for index in spec.indices()
        }
        whole.append(job.vouch(spec.path, sums))
    return whole


def load_result(folder: Folder, manifest: Manifest, wrap: Callable[[StoredArray], object]) -> Result:
    """Read a finished job's result. `wrap` makes a field's value of an array that a step stored."""

    def get(reference: Json) -> object:
        if "stored" in reference:
            return wrap(StoredArray.of(folder, manifest, reference["stored"]))
        values = StoredArray.of(folder, manifest, reference["array"]).read()
        return np.asarray(values, dtype=str if reference["unicode"] else None, order=reference["order"])

    loaded: Result = decode(manifest.result, get)
    return loaded


def whole_spec(path: str, values: NDArray[Any], dims: tuple[str, ...] | None) -> ArraySpec:
    if dims is None:
        dims = tuple(f"{path.replace('/', '_')}_{axis}" for axis in range(values.ndim))
    dims = (*dims, *(f"{dims[-1]}_{axis}" for axis in range(1, values.ndim - len(dims) + 1)))
    chunks = [max(1, size) for size in values.shape]
    if values.ndim:
        chunks[0] = min(chunks[0], max(1, _CHUNK_BYTES // max(1, values[:1].nbytes)))
    dtype = TEXT if values.dtype.kind in "OUT" else values.dtype.name
    return ArraySpec(path, values.shape, tuple(chunks), dtype, dims[: values.ndim])
