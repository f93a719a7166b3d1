"""What stands between each operation and the hardware."""

import subprocess
import sys
import time
from functools import partial

import dask
import numpy as np
from commands import TALLGRASS
from harness import Row, clocked, fresh, made, overhead, timed, warm_cluster
from tall import bare_gram, bare_pass, new_array, wide_store

import tallgrass as tg
from tallgrass.demo import schools
from tallgrass.linalg.core import eigensolver
from tallgrass.mcmc.kernels.base import EagerDensity

ROWS = {20: 10_000_000, 100: 2_000_000, 1000: 200_000}


def random_store(count, width, dtype):
    def write(path):
        rng, step = np.random.default_rng(width), count // 40
        a, b = (
            new_array(path / "a", (count, width), step, dtype),
            new_array(path / "b", (count,), step, dtype),
        )
        for start in range(0, count, step):
            a[start : start + step] = block = rng.standard_normal((step, width), dtype) + 0.5
            b[start : start + step] = block[:, :5].sum(axis=1) + rng.standard_normal(step)

    path = made(f"random-{width}-{dtype}", write)
    return path / "a", path / "b"


def width_rows():
    with warm_cluster() as client:
        for width, count in ROWS.items():
            for dtype in ("float64", "float32"):
                yield from one_width(
                    client, *random_store(count, width, dtype), f"{count:,} x {width:,} {dtype}"
                )


def one_width(client, a, b, work):
    calls = {
        "lstsq": lambda: tg.lstsq(a, b, out=fresh("width")),
        "pca": lambda: tg.pca(a, k=10, out=fresh("width")),
    }
    (bare, _), *ours = timed(lambda: bare_gram(client, a), *calls.values())
    for name, (seconds, _) in zip(calls, ours, strict=True):
        yield overhead(f"`{name}`, {work}", "bare loop", seconds, bare, 1.3)


def krylov_rows():
    a, basis, moments, extend = wide_store()[0], np.ones((4000, 24)), [], eigensolver._Lanczos._extend
    eigensolver._Lanczos._extend = lambda *arguments: (
        moments.append(time.perf_counter()) or extend(*arguments)
    )
    with warm_cluster() as client:
        [(bare, _)] = timed(lambda: bare_pass(client, a, lambda panel: (panel @ basis).T @ panel))
        tg.svd(a, k=20, out=fresh("svd"))
    yield overhead(
        "one Krylov pass, 40,000 x 4,000 by 24",
        "the read and two products",
        np.median(np.diff(moments)),
        bare,
        1.3,
    )


def cheap_density_rows():
    with clocked(EagerDensity, "walk") as inside, dask.config.set(num_workers=1):
        [(seconds, _)] = timed(lambda: tg.sample(schools.model, 4096, 1000, out=fresh("cheap")), repeats=1)
    share, work = sum(inside) / seconds, "share of the time in density and kernel, eight schools, one thread"
    yield Row(
        work,
        "",
        f"{share:.0%}",
        "",
        "",
        "70%",
        share >= 0.7,
        f"4,096 chains of 1,000 draws in {seconds:.1f} s",
    )


def small_rows():
    table = made(
        "small.csv",
        lambda path: np.savetxt(
            path, np.random.default_rng(0).random((100, 2)), delimiter=",", header="x,y", comments=""
        ),
    )
    yield from cold_starts(
        {"`tallgrass regress` on a small CSV": ([TALLGRASS, "regress", table, "y ~ x"], 1.5)}
    )


def start_rows():
    yield from cold_starts(
        {
            "`tallgrass --help`": ([TALLGRASS, "--help"], 0.5),
            "`import tallgrass`": ([sys.executable, "-c", "import tallgrass"], 0.3),
        }
    )


def cold_starts(runs):
    for work, (words, target) in runs.items():
        [(seconds, _)] = timed(partial(subprocess.run, words, check=True, capture_output=True))
        yield Row(work, "", f"{seconds:.2f} s", "", "", f"{target} s", seconds <= target)
