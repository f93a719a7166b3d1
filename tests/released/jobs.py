"""A small job of every kind, and on every kind of input, as a release stored them.

To keep a release's, run this file with that release's `src` on PYTHONPATH. It writes `formats/N.tar.gz`, and
uses only the manual's names. A job knows its functions by their code, so leave those here as they are.
"""

import itertools
import json
import os
import shutil
import tarfile
import warnings
from contextlib import suppress
from pathlib import Path
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pandas as pd
from scipy import sparse

import tallgrass as tg

FORMATS = Path(__file__).with_name("formats")
# A job knows its input files by their paths and times, so they have one place on every machine.
HOME = Path("/tmp/tallgrass-released")
INPUTS = HOME / "inputs"
ODD_NAME = "<b>$x^$ & 名</b>"

_rng = np.random.default_rng(0)
# In few bits, so that it is the same input on every kind of CPU.
X = np.round(1024 * _rng.normal(size=(60, 4))) / 1024 * [4, 3, 2, 1] + 6 * _rng.integers(2, size=(60, 1))
FRAME = pd.DataFrame(X, columns=["a", "b", ODD_NAME, "y"]).assign(kind=["p", "q", "r"] * 20)
FRAME["shop"] = np.arange(60) % 4
NUMBERS = FRAME.iloc[:, :4]
SPARSE = sparse.csr_array(np.where(X > 2, X, 0))
NODES = _rng.integers(12, size=(50, 2))
EDGES = np.char.add("<i>", NODES.astype(str))
FIELD = np.where([[True, False], [True, True]], X.reshape(60, 2, 2), np.nan)
MODEL = tg.Model(lambda x: -(x**2).sum(axis=1) / 2, 2, lambda x: -x)
FITS = ["fitted", "residuals", "leverage"]
PER_ROW = ["q", "u", "scores", "array", "transposed", "labels", "effects", *FITS]


def square(block):
    return block**2


def step(state, rng):
    return {"x": state["x"] / 2 + rng.normal(size=state["x"].shape)}


def start(rng, count):
    return {"x": rng.normal(size=count)}


def weigh(run, data: tg.Table, weights, pwd):
    return {"total": run.fold("sum", data, lambda block: block.sum(axis=0) * weights)}


def family():
    return tg.Model(lambda x, y: -((x - y) ** 2).sum(axis=1) / 2, 1, lambda x, y: y - x)


def in_jax():
    return tg.Model.from_jax(lambda mu, sd: -(mu**2) - sd, {"mu": tg.real(), "sd": tg.positive()})


def prepared(data):
    return (
        tg.read(data).where("a > -1").assign(z="exp(b / 9)")[["z", "y"]].assign(y="y * y").normalize().log1p()
    )


def at(name):
    return str(INPUTS / name)


def write_inputs():
    import anndata
    import h5py
    import scipy.io
    import xarray
    import zarr

    for folder in ("parts", "texts"):
        (INPUTS / folder).mkdir(parents=True)
    np.save(at("rows.npy"), X)
    np.save(at("more.npy"), X[::-1] + 1)
    np.save(at("y.npy"), X[:, 0] ** 2)
    np.save(at("edges.npy"), NODES)
    np.savetxt(at("edges.txt"), NODES, "%d")
    zarr.create_array(at("rows.zarr"), data=X, chunks=(25, 4))
    with h5py.File(at("rows.h5"), "w") as file:
        file["rows"] = X
    FRAME.to_csv(at("table.csv"), index=False)
    FRAME.to_parquet(at("table.parquet"))
    NUMBERS.to_parquet(at("numbers.parquet"))
    NUMBERS.rename_axis("row").iloc[[1, 0, *range(2, 60)]].to_parquet(at("indexed.parquet"))
    NUMBERS.to_feather(at("numbers.feather"))
    for part in range(2):
        NUMBERS[part::2].to_parquet(at(f"parts/{part}.parquet"), index=False)
        NUMBERS[part::2].to_csv(at(f"texts/{part}.csv"), index=False)
    sparse.save_npz(at("csr.npz"), SPARSE)
    sparse.save_npz(at("csc.npz"), SPARSE.tocsc())
    scipy.io.mmwrite(at("sparse.mtx"), SPARSE)
    anndata.AnnData(sparse.csr_matrix(SPARSE)).write_h5ad(at("cells.h5ad"))
    for name, attributes in {"field": {}, "ranged": {"valid_range": [-99.0, 99.0]}}.items():
        field = xarray.Dataset(
            {"t": (("time", "lat", "lon"), FIELD, attributes)}, {"lat": [0, 9], "lon": [1, 2]}
        )
        field.to_netcdf(at(f"{name}.nc"), engine="h5netcdf")
    tg.ingest(FRAME, out=at("store"))
    shutil.rmtree(at("store/_work"))
    for path in INPUTS.rglob("*"):
        os.utime(path, (1e9, 1e9))


