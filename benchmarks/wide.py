"""Ridge, the lasso and the scan from disk, beside peers that load the data. Each runs in a fresh process."""

import os
import re
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from harness import DATA, Row, apart, made, overhead, speedup
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, lsmr

import tallgrass as tg


def measure(function, *arguments):
    """Seconds, the most bytes that the process held, and the value."""
    began, value = time.perf_counter(), function(*arguments)
    seconds, status = time.perf_counter() - began, Path("/proc/self/status").read_text()
    return seconds, 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]), value


def with_passes(function, *arguments, **options):
    from tallgrass.engine.run import Run

    with mock.patch.object(Run, "begin_step", autospec=True, side_effect=Run.begin_step) as steps:
        found = function(*arguments, **options)
    return found, sum(isinstance(each.args[-1], tg.Table) for each in steps.call_args_list)


def write_words(path, rows, width):
    """Counts of 50 words a row by Zipf's law, as AnnData. The response depends on 300 common ones."""
    import anndata

    rng = np.random.default_rng(0)
    shares = np.cumsum(1 / np.arange(30, width + 30))
    columns = rng.permutation(width).astype(np.int32)
    words = columns[np.searchsorted(shares, shares[-1] * rng.random(rows * 50))]
    x = sparse.csr_matrix((np.ones(rows * 50), words, np.arange(rows + 1) * 50), (rows, width))
    x.sum_duplicates()
    slopes = np.zeros(width)
    slopes[rng.choice(columns[:10_000], 300, replace=False)] = rng.normal(size=300)
    np.save(response_of(path), x @ slopes + rng.normal(size=rows))
    anndata.AnnData(x).write_h5ad(path)


