"""Users' own work: a fold beside the built-in pass that does as much, and a map beside joblib."""

import time

import joblib
import numpy as np
import psutil
from harness import Row, fresh, overhead, peak_memory, timed, warm_cluster
from tall import ROWS, relative_error, tall_store

import tallgrass as tg

ITEMS = 100_000


def rows():
    yield gram()
    yield quick_items()
    yield memory_of_items()


def gram():
    a, _ = tall_store("plain", ROWS, 1)
    with warm_cluster():
        (ours, found), (theirs, fit) = timed(
            lambda: tg.fold(a, lambda x: x.T @ x, out=fresh("fold")),
            lambda: tg.fit_gaussian(a, out=fresh("gaussian")),
            repeats=11,
        )
    expected = ROWS * (fit.cov + np.outer(fit.mean, fit.mean))
    note = f"they differ by {relative_error(found, expected):.0e}"
    return overhead("`fold`, a Gram matrix of 2,000,000 x 100", "`fit_gaussian`", ours, theirs, 1, note)


def memory_of_items(count=2_000_000):
    tg.map(abs, range(ITEMS), out=fresh("map"))
    before = psutil.Process().memory_info().rss
    with peak_memory() as peak:
        tg.map(abs, range(count), out=fresh("map"))
    each = (peak.client - before) / count
    return Row(
        f"`map`, memory for each of {count:,} items",
        "",
        f"{each:.0f} bytes",
        "",
        "",
        "100 bytes",
        each <= 100,
    )


def quick_items():
    def busy(item):
        # Processor time, so that what else runs on the cores is charged in full.
        end = time.thread_time() + 0.001
        while time.thread_time() < end:
            pass
        return item / 2

    def mapped():
        out = fresh("map")
        return list(tg.map(busy, range(ITEMS), out=out)), out

    with warm_cluster(), joblib.Parallel(2) as parallel:
        parallel(joblib.delayed(busy)(item) for item in range(100))
        (ours, (values, out)), (theirs, expected) = timed(
            mapped, lambda: parallel(joblib.delayed(busy)(item) for item in range(ITEMS)), repeats=3
        )
    files = sum(path.is_file() for path in out.rglob("*"))
    row = overhead("`map`, 100,000 items of 1 ms", "`joblib.Parallel`, nothing stored", ours, theirs, 1.3)
    return row._replace(
        target="1.3x, under 1,000 files",
        met=row.met and files < 1000 and values == expected,
        note=f"{files} files",
    )
