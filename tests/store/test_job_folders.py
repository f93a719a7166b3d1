import json
import multiprocessing
import os
import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from tallgrass.errors import StoreError
from tallgrass.store.arrays import TEXT, ArraySpec
from tallgrass.store.attempts import LAPSE_SECONDS, latest_claim, new_attempt
from tallgrass.store.checksum import DamagedError
from tallgrass.store.folder import SupersededError
from tallgrass.store.job import OwnedJob, open_folder, require_manifest
from tallgrass.store.manifest import Manifest, Request
from tallgrass.store.records import decode, record


@record("tests.Pair")
class Pair(NamedTuple):
    left: object
    right: object


class Waited(Exception):
    pass


def refuse_to_wait(claim):
    raise Waited


def own(path):
    manifest = Manifest(Request("count", {"k": 1}), "Pair", {}, "one")
    job = OwnedJob(open_folder(path), manifest, new_attempt(), refuse_to_wait)
    job.begin(manifest)
    return job


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = own(tmp_path_factory.mktemp("job"))
    yield job
    job.lease.release("done")


arrays = hnp.arrays(st.sampled_from(["f8", "f4", "i8", "?"]), hnp.array_shapes(min_dims=0, min_side=0))
trees = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | arrays,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(st.sampled_from(["leaf", "float", "record", "a/b"]), inner)
    ),
    max_leaves=6,
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(trees)
def test_a_checkpoint_gives_back_the_same_value_and_types(job, value):
    job.checkpoints.save("value", value)
    with np.printoptions(floatmode="unique", threshold=10**6):
        assert repr(job.checkpoints.load("value")) == repr(value)


def test_every_flipped_bit_in_a_checkpoint_is_noticed(job):
    job.checkpoints.save("small", np.arange(3.0))
    path = job.folder.root / job.checkpoints.prefix / "small"
    whole = path.read_bytes()
    for position in range(len(whole)):
        path.write_bytes(
            whole[:position] + bytes([whole[position] ^ 1 << position % 8]) + whole[position + 1 :]
        )
        with pytest.raises(DamagedError, match="small fails its checksum"):
            job.checkpoints.load("small")


def test_only_declared_classes_are_stored_or_rebuilt(job):
    with pytest.raises(TypeError, match="@record"):
        job.checkpoints.save("bad", {"value": object()})
    with pytest.raises(StoreError, match="no stored type"):
        decode({"record": "Popen", "fields": {}}, lambda reference: None)


@pytest.mark.parametrize(
    "values",
    [
        np.arange(35.0).reshape(7, 5),
        np.arange(7, dtype="int16"),
        np.arange(7) > 2,
        np.arange(7) * 1j,
        np.array(["", "naïve", "雪", "=1", "a\nb"], dtype=object),
    ],
    ids=lambda values: values.dtype.name,
)
def test_zarr_reads_the_arrays_that_we_write(job, values):
    dtype = TEXT if values.dtype == object else values.dtype.name
    spec = ArraySpec(
        f"group/{dtype}", values.shape, (3, 2)[: values.ndim], dtype, ("row", "column")[: values.ndim]
    )
    [stored] = job.declare([spec], "test")
    sums = {index: stored.write_chunk(index, values[spec.slices(index)]) for index in spec.indices()}
    stored = job.mark_whole(spec.path, sums)
    opened = zarr.open_group(job.folder.root, mode="r")[spec.path]
    assert opened[...].tolist() == stored.read().tolist() == values.tolist()
    assert opened.metadata.dimension_names == spec.dims


def test_a_second_owner_waits_until_the_first_lets_go(tmp_path):
    first = own(tmp_path)
    with pytest.raises(Waited):
        own(tmp_path)
    first.lease.release("interrupted")
    own(tmp_path).lease.release("done")
    assert latest_claim(open_folder(tmp_path)).number == 2


def own_and_die(path):
    own(path)
    os._exit(0)


def test_a_dead_owner_on_this_machine_is_replaced_without_a_wait(tmp_path):
    child = multiprocessing.get_context("spawn").Process(target=own_and_die, args=(tmp_path,))
    child.start()
    child.join()
    assert latest_claim(open_folder(tmp_path)).state == "running"
    own(tmp_path).lease.release("done")


def test_an_owner_elsewhere_lives_until_its_heartbeat_lapses(job):
    claim = replace(latest_claim(job.folder), machine="elsewhere", beat=time.time())
    assert claim.alive
    assert not replace(claim, beat=time.time() - LAPSE_SECONDS - 1).alive


def test_a_straggler_of_an_earlier_owner_cannot_write_or_remove(tmp_path):
    first = own(tmp_path)
    first.lease.release("interrupted")
    second = own(tmp_path)
    second.checkpoints.save("value", "new")
    with pytest.raises(SupersededError):
        first.checkpoints.save("value", "old")
    with pytest.raises(SupersededError):
        first.checkpoints.remove("value")
    assert second.checkpoints.load("value") == "new"
    second.lease.release("done")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.replace('"k": 1', '"k": 2'), "is damaged"),
        (lambda text: text[:-20], "is damaged"),
        (lambda text: text.replace('"tallgrass_format": 3', '"tallgrass_format": 99'), "Upgrade Tallgrass"),
    ],
)
def test_an_altered_manifest_is_refused(tmp_path, edit, message):
    own(tmp_path).lease.release("done")
    root = tmp_path / "zarr.json"
    assert json.loads(root.read_text())["attributes"]["tallgrass_format"] == 3
    root.write_text(edit(root.read_text()))
    with pytest.raises(StoreError, match=message):
        require_manifest(open_folder(tmp_path))
