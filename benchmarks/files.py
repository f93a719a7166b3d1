"""Text, Parquet, compressed and sparse files, beside the usual ways to read them."""

from functools import partial

import anndata
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import zarr
from harness import Row, fresh, made, overhead, peak_memory, speedup, timed, warm_cluster

import tallgrass as tg


def write_csv(path):
    rng = np.random.default_rng(0)
    table = pa.table({f"c{at}": rng.normal(size=100_000).round(6) for at in range(20)})
    pyarrow.csv.write_csv(table, path)
    body = path.read_bytes().partition(b"\n")[2]
    with path.open("ab") as file:
        while file.tell() < 2e9:
            file.write(body)


def csv_rows():
    path = made("large.csv", write_csv)

    def peer():
        array = dd.read_csv(path).to_dask_array(lengths=True)
        array.rechunk((array.chunks[0][0], -1)).to_zarr(str(fresh("peer")), compressors=None)

    with warm_cluster() as client:
        with peak_memory(client) as peak:
            [(ours, _)] = timed(lambda: tg.ingest(path, fresh("ingest")), repeats=1)
        [(theirs, _)] = timed(peer, repeats=1)
    yield speedup(
        "`ingest` of a 2 GB CSV",
        "`dask.dataframe.read_csv` to Zarr",
        ours,
        theirs,
        2,
        f"workers peak at {peak.workers / 1e6:.0f} MB",
    )


def written(rows, form):
    def write(path):
        values = np.random.default_rng(0).normal(size=(11, 500_000))
        table = pa.table({f"c{at}": each.round(7) for at, each in enumerate(values)})
        with (pyarrow.csv.CSVWriter if form == "csv" else pq.ParquetWriter)(path, table.schema) as writer:
            for _ in range(rows // len(table)):
                writer.write(table)

    return made(f"table-{rows}.{form}", write)


def text_rows():
    peaks = []
    for rows in (4_000_000, 40_000_000):
        with warm_cluster() as client, peak_memory(client) as peak:
            tg.regress(written(rows, "csv"), "c0 ~ .", out=fresh("text"))
        peaks.append(peak.workers / 1e6)
    figures = f"{peaks[1]:.0f} MB", f"{peaks[0]:.0f} MB", f"{peaks[1] / peaks[0]:.2f}x"
    work = "a worker's memory for `regress` on 40,000,000 rows of CSV"
    yield Row(work, "4,000,000 rows", *figures, "1.25x", peaks[1] < 1.25 * peaks[0])


def write_packed(path):
    rng = np.random.default_rng(0)
    array = zarr.create_array(
        path / "a.zarr", shape=(2_000_000, 100), chunks=(50_000, 100), dtype="f8", overwrite=True
    )
    (path / "parts").mkdir(exist_ok=True)
    for at in range(40):
        array[50_000 * at : 50_000 * (at + 1)] = block = rng.standard_normal((50_000, 100))
        table = pa.table({f"c{column}": block[:, column] for column in range(100)})
        pq.write_table(table, path / "parts" / f"{at}.parquet")


def read_parquet(path):
    return pq.read_table(path, use_threads=False).num_rows


def read_chunk(path, at):
    return len(zarr.open_array(path).blocks[at])


def decoding_rows():
    folder = made("packed", write_packed)
    reads = {
        "Parquet": (folder / "parts", read_parquet, sorted((folder / "parts").iterdir())),
        "Zstd Zarr": (folder / "a.zarr", partial(read_chunk, folder / "a.zarr"), range(40)),
    }
    with warm_cluster() as client:
        for name, (path, read, items) in reads.items():
            (ours, _), (theirs, _) = timed(
                lambda path=path: tg.pca(path, 10, out=fresh("pca")),
                lambda read=read, items=items: client.gather(client.map(read, items, pure=False)),
                repeats=3,
            )
            yield overhead(f"`pca` from {name}, 2,000,000 x 100", "just reading it", ours, theirs, 1.3)


def write_sparse(path, count=500_000, width=20_000, each=200):
    """Like counts of words: a row takes a third of its columns from one of 80 topics, of falling weight."""
    rng = np.random.default_rng(0)
    bands = np.arange(each) * (width // each)
    topics, weights = rng.integers(width // each, size=(80, each)), 1 / np.arange(5, 85)
    anndata.AnnData(
        obs=pd.DataFrame(index=map(str, range(count))), var=pd.DataFrame(index=map(str, range(width)))
    ).write_h5ad(path)

    def entries(rows):
        own = topics[rng.choice(80, rows, p=weights / weights.sum())]
        places = np.where(rng.random(own.shape) < 1 / 3, own, rng.integers(width // each, size=own.shape))
        return (bands + places).ravel(), 1 + rng.poisson(1, rows * each)

    add_counts(path, (count, width), each, 25_000, entries)


def add_counts(path, shape, each, rows, entries):
    """A sparse X for an .h5ad file. `entries` gives the columns and values of so many `rows`."""
    size, step = shape[0] * each, rows * each
    with h5py.File(path, "r+") as file:
        group = file.create_group("X")
        group.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": shape})
        group["indptr"] = each * np.arange(shape[0] + 1, dtype=np.int32)
        data, indices = (
            group.create_dataset("data", (size,), "f4"),
            group.create_dataset("indices", (size,), "i4"),
        )
        for start in range(0, size, step):
            some = entries(min(step, size - start) // each)
            indices[start : start + step], data[start : start + step] = some
