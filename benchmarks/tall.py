"""Tall and wide linear algebra, beside Dask's own and a bare loop, on the same stores and cluster."""

import time
from functools import partial

import dask.array as da
import numpy as np
import scipy.linalg
import zarr
from harness import DATA, Row, fresh, overhead, peak_memory, speedup, timed, warm_cluster
from sklearn import decomposition

import tallgrass as tg

ROWS, WIDTH, CHUNK_ROWS = 2_000_000, 100, 50_000
COEF = np.linspace(-1, 1, WIDTH)


def rows():
    with warm_cluster():
        yield from well_conditioned(*tall_store("plain", ROWS, 1))


def further_rows():
    plain, ill = tall_store("plain", ROWS, 1), tall_store("ill", ROWS, 1e10)
    with warm_cluster() as client:
        yield checkpoints(*plain)
        yield from ill_conditioned(client, *ill)
        yield projection(plain[0])


def memory_rows():
    small, large = (
        one_pass_memory(*tall_store(name, n, 1)) for name, n in (("plain", ROWS), ("long", 10 * ROWS))
    )
    (small_peak, _, small_seconds), (peak, spilled, seconds) = small, large
    yield Row(
        "peak worker memory, `lstsq` and `pca` of 16 GB, 1 GB workers",
        "the same on 1.6 GB",
        f"{peak / 1e6:.0f} MB",
        f"{small_peak / 1e6:.0f} MB",
        f"{peak / small_peak:.2f}x",
        "1.2x, under 500 MB",
        peak < 500e6 and peak <= 1.2 * small_peak and not spilled,
        f"{spilled} bytes spilled; {seconds:.0f} s and {small_seconds:.1f} s",
    )


def well_conditioned(a, b):
    from dask_ml.decomposition import PCA

    held = zarr.open_array(a)[:]
    (ours, fit), (ours_pca, pca), (in_memory, _) = timed(
        lambda: tg.lstsq(a, b, out=fresh("lstsq")),
        lambda: tg.pca(a, k=10, out=fresh("pca")),
        lambda: decomposition.PCA(10, svd_solver="covariance_eigh").fit(held),
        repeats=7,
    )
    (theirs, coef), (theirs_pca, peer) = timed(
        partial(dask_lstsq, a, b), lambda: PCA(10, svd_solver="full").fit(da.from_zarr(a)), repeats=1
    )
    work = "2,000,000 x 100"
    note = f"coefficients differ by {relative_error(fit.coef, coef):.0e}"
    yield speedup(f"`lstsq`, {work}", "`dask.array.linalg.lstsq`", ours, theirs, 25, note)
    note = f"variances differ by {relative_error(pca.explained_variance, peer.explained_variance_):.0e}"
    yield speedup(f"`pca`, {work}", "dask-ml `PCA`", ours_pca, theirs_pca, 15, note)
    yield speedup(
        f"`pca` from disk, {work}", "scikit-learn `covariance_eigh`, in memory", ours_pca, in_memory, 1
    )


def checkpoints(a, b):
    (stored, _), (unstored, _) = timed(
        lambda: tg.lstsq(a, b, out=fresh("lstsq")), lambda: tg.lstsq(a, b), repeats=21
    )
    return overhead("`lstsq` with a job folder", "the same without", stored, unstored, 1.05)


def ill_conditioned(client, a, b):
    (ours, fit), (bare, _) = timed(lambda: tg.lstsq(a, b, out=fresh("lstsq")), lambda: bare_gram(client, a))
    [(theirs, coef)] = timed(partial(dask_lstsq, a, b), repeats=1)
    note = f"coefficients off by {relative_error(fit.coef, COEF):.0e}; its {relative_error(coef, COEF):.0e}"
    yield speedup("`lstsq` at condition 1e10", "`dask.array.linalg.lstsq`", ours, theirs, 5, note)
    yield overhead("`lstsq` at condition 1e10", "bare loop", ours, bare, 2.5)