class Call:
    """`new` is what its `predict`, `transform` or `logpdf` is given, or a function that makes that."""

    def __init__(self, function, *arguments, new=None, **options):
        self.function, self.arguments, self.options, self._new = function, arguments, options, new

    def run(self, out, **more):
        with warnings.catch_warnings(), dask.config.set(num_workers=1):
            warnings.simplefilter("ignore", tg.ConvergenceWarning)
            return self.function(*self.arguments, out=out, **self.options | more)

    def contents(self, result):
        """All that a reader gets from it, as JSON."""
        if isinstance(result, tg.Table):
            return {"columns": result.columns, "values": np.asarray(result[["a", "y"]]).tolist()}
        if isinstance(result, dict | da.Array):
            return {"value": _plain(result)}
        found = result.to_dict()
        for name in PER_ROW:
            with suppress(tg.StoreError):  # It was not kept, and the input was in memory.
                found |= {name: _plain(getattr(result, name))} if hasattr(type(result), name) else {}
        for method in ("predict", "transform", "logpdf"):
            if hasattr(result, method):
                new = self._new() if callable(self._new) else self._new
                found[method] = _plain(getattr(result, method)(self.arguments[0] if new is None else new))
        if self.function.__name__ in ("sample", "gibbs", "run_chains", "sample_glm"):
            found["draws"] = _plain(dict(result.to_datatree()["posterior"].data_vars))
        if self.function.__name__ == "sample_each":
            found["draws"] = _plain(result[ODD_NAME]["x"])
        return found | ({"values": _plain(list(result))} if self.function.__name__ == "map" else {})


