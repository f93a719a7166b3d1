"""Whole commands from a cold process, beside a script that loads the file."""

import json
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from files import write_sparse, written
from harness import Row, fresh, made, overhead, speedup, timed, whole_command
from tall import wide_store

import tallgrass as tg

TALLGRASS = Path(sys.executable).with_name("tallgrass")
POLARS = """
import sys, numpy as np, polars as pl
read = pl.read_csv if sys.argv[1].endswith("csv") else pl.read_parquet
values = read(sys.argv[1]).with_columns(one=1.0).to_numpy()
gram = values.T @ values
print(np.linalg.solve(gram[1:, 1:], gram[1:, 0])[0])
"""
ARPACK = """
import sys, anndata
from sklearn.decomposition import PCA
fit = PCA(50, svd_solver="arpack", tol=1e-4, random_state=0).fit(anndata.read_h5ad(sys.argv[1]).X)
print(fit.explained_variance_.tolist())
"""
COMPRESSED = """
import sys, dask.array as da
print(da.linalg.svd_compressed(da.from_zarr(sys.argv[1]), 20, "QR", 4, seed=0)[1].compute().tolist())
"""


def beside(command, script, path, repeats=3):
    """The seconds and the outcome of each, with the file in the page cache."""

    def ours():
        outcome = whole_command(TALLGRASS, command[0], path, *command[1:], "--out", out := fresh("command"))
        return SimpleNamespace(out=out, peak=outcome.peak)

    ours()
    return timed(ours, partial(whole_command, sys.executable, "-c", script, path), repeats=repeats)


def regress_rows(form, targets):
    for rows, target in zip((5_000_000, 40_000_000), targets, strict=True):
        path = written(rows, form)
        (ours, fit), (theirs, peer) = beside(["regress", "c0 ~ ."], POLARS, path)
        assert np.isclose(tg.load(fit.out).coef[1], float(peer.output))
        note = f"{fit.peak / 1e6:,.0f} MB of memory, and its {peer.peak / 1e6:,.0f} MB"
        file = f"{'CSV' if form == 'csv' else 'Parquet'} of {path.stat().st_size / 1e9:.1f} GB"
        work = f"`tallgrass regress`, {rows:,} x 11, {file}"
        yield overhead(work, "Polars and a Gram matrix, in memory", ours, theirs, target, note)
    figures = f"{fit.peak / 1e6:,.0f} MB", f"{peer.peak / 1e6:,.0f} MB", f"{peer.peak / fit.peak:.0f}x less"
    if form == "parquet":
        yield Row(
            "`tallgrass regress` on that Parquet of 40,000,000 rows",
            "Polars",
            *figures,
            "10x",
            peer.peak >= 10 * fit.peak,
        )


parquet_rows = partial(regress_rows, "parquet", (2.5, 1))
csv_rows = partial(regress_rows, "csv", (2, 1.3))


def sparse_rows():
    path = made("words.h5ad", partial(write_sparse, count=200_000))
    (ours, fit), (theirs, peer) = beside(["pca", "-k", "50"], ARPACK, path)
    found = tg.load(fit.out)
    gap = np.abs(np.divide(found.explained_variance, json.loads(peer.output)) - 1).max()
    note = f"{found.passes} passes; variances differ by {gap:.0e}; "
    note += f"{fit.peak / 1e6:,.0f} MB, and its {peer.peak / 1e6:,.0f} MB"
    yield speedup(
        "`tallgrass pca`, k = 50, sparse 200,000 x 20,000",
        "scikit-learn's ARPACK, in memory",
        ours,
        theirs,
        3,
        note,
    )


def top_twenty_rows():
    path, values = wide_store()
    (ours, fit), (theirs, peer) = beside(["svd", "-k", "20", "--tol", "1e-3"], COMPRESSED, path)
    found = tg.load(fit.out)
    errors = [np.abs(each / values[:20] - 1).max() for each in (found.s, json.loads(peer.output))]
    note = f"worst error {errors[0]:.0e} in {found.passes} passes, with `--tol 1e-3`; its {errors[1]:.0e}"
    row = speedup(
        "`tallgrass svd`, top 20 of 40,000 x 4,000",
        "`svd_compressed`, 4 QR iterations",
        ours,
        theirs,
        1.5,
        note,
    )
    yield row._replace(met=row.met and errors[0] <= 1e-6, target="1.5x, right to 1e-6")