def write_dense(path, rows, width):
    """Columns with a correlation of a half, of which a tenth matter."""
    rng, x = np.random.default_rng(0), np.lib.format.open_memmap(path, "w+", float, (rows, width))
    for part in np.split(x, 100):
        part[:] = rng.normal(size=part.shape) + rng.normal(size=(len(part), 1))
    np.save(response_of(path), x[:, ::10] @ rng.normal(size=width // 10) + 10 * rng.normal(size=rows))


def write_genotypes(path, rows, width):
    rng, x = np.random.default_rng(0), np.lib.format.open_memmap(path, "w+", np.int8, (rows, width))
    for part in np.split(x, 100):
        part[:] = rng.integers(3, size=part.shape, dtype=np.int8)
    np.save(response_of(path), rng.normal(size=(rows, 11)))


def response_of(path):
    return path.with_suffix(".y.npy")


def make_ridge_input():
    return made("ridge.h5ad", partial(write_words, rows=2_000_000, width=1_000_000))


def make_narrow_input():
    return made("narrow.npy", partial(write_dense, rows=2_000_000, width=200))


def make_sparse_input():
    return made("lasso.h5ad", partial(write_words, rows=500_000, width=200_000))


def make_scan_input():
    return made("genotypes.npy", partial(write_genotypes, rows=50_000, width=100_000))


def load_sparse(path):
    import anndata
    import h5py

    with h5py.File(path) as file:
        return anndata.io.read_elem(file["X"])


def our_ridge(x, y, max_iter=10_000):
    with warnings.catch_warnings(action="ignore", category=tg.ConvergenceWarning):
        fit = tg.lstsq(x, y, ridge=1.0, tol=1e-8, max_iter=max_iter)
    return fit.coef, fit.iterations


def lsmr_ridge(x, y):
    """It is stopped early, since it would take thousands of iterations."""
    coef, _, iterations, *_ = lsmr(load_sparse(x), np.load(y), 1.0, atol=1e-10, btol=1e-10, maxiter=150)
    return coef, iterations


def scaled_lsmr_ridge(x, y):
    """With the columns scaled by hand, which its own `damp` does not allow."""
    x = load_sparse(x)
    lengths, (rows, width) = measure_lengths(x), x.shape
    operator = LinearOperator(
        (rows + width, width),
        lambda v: np.append(x @ (v / lengths), v / lengths),
        lambda u: (u[:rows] @ x + u[rows:]) / lengths,
    )
    coef, _, iterations, *_ = lsmr(operator, np.pad(np.load(y), (0, width)), atol=2e-9, btol=0)
    return coef / lengths, iterations


def measure_lengths(x):
    return np.sqrt(np.bincount(x.indices, x.data**2, x.shape[1]) + 1)


def ridge_rows():
    x = make_ridge_input()
    ours, theirs, scaled = (
        apart(measure, fit, x, response_of(x)) for fit in (our_ridge, lsmr_ridge, scaled_lsmr_ridge)
    )
    matrix, y = load_sparse(x), np.load(response_of(x))

    def describe(found):
        coef, iterations = found[2]
        gradient = ((y - matrix @ coef) @ matrix - coef) / measure_lengths(matrix)
        return f"{iterations} iterations to a residual of {np.linalg.norm(gradient) / np.linalg.norm(y):.0e}"

    work = "Ridge from disk, sparse 2,000,000 x 1,000,000 with 50 entries a row"
    note = f"{describe(ours)}. It was stopped after {describe(theirs)}"
    yield speedup(work, "SciPy's `lsmr`", ours[0], theirs[0], 2, note)
    yield speedup(
        work, "`lsmr` on columns scaled by hand", ours[0], scaled[0], None, f"It took {describe(scaled)}"
    )
    sizes, less = (f"{each[1] / 1e6:,.0f} MB" for each in (ours, theirs)), theirs[1] / ours[1]
    yield Row("Its memory", "SciPy's `lsmr`", *sizes, f"{less:.1f}x less", "5x", less >= 5)


def our_lasso(x, y, penalties=100):
    fit, passes = with_passes(tg.lasso, x, y, penalties=penalties)
    assert fit.converged
    return fit.penalties, fit.path[:, 1:], fit.nonzero, np.argmin(fit.cv_errors), passes


def scikit_learn_lasso(x, y, penalties):
    from sklearn.linear_model import LassoCV

    x = np.load(x)
    x /= (sd := x.std(axis=0))
    fit = LassoCV(alphas=penalties, cv=10).fit(x, np.load(y))
    return fit.alpha_, fit.coef_ / sd


def load_standardized(x):
    x = load_sparse(x).tocsc()
    sd = np.sqrt(np.ravel(x.power(2).mean(axis=0)) - np.ravel(x.mean(axis=0)) ** 2)
    sd[sd == 0] = 1
    x.data /= np.repeat(sd, np.diff(x.indptr))
    return x, sd


def celer_lasso(x, y, penalties):
    """glum can't stand in: it allocates a dense Hessian of all the columns."""
    from celer import celer_path

    (x, sd), y = load_standardized(x), np.load(y)
    mean = np.ravel(x.mean(axis=0))
    centring = {"X_offset": mean, "X_scale": np.ones_like(mean)}
    path = celer_path(x, y - y.mean(), "lasso", alphas=penalties, tol=1e-4, **centring)[1]
    return penalties[-1], path[:, -1] / sd


def compare_lasso(work, x, penalties, peer, fit_peer, target, most_passes):
    seconds, _, (penalties, path, nonzero, best, passes) = apart(
        measure, our_lasso, x, response_of(x), penalties
    )
    theirs, _, (penalty, coef) = apart(measure, fit_peer, x, response_of(x), penalties)
    gap = np.abs(path[[np.argmin(np.abs(penalties - penalty))]].toarray() - coef).max()
    note = f"{nonzero[best]:,} slopes are chosen, of at most {nonzero[-1]:,}. They differ by {gap:.0e}"
    yield speedup(work, peer, seconds, theirs, target, note)
    yield Row("Its passes", "", f"{passes}", "", "", f"{most_passes}", passes <= most_passes)


def narrow_lasso_rows():
    work = "`lasso` from disk, 100 penalties and 10 folds, 2,000,000 x 200"
    yield from compare_lasso(work, make_narrow_input(), 100, "`LassoCV`", scikit_learn_lasso, 10, 1)


# From no slope to a little past the least error. Further on, most columns come in.
SPARSE_PENALTIES = np.geomspace(0.16, 0.0033, 100)


def sparse_lasso_rows():
    work = "The same, sparse 500,000 x 200,000 with 50 entries a row"
    peer = "`celer`'s one path, with no folds"
    yield from compare_lasso(work, make_sparse_input(), SPARSE_PENALTIES, peer, celer_lasso, 1, 20)


def our_scan(x, y):
    others = np.asarray(tg.read(y))
    return np.nanmin(tg.scan(x, others[:, 0], others[:, 1:]).pvalues)


def bare_scan(x, y):
    """Only the reads, and the products in float64: by tiles that fit the cache, on two threads."""
    from threadpoolctl import threadpool_limits

    others, header = np.load(y), np.load(x, "r")
    factors, width = np.column_stack([others, np.ones(len(others))]).T.copy(), header.shape[1]

    def sum_rows(firsts):
        sums, squares, batch = np.zeros((12, width)), np.zeros(width), np.empty((500, width), np.int8)
        with x.open("rb") as file:
            for first in firsts:
                file.seek(header.offset + first * width)
                file.readinto(batch.data)
                for at in range(0, width, 125):
                    tile = batch[:, at : at + 125].astype(float)
                    sums[:, at : at + 125] += factors[:, first : first + 500] @ tile
                    squares[at : at + 125] += np.einsum("ij,ij->j", tile, tile)

    with threadpool_limits(1), ThreadPoolExecutor(2) as pool:
        list(pool.map(sum_rows, np.split(np.arange(0, len(others), 500), 2)))


def scan_rows():
    x = make_scan_input()
    times = [[apart(measure, each, x, response_of(x))[0] for each in (our_scan, bare_scan)] for _ in range(3)]
    work = "`scan` from disk, 50,000 x 100,000 int8 with 10 covariates"
    yield overhead(work, "a bare loop of its reads and products", *np.median(times, axis=0), 1.5)


def link_ten_times(path):
    links = [DATA / f"{at}-{path.name}" for at in range(10)]
    for link in links:
        link.unlink(missing_ok=True)
        os.link(path, link)
    return links


def memory_rows():
    """Ten times the rows are ten links to the file."""
    for work, x, fit in (
        ("ridge, over three iterations", make_ridge_input(), partial(our_ridge, max_iter=3)),
        ("narrow lasso", make_narrow_input(), our_lasso),
        (
            "sparse lasso, over 15 penalties",
            make_sparse_input(),
            partial(our_lasso, penalties=SPARSE_PENALTIES[:60:4]),
        ),
        ("scan", make_scan_input(), our_scan),
    ):
        inputs = (x, response_of(x)), (link_ten_times(x), link_ten_times(response_of(x)))
        once, tenfold = (apart(measure, fit, *each)[1] for each in inputs)
        sizes, ratio = (f"{each / 1e6:,.0f} MB" for each in (tenfold, once)), tenfold / once
        work = f"The memory of that {work}, on ten times the rows"
        yield Row(work, "itself on the rows once", *sizes, f"{ratio:.2f}x", "1.1x", ratio <= 1.1)
