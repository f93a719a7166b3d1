"""Preparation, from files to results."""

import sys

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from files import add_counts
from harness import Row, clocked, fresh, made, overhead, speedup, timed, whole_command

import tallgrass as tg
from tallgrass.engine.run import Run

OURS = """
import resource, sys, anndata, tallgrass as tg
cells = tg.read(sys.argv[1]).where("n_genes >= 200 and pct_mito < 20").normalize(total=1e4).log1p()
genes = tg.describe(cells).summary().sd.nlargest(2000).index
fit = tg.pca(cells[genes], k=50, scale=True, out=sys.argv[2])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
adata = fit.to_anndata(anndata.read_h5ad(sys.argv[1], backed="r"))
print(adata.uns["pca"]["variance"][:10].sum())
"""
SCANPY = """
import sys, numpy as np, scanpy as sc
from sklearn.utils.sparsefuncs import mean_variance_axis
adata = sc.read_h5ad(sys.argv[1])
adata = adata[(adata.obs.n_genes >= 200) & (adata.obs.pct_mito < 20)].copy()
sc.pp.normalize_total(adata, target_sum=1e4)
sc.pp.log1p(adata)
adata = adata[:, np.sort(np.argsort(-mean_variance_axis(adata.X, 0)[1])[:2000])].copy()
sc.pp.scale(adata, zero_center=False)  # PCA centres, and the matrix stays sparse.
sc.pp.pca(adata, 50, svd_solver="covariance_eigh")
print(adata.uns["pca"]["variance"][:10].sum())
"""


def write_cells(count, path, width=20_000, each=1000):
    """A cell takes a third of its genes from those of its type."""
    rng = np.random.default_rng(0)
    obs = pd.DataFrame(
        {"n_genes": each, "pct_mito": rng.uniform(0, 22, count)}, [f"c{at}" for at in range(count)]
    )
    anndata.AnnData(obs=obs, var=pd.DataFrame(index=[f"g{at}" for at in range(width)])).write_h5ad(path)
    bands, types, levels = (
        np.arange(each) * (width // each),
        rng.integers(width // each, size=(40, each)),
        rng.gamma(0.5, 3, width),
    )

    def entries(rows):
        own = types[rng.integers(40, size=rows)]
        places = np.where(rng.random(own.shape) < 1 / 3, own, rng.integers(width // each, size=own.shape))
        genes = (bands + places).ravel()
        return genes, 1 + rng.poisson(levels[genes])

    add_counts(path, (count, width), each, 5000, entries)


def cell_rows():
    small, large = (
        made(f"cells-{count}.h5ad", lambda path, count=count: write_cells(count, path))
        for count in (200_000, 600_000)
    )
    (ours, first), (theirs, peer) = timed(
        lambda: whole_command(sys.executable, "-c", OURS, small, fresh("cells")),
        lambda: whole_command(sys.executable, "-c", SCANPY, small),
        repeats=3,
    )
    work, gap = (
        "counts to a PCA in AnnData, 200,000 cells x 20,000 genes",
        abs(float(first.output.split()[1]) / float(peer.output) - 1),
    )
    yield speedup(work, "scanpy, in memory", ours, theirs, 1, f"variances differ by {gap:.0e}")
    ratio = peer.peak / first.peak
    yield Row(
        "counts to a PCA in AnnData",
        "scanpy",
        f"{first.peak / 1e6:,.0f} MB",
        f"{peer.peak / 1e6:,.0f} MB",
        f"{ratio:.1f}x less",
        "5x",
        ratio >= 5,
    )
    longer = whole_command(sys.executable, "-c", OURS, large, fresh("cells"))
    fitting = [int(each.output.split()[0]) for each in (longer, first)]
    for work, (more, less), note in [
        ("the same for 600,000 cells, until the fit is made", fitting, ""),
        (
            "the same, with the AnnData filled",
            (longer.peak, first.peak),
            "that holds every cell's name and scores",
        ),
    ]:
        figures = f"{more / 1e6:,.0f} MB", f"{less / 1e6:,.0f} MB", f"{more / less:.2f}x"
        yield Row(work, "200,000 cells", *figures, "1.25x", more < 1.25 * less, note)


def write_months(path):
    for month in range(1, 13):
        (folder := path / f"month={month}").mkdir(parents=True, exist_ok=True)
        values = np.random.default_rng(month).normal(size=(11, 1_000_000))
        pq.write_table(
            pa.table({f"c{at}": each for at, each in enumerate(values)}),
            folder / "0.parquet",
            row_group_size=125_000,
        )


def filter_rows():
    table = tg.read(made("months", write_months), [f"c{at}" for at in range(11)])
    with clocked(Run, "fold") as passes:
        timed(lambda: tg.regress(table, "c0 ~ .", where="month == 5"), lambda: tg.regress(table, "c0 ~ ."))
    yield overhead(
        "the pass of a fit on one partition in twelve",
        "the whole fit's",
        np.median(passes[::2]),
        np.median(passes[1::2]),
        0.2,
    )
    rows = np.random.default_rng(0).normal(size=(5000, 100))
    frame = pd.DataFrame(rows).add_prefix("c")
    for name, data in (("an array", rows), ("a frame", frame)):
        fit, row = tg.pca(data, 10), data[:1]
        [(seconds, _)] = timed(lambda fit=fit, row=row: fit.transform(row).compute(), repeats=501)
        yield Row(
            f"`transform` of one row of {name}, 100 columns",
            "",
            f"{1e3 * seconds:.2f} ms",
            "",
            "",
            "1 ms",
            seconds < 1e-3,
        )
