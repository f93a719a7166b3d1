"""A call of every operation, on inputs of a chosen size. At size 1, the tall array is 2,000,000 x 50."""

import hashlib
import json
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import zarr
from harness import made
from many_fits import datasets, robust
from scipy import sparse

import tallgrass as tg
from tallgrass.registry import OPERATIONS
from tallgrass.store.job import open_folder, require_manifest


class Inputs:
    def __init__(self, size):
        self.size, self.rng = size, np.random.default_rng(0)

    def file(self, name, write):
        return str(made(f"every-{self.size}-{name}", write))

    def count(self, at_size_1, least=1):
        return max(least, round(at_size_1 * self.size))

    def decaying(self, rows, columns):
        return self.rng.standard_normal((rows, columns)) / np.arange(1, columns + 1)

    def zarr(self, name, make, chunk_rows):
        def write(path):
            values = make()
            zarr.create_array(path, data=values, chunks=(chunk_rows, *values.shape[1:]), compressors=None)

        return self.file(name, write)

    @property
    def tall(self):
        return self.zarr("tall.zarr", lambda: self.decaying(self.count(2_000_000), 50), 50_000)

    @property
    def response(self):
        return self.zarr("response.zarr", lambda: self.rng.random(self.count(2_000_000)), 50_000)

    @property
    def wide(self):
        return self.zarr(
            "wide.zarr", lambda: self.decaying(self.count(40_000), round(2000 * self.size**0.5)), 2000
        )

    @property
    def square(self):
        side = round(6000 * self.size**0.5)
        return self.zarr("square.zarr", lambda: self.rng.random((side, side)), 500)

    @property
    def clumps(self):
        rows = self.count(2_000_000)
        return self.zarr(
            "clumps.zarr",
            lambda: self.rng.normal(size=(rows, 8)) + 3 * self.rng.integers(4, size=(rows, 1)),
            50_000,
        )

    @property
    def counts(self):
        def write(path):
            matrix = sparse.random_array((self.count(100_000), 10_000), density=0.02, rng=0, format="csr")
            sparse.save_npz(
                path, (matrix @ sparse.diags_array(1 / np.arange(1, 10_001))).tocsr(), compressed=False
            )

        return self.file("counts.npz", write)

    @cached_property
    def frame(self):
        rows = self.count(2_000_000)
        frame = pd.DataFrame(self.rng.normal(size=(rows, 5)).round(4), columns=list("yabcd"))
        return frame.assign(kind=self.rng.choice(list("pqrstuvw"), rows), won=self.rng.integers(2, size=rows))

    @property
    def csv(self):
        return self.file("table.csv", lambda path: self.frame.to_csv(path, index=False))

    @property
    def parquet(self):
        return self.file("table.parquet", lambda path: self.frame.to_parquet(path, row_group_size=100_000))

    @property
    def panel(self):
        def write(path):
            rows = len(self.frame)
            ids = {
                "worker": self.rng.integers(rows // 10, size=rows),
                "firm": self.rng.integers(rows // 200, size=rows),
            }
            self.frame.assign(**ids).to_parquet(path, row_group_size=100_000)

        return self.file("panel.parquet", write)

    def edges(self, name, nodes):
        """Ten for each node, most of them within one of four groups."""

        def write(path):
            start = self.rng.integers(nodes, size=10 * nodes)
            end = (
                self.rng.integers(nodes // 4, size=10 * nodes) * 4
                + np.where(self.rng.random(10 * nodes) < 0.9, start, start + 1) % 4
            )
            np.save(path, np.column_stack([start, end]))

        return self.file(f"{name}.npy", write)

    @property
    def model(self):
        return self.file("model", lambda path: tg.pca(self.tall, 10).save(path))


def gram(block):
    return block.T @ block


def spread(count, rng):
    return np.ptp(rng.normal(size=count))


def step(state, rng):
    return {"x": state["x"] / 2 + rng.normal(size=state["x"].shape)}


def start(rng, chains):
    return {"x": rng.normal(size=(chains, 20))}


def energy(x):
    return -0.3 * (x == np.roll(x, 1, axis=1)).sum(axis=1)


def logp(x):
    return -(x**2).sum(axis=1) / 2


def schools():
    import numpyro
    from numpyro.distributions import HalfCauchy, Normal

    effects, errors = np.array([[28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]], float)
    mean, spread = numpyro.sample("mean", Normal(0, 5)), numpyro.sample("spread", HalfCauchy(5))
    own = numpyro.sample("own", Normal(np.zeros(8), 1))
    numpyro.sample("effects", Normal(mean + spread * own, errors), obs=effects)


def simulate(rng):
    x, truth = (
        rng.normal(size=60),
        {"a": rng.normal(0, 10), "b": rng.normal(0, 10), "s": abs(rng.normal(0, 5))},
    )
    return truth, {"x": x, "y": truth["a"] + truth["b"] * x + truth["s"] * rng.standard_t(4, 60)}


def calls(size):
    """By name: what gives the function, its arguments and its keywords. `apply` takes its output last."""
    d = Inputs(size)
    found = {
        "ingest": lambda: (tg.ingest, [d.csv], {}),
        "describe": lambda: (tg.describe, [d.tall], {}),
        "apply": lambda: (tg.apply, [d.model, d.tall], {}),
        "fold": lambda: (tg.fold, [d.tall, gram], {}),
        "map": lambda: (tg.map, [spread, range(10_000, 10_000 + d.count(50_000))], {"seed": 0}),
        "lstsq": lambda: (tg.lstsq, [d.tall, d.response], {}),
        "qr": lambda: (tg.qr, [d.wide], {"keep": ["q"]}),
        "pinv": lambda: (tg.pinv, [d.tall], {"keep": ["transposed"]}),
        "svd": lambda: (tg.svd, [d.wide, 20, "randomized"], {"keep": ["u"]}),
        "pca": lambda: (tg.pca, [d.wide], {}),
        "sparse pca": lambda: (tg.pca, [d.counts, 20], {"keep": ["scores"]}),
        "project": lambda: (tg.project, [d.wide, 200], {}),
        "power_iteration": lambda: (tg.power_iteration, [d.square], {}),
        "regress": lambda: (tg.regress, [d.csv, "y ~ a + b + c + d + kind"], {"cov": "hc1"}),
        "regress with effects": lambda: (
            tg.regress,
            [d.panel, "y ~ a + b + c + d | worker + firm"],
            {"cov": "cluster", "groups": "worker"},
        ),
        "glm": lambda: (tg.glm, [d.parquet, "won ~ a + b + c + d + kind"], {}),
        "mixed": lambda: (tg.mixed, [d.panel, "y ~ a + b + (1 | worker) + (1 | firm)"], {}),
        "lasso": lambda: (tg.lasso, [d.tall, d.response], {}),
        "scan": lambda: (tg.scan, [d.tall, d.response], {}),
        "iterative lstsq": lambda: (tg.lstsq, [d.tall, d.response, "iterative"], {"ridge": 1.0}),
        "bayes_regress": lambda: (tg.bayes_regress, [d.parquet, "y ~ a + b + kind"], {}),
        "fit_gaussian": lambda: (tg.fit_gaussian, [d.wide], {}),
        "ppca": lambda: (tg.ppca, [d.tall, 5], {"keep": ["scores"]}),
        "factor_analysis": lambda: (tg.factor_analysis, [d.tall, 5], {}),
        "mixture": lambda: (tg.mixture, [d.clumps, 4], {"keep": ["labels"]}),
        "pagerank": lambda: (tg.pagerank, [d.edges("large", d.count(1_000_000))], {}),
        "hits": lambda: (tg.hits, [d.edges("middling", d.count(200_000))], {}),
        "communities": lambda: (tg.communities, [d.edges("middling", d.count(200_000)), 4], {}),
        "analyse_chain": lambda: (tg.analyse_chain, [d.edges("small", d.count(2000, 200))], {"graph": True}),
        "sample": lambda: (tg.sample, [tg.Model(logp, 50, np.negative), d.count(2048, 256), 500], {}),
        "sample, NumPyro": lambda: (tg.sample, [tg.Model.from_numpyro(schools), d.count(1024, 256), 250], {}),
        "sample_each": lambda: (tg.sample_each, [robust, datasets([60] * d.count(2000, 200))], {}),
        "calibrate": lambda: (tg.calibrate, [robust, simulate, d.count(1000, 200)], {}),
        "loo": lambda: (tg.loo, [tg.sample(model := tg.Model.from_numpyro(schools), 64, 250), model], {}),
        "run_chains": lambda: (tg.run_chains, [step, start, d.count(2048, 256), 1000], {}),
        "gibbs": lambda: (tg.gibbs, [energy, 20], {"chains": d.count(1024, 256), "draws": 300}),
        "sample_glm": lambda: (
            tg.sample_glm,
            [d.parquet, "won ~ a + b", "logistic"],
            {"chains": 4, "draws": 125},
        ),
    }
    assert OPERATIONS.keys() <= found.keys()
    return found


def with_out(call, out):
    function, arguments, options = call
    return function, arguments + [f"{out}.parquet"] * (function is tg.apply), options | {"out": out}


def bits(out):
    """A hash of all that a finished job gives: its fields and arrays, or the file that it wrote."""
    folder = open_folder(out)
    manifest = require_manifest(folder)
    if manifest.request.operation == "apply":
        return hashlib.sha256(Path(tg.load(out).output).read_bytes()).hexdigest()
    digest = hashlib.sha256(json.dumps(manifest.result, sort_keys=True).encode())
    for spec in sorted(manifest.arrays.values(), key=lambda spec: spec.path):
        for index in spec.indices():
            digest.update(folder.read(spec.key(index)))
    return digest.hexdigest()