def projection(a, k=20):
    matrix = np.random.default_rng(0).standard_normal((WIDTH, k)) / np.sqrt(k)
    (ours, _), (theirs, _) = timed(
        lambda: tg.project(a, k=k, out=fresh("project")),
        lambda: (da.from_zarr(a) @ matrix).to_zarr(str(fresh("product"))),
    )
    return speedup(f"`project` to Zarr, k = {k}", "`(X @ G).to_zarr`", ours, theirs, 1.5)


def one_pass_memory(a, b):
    """The highest resident size of any worker, the bytes spilled, and the seconds taken."""
    with warm_cluster(memory="1GB") as client, peak_memory(client) as peak:
        began = time.perf_counter()
        tg.lstsq(a, b, out=fresh("lstsq"))
        tg.pca(a, k=10, out=fresh("pca"))
        seconds = time.perf_counter() - began
        spilled = client.run(lambda dask_worker: dask_worker.data.cumulative_metrics["disk-write", "bytes"])
        return peak.workers, int(sum(spilled.values())), seconds


def dask_lstsq(a, b):
    return da.linalg.lstsq(da.from_zarr(a), da.from_zarr(b))[0].compute()


def bare_gram(client, a):
    return bare_pass(client, a, lambda panel: panel.T @ panel)


def bare_pass(client, a, product):
    """The least that one pass can cost: each worker reads half the chunks into one buffer and multiplies, in
    float64."""
    files, stored = sorted(a.glob("c/*/0")), zarr.open_array(a)
    loop = partial(sum_over_files, product, stored.shape[1], stored.dtype)
    return sum(client.gather(client.map(loop, [files[::2], files[1::2]], pure=False)))


def sum_over_files(product, width, dtype, files):
    buffer, total = np.empty((max(62_500 // width, min(2 * width, 2_000_000 // width)), width), dtype), 0
    for path in files:
        with path.open("rb") as file:
            while count := file.readinto(buffer):
                total += product(buffer[: count // buffer[0].nbytes].astype(float, copy=False))
    return total


def tall_store(name, count, condition):
    """A with the given condition, and b = A COEF, with noise if A is well conditioned."""
    a, b = DATA / f"{name}-a.zarr", DATA / f"{name}-b.zarr"
    done = DATA / f"{name}.done"
    if not done.exists():
        rng = np.random.default_rng(0)
        mix = (
            np.geomspace(1, 1 / condition, WIDTH)[:, None]
            * scipy.linalg.qr(rng.normal(size=(WIDTH, WIDTH)))[0]
        )
        stored_a, stored_b = new_array(a, (count, WIDTH), CHUNK_ROWS), new_array(b, (count,), CHUNK_ROWS)
        for start in range(0, count, CHUNK_ROWS):
            block = (rng.standard_normal((CHUNK_ROWS, WIDTH)) + 0.5) @ mix
            stored_a[start : start + CHUNK_ROWS] = block
            stored_b[start : start + CHUNK_ROWS] = block @ COEF + (condition == 1) * rng.normal(
                size=CHUNK_ROWS
            )
        done.touch()
    return a, b


def wide_store(count=40_000, width=4_000):
    """A matrix with singular values 1 / sqrt(i): ten stacked, signed copies of a square one."""
    path, values = DATA / "wide.zarr", 1 / np.sqrt(np.arange(1, width + 1))
    done = DATA / "wide.done"
    if not done.exists():
        rng = np.random.default_rng(0)
        left, right = (scipy.linalg.qr(rng.standard_normal((width, width)))[0] for _ in range(2))
        square = (left * values) @ right / np.sqrt(count // width)
        stored = new_array(path, (count, width), width // 2)
        for start in range(0, count, width):
            stored[start : start + width] = rng.permutation(square) * rng.choice([-1, 1], (width, 1))
        done.touch()
    return path, values


def new_array(path, shape, chunk_rows, dtype="f8"):
    chunks = (chunk_rows, *shape[1:])
    return zarr.create_array(path, shape=shape, chunks=chunks, dtype=dtype, compressors=None, overwrite=True)


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
