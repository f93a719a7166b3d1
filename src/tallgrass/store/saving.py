"""A result into its job folder, and out again."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallgrass.errors import StoreError
from tallgrass.hashes import hash_array, hash_json
from tallgrass.store.arrays import TEXT, ArraySpec, Index
from tallgrass.store.attempts import new_attempt
from tallgrass.store.folder import Folder
from tallgrass.store.job import Location, OwnedJob, open_folder, published_job
from tallgrass.store.manifest import STAGED, Manifest, Request
from tallgrass.store.publishing import is_remote
from tallgrass.store.records import Json, decode, encode, record_name
from tallgrass.store.remote import each_at_once
from tallgrass.store.stored_array import StoredArray

RESULT_WRITER = "result"
_CHUNK_BYTES = 1 << 26


def save_result(job: OwnedJob, result: Any) -> Manifest:
    """Write the array fields, and give the manifest that would publish them.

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


def save_alone(
    result: Any, location: Location, overwrite: bool, inherited_warnings: list[str], call: dict[str, str]
) -> None:
    """As a finished job with no input. To save the same result again writes it again."""
    folder, stored = open_folder(location), list[Any]()
    published, attempt = published_job(folder), new_attempt()
    new = Manifest(
        Request("save", {}),
        record_name(type(result)) or "",
        {},
        digest_of(result, stored)[:16],
        inherited_warnings=inherited_warnings,
        call=call,
        attempt=attempt,
    )
    if published is not None and published.id != new.id and not (overwrite or published.replaceable):
        raise StoreError(
            f"{folder.location} holds another result. Choose another folder, or pass overwrite=True."
        )
    job = OwnedJob(folder, new, attempt, lambda claim: None)
    try:
        if job.published.id != new.id:
            job.begin(replace(new, staging=f"{STAGED}/{new.id}", base=job.published.id))
        for target, source in zip(
            job.declare([each.spec for each in stored], RESULT_WRITER), stored, strict=True
        ):
            job.mark_whole(
                target.spec.path, {at: target.write_chunk(at, chunk) for at, chunk in _chunks(source)}
            )
        job.finish(save_result(job, result))
    except BaseException:
        job.lease.release("interrupted")
        raise
    job.lease.release("done")


def digest_of(result: Any, stored: list[Any]) -> str:
    """Of all that it holds. The arrays that steps have stored are added to the list."""

    def of_array(values: NDArray[Any]) -> Json:
        return values.tolist() if values.dtype.kind in "OUT" else hash_array(values)

    def put(path: str, leaf: Any) -> Json:
        if isinstance(leaf, np.ndarray):
            return of_array(leaf)
        stored.append(leaf)
        return hash_json([of_array(chunk) for _, chunk in _chunks(leaf)])

    return hash_json(encode(result, put))


def _chunks(array: Any) -> Iterator[tuple[Index, NDArray[Any]]]:
    return ((index, array.region(array.spec.slices(index)).read()) for index in array.spec.indices())


def write_whole(job: OwnedJob, arrays: Mapping[ArraySpec, NDArray[Any]], writer: str) -> list[StoredArray]:
    def write(stored: StoredArray) -> StoredArray:
        spec, values = stored.spec, arrays[stored.spec]
        sums = {
            index: stored.write_chunk(index, np.asarray(values[spec.slices(index)]))
            for index in spec.indices()
        }
        return replace(stored, sums=sums)

    written = each_at_once(is_remote(job.folder), write, job.declare(arrays, writer))
    return [job.mark_whole(each.spec.path, each.sums) for each in written]


def load_result(folder: Folder, manifest: Manifest, wrap: Callable[[StoredArray], object]) -> Any:
    """Read a finished job's result. `wrap` makes a field's value of an array that a step stored."""

    def get(reference: Json) -> object:
        if "stored" in reference:
            return wrap(StoredArray.of(folder, manifest, reference["stored"]))
        values = StoredArray.of(folder, manifest, reference["array"]).read()
        return np.asarray(values, dtype=str if reference["unicode"] else None, order=reference["order"])

    return decode(manifest.result, get)


def whole_spec(path: str, values: NDArray[Any], dims: tuple[str, ...] | None) -> ArraySpec:
    if dims is None:
        dims = tuple(f"{path.replace('/', '_')}_{axis}" for axis in range(values.ndim))
    dims = (*dims, *(f"{dims[-1]}_{axis}" for axis in range(1, values.ndim - len(dims) + 1)))
    chunks = [max(1, size) for size in values.shape]
    if values.ndim:
        chunks[0] = min(chunks[0], max(1, _CHUNK_BYTES // max(1, values[:1].nbytes)))
    dtype = TEXT if values.dtype.kind in "OUT" else values.dtype.name
    return ArraySpec(path, values.shape, tuple(chunks), dtype, dims[: values.ndim])
