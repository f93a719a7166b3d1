"""What the benchmarks share: a warm two-worker cluster, a timer, and the row that they report.

A benchmark is a module with `rows()`, which yields `Row`s. `run.py` lists the modules.
"""

import multiprocessing
import os
import shutil
import statistics
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import psutil

from tallgrass.cluster.local import local_cluster

# Inputs are made once and kept here, since the largest takes minutes to write.
DATA = Path(os.environ.get("TALLGRASS_BENCHMARK_DATA", Path(tempfile.gettempdir()) / "tallgrass-benchmarks"))
OUT = DATA / "out"


class Row(NamedTuple):
    """`ours` and `theirs` are figures with their units; `note` gives the errors."""

    work: str
    peer: str
    ours: str
    theirs: str
    ratio: str
    target: str
    met: bool
    note: str = ""


def speedup(work, peer, ours, theirs, target, note=""):
    """A row for two times in seconds, where Tallgrass should be `target` times as fast."""
    ratio = theirs / ours
    return Row(
        work,
        peer,
        f"{ours:.2f} s",
        f"{theirs:.2f} s",
        f"{ratio:.1f}x as fast",
        f"{target}x" if target else "",
        ratio >= (target or 0),
        note,
    )


def overhead(work, peer, ours, theirs, target, note=""):
    """A row for two times in seconds, where Tallgrass may take `target` times as long."""
    ratio = ours / theirs
    return Row(
        work,
        peer,
        f"{ours:.2f} s",
        f"{theirs:.2f} s",
        f"{ratio:.2f}x the time",
        f"{target}x" if target else "",
        ratio <= (target or ratio),
        note,
    )


def timed(*functions, repeats=5):
    """For each function, its median seconds and last value. They take turns, so drift hits all alike."""
    seconds = [[] for _ in functions]
    values = [None] * len(functions)
    for _ in range(repeats):
        for index, function in enumerate(functions):
            began = time.perf_counter()
            values[index] = function()
            seconds[index].append(time.perf_counter() - began)
    return [(statistics.median(times), value) for times, value in zip(seconds, values, strict=True)]


def apart(function, *arguments):
    """In a fresh process, so that nothing is compiled yet."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@contextmanager
def warm_cluster(memory=None):
    """The default client of two single-threaded workers that have imported the libraries."""
    with local_cluster(workers=2, memory=memory) as client, client.as_current():
        client.run(_import_everything)
        yield client


@contextmanager
def peak_memory(client=None):
    """The highest resident sizes meanwhile, of this process and of any worker. None of them may die."""
    workers = [psutil.Process(pid) for pid in client.run(os.getpid).values()] if client else []
    peak, done = SimpleNamespace(client=0, workers=0), threading.Event()

    def watch():
        while not done.wait(0.02):
            peak.client = max(peak.client, psutil.Process().memory_info().rss)
            peak.workers = max([peak.workers, *(worker.memory_info().rss for worker in workers)])

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield peak
        finally:
            done.set()
    # A worker that is killed at its limit stays under it, and its job still ends.
    watching.result()


def whole_command(*words):
    """Run it to its end: what it printed, and the most memory that it and its children held at once."""
    with psutil.Popen(
        list(map(str, words)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        peak = 0
        while True:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(True))))
            with suppress(subprocess.TimeoutExpired):
                output, errors = process.communicate(timeout=0.05)
                break
    assert process.returncode == 0, errors
    return SimpleNamespace(output=output, peak=peak)


def fresh(name):
    """A job folder that does not exist yet. They are cleared together, outside the timings."""
    return OUT / f"{name}-{time.monotonic_ns()}"


def made(name, make):
    """The path of an input, which `make(path)` writes unless it is there."""
    path, done = DATA / name, DATA / f"{name}.done"
    if not done.exists():
        make(path)
        done.touch()
    return path


def clear_outputs():
    shutil.rmtree(OUT, ignore_errors=True)


def _import_everything():
    import tallgrass

    for name in tallgrass.__all__:
        getattr(tallgrass, name)


@contextmanager
def clocked(owner, name):
    """Gives a list that gets the seconds of each call of a method."""
    seconds, method = [], getattr(owner, name)

    def timed_method(*arguments):
        began = time.perf_counter()
        value = method(*arguments)
        seconds.append(time.perf_counter() - began)
        return value

    with mock.patch.object(owner, name, timed_method):
        yield seconds
