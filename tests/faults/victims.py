"""Jobs that stop at a chosen point of their work, so that a test can harm them exactly there.

As a program: victims.py KIND OUT TRIPWIRE_FOLDER [WORKERS | CLUSTER [detach]]
"""

import hashlib
import os
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
from parts.processes import eventually

import tallgrass as tg

BLOCKS = 8


@dataclass(frozen=True)
class Tripwire:
    """Counts work in a file. Once armed, work past the count waits until the test lets it go."""

    folder: Path

    def __call__(self):
        with (self.folder / "count").open("ab") as file:
            file.write(b".")
        while self.count > self._limit():
            (self.folder / f"waiting-{os.getpid()}").touch()
            time.sleep(0.02)

    @property
    def count(self):
        path = self.folder / "count"
        return path.stat().st_size if path.exists() else 0

    def arm(self, count):
        # The target of a link, since a file that the job read would be a part of it.
        (self.folder / "next").symlink_to(str(count))
        (self.folder / "next").replace(self.folder / "limit")

    def let_go(self):
        self.arm(10**12)

    def caught(self):
        """The id of a process that is held at the wire, once there is one."""
        for path in self.folder.glob("waiting-*"):
            path.unlink()
        held = eventually(lambda: sorted(self.folder.glob("waiting-*")))
        return int(held[0].name.removeprefix("waiting-"))

    def _limit(self):
        path = self.folder / "limit"
        return int(str(path.readlink())) if path.is_symlink() else 10**12


def _block(wire, block_id=None):
    wire()
    return np.random.default_rng(block_id[0]).standard_normal((200, 300)) / np.arange(1, 301) ** 0.5


def pca_call(wire):
    data = da.map_blocks(
        partial(_block, wire), chunks=((200,) * BLOCKS, (300,)), meta=np.empty((0, 0)), name="decaying"
    )
    return tg.pca, (data,), {"k": 3, "method": "randomized", "tol": 1e-10}


class _Density:
    """A Gaussian that steps on the wire at every 20th call in a task."""

    def __init__(self, wire):
        self.wire = wire
        self.calls = 0

    def __call__(self, x):
        self.calls += 1
        if self.calls % 20 == 0:
            self.wire()
        return -0.5 * ((x / [1.0, 3.0]) ** 2).sum(axis=1)


def _gradient(x):
    return -x / np.array([1.0, 9.0])


def sample_call(wire):
    return tg.sample, (tg.Model(_Density(wire), 2, grad=_gradient),), {"chains": 512, "draws": 600}


CALLS = {"pca": pca_call, "sample": sample_call}


def run(kind, wire, **job):
    function, args, options = CALLS[kind](wire)
    return function(*args, **options, **job)


def submit(kind, wire, **job):
    function, args, options = CALLS[kind](wire)
    return tg.submit(function, *args, **options, **job)


def bits(result):
    """A hash of everything in a result."""
    digest = hashlib.sha256(repr(result.to_dict()).encode())
    if type(result).__name__ == "Samples":
        digest.update(result["x"].compute(scheduler="sync").tobytes())
    return digest.hexdigest()


if __name__ == "__main__":
    import victims  # By its name, so that workers can import what the tasks refer to.

    from tallgrass.cluster.local import local_cluster

    kind, out, folder, *where = sys.argv[1:]
    job = partial(victims.run, kind, victims.Tripwire(Path(folder)), out=out)
    if where and where[0].isdecimal():
        with local_cluster(int(where[0])) as client:
            job(client=client)
    elif "detach" in where:
        victims.submit(kind, victims.Tripwire(Path(folder)), out=out, client=where[0])
        time.sleep(600)
    else:
        job(client=where[0] if where else None)
