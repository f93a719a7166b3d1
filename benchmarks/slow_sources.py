"""Reading from a cold disk, and from an S3 server on this machine behind a delay."""

import asyncio
import multiprocessing
import os
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from commands import TALLGRASS
from files import written
from hardware import random_store
from harness import fresh, overhead, speedup, timed, warm_cluster, whole_command

import tallgrass as tg
from tallgrass.store import remote

sys.path.append(str(Path(__file__).parents[1] / "tests"))

DELAY_SECONDS = 0.03
DOWNLOAD = """
import sys, s3fs
files = s3fs.S3FileSystem()
starts = list(range(0, files.size(sys.argv[1]), 1 << 23))
files.cat_ranges([sys.argv[1]] * len(starts), starts, [at + (1 << 23) for at in starts], batch_size=10)
"""


def rows():
    a, _ = random_store(2_000_000, 100, "float64")
    yield cold(a)
    yield delayed(a)


def cold(a):
    files = sorted(a.glob("c/*/0"))

    def after_eviction(work):
        for path in files:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return timed(work, repeats=1)[0][0]

    with warm_cluster() as client:
        ours, theirs = (
            min(after_eviction(work) for _ in range(3))
            for work in (
                lambda: tg.pca(a, 10, out=fresh("cold")),
                lambda: client.gather(client.map(just_read, files, pure=False)),
            )
        )
    return overhead("`pca` of 1.6 GB, cold page cache", "just reading it", ours, theirs, None)


def just_read(path):
    buffer = bytearray(1 << 19)
    with path.open("rb") as file:
        while file.readinto(buffer):
            pass


@contextmanager
def late_server():
    from parts.processes import free_ports
    from parts.s3 import S3Server

    (folder := fresh("s3")).mkdir(parents=True)
    server, (port,) = S3Server(folder), free_ports(1)
    relay = multiprocessing.get_context("spawn").Process(
        target=serve_late, args=(port, server.port), daemon=True
    )
    os.environ.update(server.environment, AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}")
    try:
        relay.start()
        server.start()
        yield server
    finally:
        relay.kill()
        server.kill()


def delayed(a):
    seconds = []
    with late_server() as server, warm_cluster() as client:
        server.files.put(str(a), "bucket/a.zarr", recursive=True)
        for ahead in (remote.REQUESTS_AHEAD, 0):
            client.run(lambda ahead: setattr(sys.modules[remote.__name__], "REQUESTS_AHEAD", ahead), ahead)
            seconds.append(
                timed(lambda: tg.pca("s3://bucket/a.zarr", 10, out=fresh("late")), repeats=3)[0][0]
            )
    work = "`pca` of 1.6 GB from S3, 30 ms a request"
    return speedup(work, "the same without reading ahead", *seconds, None, "the server shares the cores")


def parquet_rows():
    path, url = written(5_000_000, "parquet"), "s3://bucket/table.parquet"
    with late_server() as server:
        server.files.put(str(path), url)
        (ours, _), (theirs, _), (bare, _) = timed(
            *(partial(whole_command, TALLGRASS, "regress", each, "c0 ~ .") for each in (url, path)),
            partial(whole_command, sys.executable, "-c", DOWNLOAD, url),
        )
    work = "`tallgrass regress`, Parquet of 0.5 GB on S3, 30 ms a request"
    note = f"the server and the delay share the cores; a script that only downloads it takes {bare:.2f} s"
    yield overhead(work, "the local file", ours, theirs, 1.5, note)


def serve_late(port, server_port):
    async def copy(reader, writer, delay):
        while data := await reader.read(1 << 20):
            await asyncio.sleep(delay)
            writer.write(data)
            await writer.drain()
        writer.close()

    async def connect(reader, writer):
        answers, requests = await asyncio.open_connection("127.0.0.1", server_port, limit=1 << 22)
        await asyncio.gather(
            copy(reader, requests, DELAY_SECONDS), copy(answers, writer, 0), return_exceptions=True
        )

    async def serve():
        await (await asyncio.start_server(connect, "127.0.0.1", port)).serve_forever()

    asyncio.run(serve())