def _plain(value):
    if isinstance(value, dict):
        return {str(name): _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if hasattr(value, "__dataclass_fields__"):
        return _plain(vars(value))
    return np.asarray(value).tolist()


FILES = "rows.npy rows.zarr rows.h5 numbers.parquet indexed.parquet numbers.feather parts texts/*.csv"
FILES += " csr.npz csc.npz sparse.mtx cells.h5ad field.nc ranged.nc"
SINCE_1 = {
    **{
        f"pca of {name.partition('/')[0]}": lambda name=name: Call(tg.pca, at(name), 2)
        for name in FILES.split()
    },
    "pca of two files": lambda: Call(tg.pca, [at("rows.npy"), at("more.npy")], 2),
    "pca of columns": lambda: Call(tg.pca, tg.read(at("table.csv"), columns=["a", "y"]), 2, scale=True),
    "pca of a frame": lambda: Call(tg.pca, NUMBERS, 3, keep=["scores"]),
    "pca of a field": lambda: Call(tg.pca, FIELD, 1, keep=["scores"]),
    "pca of a Dask array": lambda: Call(tg.pca, da.from_array(X, 25), 2, keep=["scores"], new=X),
    "randomized pca": lambda: Call(tg.pca, at("rows.npy"), 1, method="randomized"),
    "ingest": lambda: Call(tg.ingest, at("table.csv")),
    "lstsq": lambda: Call(tg.lstsq, at("rows.npy"), at("y.npy")),
    "qr": lambda: Call(tg.qr, at("rows.npy")),
    "kept qr": lambda: Call(tg.qr, X, keep=["q"]),
    "pinv": lambda: Call(tg.pinv, at("rows.npy")),
    "svd": lambda: Call(tg.svd, at("rows.npy"), 2),
    "sparse svd": lambda: Call(tg.svd, SPARSE, 2, keep=["u"]),
    "project": lambda: Call(tg.project, at("rows.npy"), 3),
    "sparse projection": lambda: Call(tg.project, X, 200, kind="sparse"),
    "power": lambda: Call(tg.power_iteration, X, 2, gram=True),
    "regress": lambda: Call(tg.regress, at("table.csv"), f"y ~ center(a) + `{ODD_NAME}` + kind"),
    "kept regress": lambda: Call(tg.regress, FRAME, "y ~ a + kind", keep=FITS),
    "regress on arrays": lambda: Call(tg.regress, at("rows.npy"), at("y.npy"), cov="hc3"),
    "regress on a store": lambda: Call(tg.regress, at("store"), "y ~ a + kind"),
    "absorb": lambda: Call(tg.regress, at("table.parquet"), "y ~ a", absorb="kind", cov="hc1"),
    "ridge": lambda: Call(tg.regress, at("table.parquet"), "y ~ a + b", ridge=[0.1, 10]),
    "bayes": lambda: Call(tg.bayes_regress, at("table.parquet"), "y ~ a + kind"),
    "gaussian": lambda: Call(tg.fit_gaussian, NUMBERS, prior={"mean": 0, "kappa": 1, "dof": 6, "scale": 1}),
    "ppca": lambda: Call(tg.ppca, at("rows.npy"), 2),
    "factors": lambda: Call(tg.factor_analysis, at("rows.npy"), 1),
    "mixture": lambda: Call(tg.mixture, at("numbers.parquet"), 2),
    "pagerank": lambda: Call(tg.pagerank, EDGES),
    "pagerank of text": lambda: Call(tg.pagerank, at("edges.txt")),
    "hits": lambda: Call(tg.hits, at("edges.npy")),
    "communities": lambda: Call(tg.communities, EDGES),
    "markov": lambda: Call(tg.analyse_chain, EDGES, graph=True),
    "sample": lambda: Call(tg.sample, MODEL, 4, draws=300),
    "sample in JAX": lambda: Call(tg.sample, in_jax(), 4, 20),
    "run_chains": lambda: Call(tg.run_chains, step, start, 4, draws=300),
    "gibbs": lambda: Call(tg.gibbs, lambda x: x.sum(axis=1), 2, chains=4, draws=20),
    "sample_glm": lambda: Call(tg.sample_glm, FRAME, "y ~ a", "gaussian", chains=4, draws=20),
}
SINCE_2 = {
    "prepared": lambda: Call(tg.pca, prepared(at("table.csv")), 2, whiten=True, new=FRAME),
    "mapped": lambda: Call(tg.pca, tg.read(at("rows.npy")).map(square), 2, keep=["scores"]),
    "describe": lambda: Call(tg.describe, at("table.csv"), where="a > 0"),
    "diagonal": lambda: Call(tg.fit_gaussian, np.tile(X[:3], 513), "diagonal"),
    "fold": lambda: Call(
        tg.fold, FRAME, lambda rows: {"kinds": rows.groupby("kind").y.sum(), "n": np.ones(3)}, frames=True
    ),
    "map": lambda: Call(tg.map, lambda n: {"root": np.full(2, n**0.5), "inverse": 1 / (n + 1)}, range(4)),
    "failed map": lambda: Call(tg.map, lambda n: 1 / n, range(4), errors="keep"),
    "own operation": lambda: Call(tg.operation(weigh), at("rows.npy"), np.arange(4), "swordfish"),
    "effects": lambda: Call(tg.regress, at("table.parquet"), "y ~ 1 | kind + shop | a ~ b"),
    "logit": lambda: Call(tg.glm, at("table.csv"), "I(y > 3) ~ a + offset(b / 9) | kind"),
    "responses": lambda: Call(tg.regress, at("table.parquet"), "y + b ~ a + kind", ridge=[1, 9]),
    "sample to a goal": lambda: Call(tg.sample, MODEL, ess=100),
    "sample_each": lambda: Call(tg.sample_each, family(), {ODD_NAME: {"y": [1.0]}, "b": {"y": [2.0]}}, 100),
    "calibrate": lambda: Call(tg.calibrate, family(), lambda rng: ({"x": [rng.normal()]}, {"y": [0.0]}), 20),
    "apply": lambda: Call(tg.apply, tg.Gaussian(np.zeros(4), 1), at("rows.npy"), str(HOME / "logpdf.csv")),
}
JOBS = {1: SINCE_1, 2: SINCE_1 | SINCE_2}
# Since format 2, these are also kept as `save` writes them.
SAVED = ["pca of cells.h5ad", "effects", "sparse projection", "mixture"]
# These are also kept as a kill left them, half-way and just before their end.
INTERRUPTED = ["randomized pca", "project", "regress", "ingest", "pagerank", "sample", "run_chains"]


def writes_until(limit, call, out, **more):
    """Runs the job, and interrupts it at that write. Gives the number of writes that came before."""
    from tallgrass.store.local import LocalFolder

    count, write = itertools.count(), LocalFolder.write

    def counted(*arguments, **options):
        if next(count) >= limit:
            raise KeyboardInterrupt
        write(*arguments, **options)

    with mock.patch.object(LocalFolder, "write", counted), suppress(KeyboardInterrupt):
        call.run(out, **more)
    return next(count)


def write_jobs(version):
    for name, make in JOBS[version].items():
        call, out = make(), HOME / "finished" / name
        writes = writes_until(10**9, call, out)
        out.with_name(f"{name}.json").write_text(json.dumps(call.contents(tg.load(out))))
        for tenths in (5, 9) if name in INTERRUPTED else ():
            writes_until(writes * tenths // 10, call, HOME / "interrupted" / name / str(tenths))
        if name in SAVED and version > 1:
            tg.load(out).save(HOME / "saved" / name)
    if version == 2:
        # That release carried the first one's chains on, in a folder that is partly of each format.
        with tarfile.open(FORMATS / "1.tar.gz") as archive:
            members = [each for each in archive if each.name.startswith("finished/sample/")]
            archive.extractall(HOME / "first", members, filter="data")
        shutil.move(HOME / "first/finished/sample", HOME / "extended")
        shutil.rmtree(HOME / "first")
        SINCE_1["sample"]().run(HOME / "extended", draws=400)


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    from tallgrass.store import attempts
    from tallgrass.store.arrays import FORMAT_VERSION

    HOME.mkdir()
    try:
        write_inputs()
        write_jobs(FORMAT_VERSION)
        for claim in HOME.glob("**/_work/owners/*"):
            claim.write_text(claim.read_text().replace(attempts.this_machine(), "elsewhere"))
        with tarfile.open(FORMATS / f"{FORMAT_VERSION}.tar.gz", "w:gz") as archive:
            for path in sorted(HOME.iterdir()):
                archive.add(path, path.name, filter=anonymous)
    finally:
        shutil.rmtree(HOME)
