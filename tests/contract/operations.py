"""Every operation, as one line each. All the tests in this folder take every line."""

import json
import os
import warnings
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import pandas as pd

import tallgrass as tg
from tallgrass.engine.results.fields import Result
from tallgrass.engine.results.rows import row_fields
from tallgrass.engine.results.values import as_json

CALLS = {
    "ingest": lambda d: Call(tg.ingest, d.csv),
    "fold": lambda d: Call(tg.fold, d.rows, lambda block: block.T @ block),
    "map": lambda d: Call(tg.map, d.draw, range(20), seed=3),
    "own operation": lambda d: Call(descend, d.rows, max_iter=3),
    "lstsq": lambda d: Call(tg.lstsq, d.rows, d.response),
    "iterative lstsq": lambda d: Call(tg.lstsq, d.rows, d.response, "iterative", ridge=300.0, tol=1e-4),
    "qr": lambda d: Call(tg.qr, d.rows, keep=["q"]),
    "pinv": lambda d: Call(tg.pinv, d.rows, keep=["transposed"]),
    "svd": lambda d: Call(tg.svd, d.rows, 1, "randomized", keep=["u"]),
    "pca": lambda d: Call(tg.pca, d.rows, 2, keep=["scores"]),
    "imputing pca": lambda d: Call(tg.pca, d.gappy, 1, missing="impute", max_iter=1, keep=["scores"]),
    "prepared pca": lambda d: Call(tg.pca, d.prepared, 1, keep=["scores"]),
    "describe": lambda d: Call(tg.describe, d.rows, where=f"x0 > {-9 if d.edition else 9}"),
    "apply": lambda d: Apply(tg.apply, tg.Gaussian(np.zeros(4), 1), d.rows, id="x0", missing="error"),
    "project": lambda d: Call(tg.project, d.rows, 2),
    "power_iteration": lambda d: Call(tg.power_iteration, d.square, max_iter=3),
    "regress": lambda d: Call(tg.regress, d.csv, "y ~ a + kind", cov="hc1", keep=["residuals"]),
    "regress with effects": lambda d: Call(
        tg.regress, d.parquet, "y ~ 1 | kind + shop | a ~ I(a ** 3)", cov="hc1", keep=["fitted"]
    ),
    "glm": lambda d: Call(tg.glm, d.parquet, "I(y > 0) ~ a | kind", keep=["fitted"]),
    "iterative glm": lambda d: Call(
        tg.glm, d.parquet, "I(y > 0) ~ a", ridge=1.0, method="iterative", tol=1e-4, keep=["fitted"]
    ),
    "lasso": lambda d: Call(tg.lasso, d.csv, "y ~ a + kind", penalties=3, folds=2, keep=["residuals"]),
    "logistic lasso": lambda d: Call(tg.lasso, d.parquet, "I(y > 0) ~ a", 0.5, 2, 2, "logistic", tol=1e-3),
    "mixed": lambda d: Call(tg.mixed, d.parquet, "y ~ a + (1 | kind) + (1 | shop)", keep=["fitted"]),
    "scan": lambda d: Call(tg.scan, d.rows, d.response, ["x0"]),
    "bayes_regress": lambda d: Call(tg.bayes_regress, d.parquet, "y ~ a + kind"),
    "fit_gaussian": lambda d: Call(tg.fit_gaussian, d.rows),
    "ppca": lambda d: Call(tg.ppca, d.rows, 1, keep=["scores"]),
    "factor_analysis": lambda d: Call(tg.factor_analysis, d.rows, 1),
    "mixture": lambda d: Call(tg.mixture, d.rows, 1, max_iter=2, keep=["labels"]),
    "pagerank": lambda d: Call(tg.pagerank, d.edges),
    "hits": lambda d: Call(tg.hits, d.edges),
    "communities": lambda d: Call(tg.communities, d.edges),
    "analyse_chain": lambda d: Call(tg.analyse_chain, d.edges, graph=True),
    "sample": lambda d: Call(tg.sample, d.model, chains=4, draws=130),
    "sample to a goal": lambda d: Call(tg.sample, d.model, chains=4, ess=500),
    "sample_each": lambda d: Call(tg.sample_each, d.family, [{"y": [1.0, 2.0]}, {"y": [5.0]}], ess=100),
    "sample_each of groups": lambda d: Call(tg.sample_each, d.family, d.groups, ess=100, by="kind"),
    "calibrate": lambda d: Call(tg.calibrate, d.family, simulate, 20),
    "sample of Stan": lambda d: Call(tg.sample, d.program, chains=4, draws=130),
    "loo": lambda d: Call(tg.loo, _sample_program(d.edition or 1), d.program),
    "run_chains": lambda d: Call(tg.run_chains, d.step, lambda rng, n: {"x": rng.random(n)}, 4, 130),
    "gibbs": lambda d: Call(tg.gibbs, d.energy, 2, chains=4, draws=10),
    "sample_glm": lambda d: Call(tg.sample_glm, d.parquet, "y ~ a", "gaussian", chains=4, draws=30),
}


@tg.operation(grows=("max_iter",))
def descend(run: tg.Run, data: tg.Table, max_iter: int = 5) -> dict:
    def advance(centre):
        pull, rows = run.fold("pull", data, lambda block: ((block - centre).sum(axis=0), len(block)), _add)
        return centre + pull / rows / 2

    centre = run.loop("descend", run.rng("start").random(data.width), advance, limit=max_iter)
    return {"centre": centre, "powers": run.map("powers", lambda power: centre**power, [1, 2, 3])}


def simulate(rng):
    mean = rng.normal()
    return {"x": [mean]}, {"y": rng.normal(mean, 1, 2)}


def make_program(scale):
    text = """
    data { real scale; vector[2] y; } parameters { real x; } model { x ~ std_normal(); y ~ normal(x, scale); }
    generated quantities { real z = normal_rng(x, 1); vector[2] log_lik = -square((y - x) / scale) / 2; }
    """
    return tg.Model.from_stan(text, {"scale": scale, "y": [0, 1]})


@cache
def _sample_program(scale):
    return tg.sample(make_program(scale), ess=200)


def _add(one, other):
    return one[0] + other[0], one[1] + other[1]


@dataclass
class Inputs:
    """Files in a folder, and functions. Each `edition` has other values. The spoilt one can't be used."""

    folder: Path
    edition: int = 1

    SPOILT = 0

    @cached_property
    def files(self):
        """Those that the call has asked for."""
        return []

    @property
    def rows(self):
        return self._file("rows.npy", lambda path: np.save(path, self._numbers((300, 4))))

    @property
    def gappy(self):
        values = np.nan_to_num(self._numbers((300, 4)), nan=np.inf)
        values[::7, 0] = np.nan
        return self._file("gappy.npy", lambda path: np.save(path, values))

    @property
    def prepared(self):
        return tg.read(self.rows).where("x0 > -2").assign(z="x1 * x2").map(lambda block: block**2).log1p()

    @property
    def response(self):
        return self._file("response.npy", lambda path: np.save(path, self._numbers(300) ** 2))

    @property
    def square(self):
        return self._file("square.npy", lambda path: np.save(path, self._numbers((20, 20)) ** 2))

    @property
    def edges(self):
        return self._file("edges.npy", lambda path: np.save(path, np.floor(3 * self._numbers((80, 2)))))

    @property
    def csv(self):
        return self._file("table.csv", lambda path: self._frame().to_csv(path, index=False))

    @property
    def parquet(self):
        return self._file("table.parquet", lambda path: self._frame().to_parquet(path))

    @property
    def model(self):
        scale = self.edition or np.nan
        return tg.Model(lambda x: -scale * (x**2).sum(axis=1) / 2, 1, lambda x: -scale * x)

    @property
    def program(self):
        return make_program(self.edition)

    @property
    def groups(self):
        frame = pd.DataFrame({"y": self._numbers(2), "kind": ["p", "q" if self.edition else None]})
        return self._file(
            "groups.csv", lambda path: frame.assign(y=frame.y.fillna(0)).to_csv(path, index=False)
        )

    @property
    def family(self):
        scale = self.edition or np.nan

        def logp(x, y):
            return -scale * (x[:, 0] ** 2 + ((x - y) ** 2).sum(axis=1)) / 2

        return tg.Model(logp, 1, lambda x, y: -scale * (x + (x - y).sum(axis=1, keepdims=True)))

    @property
    def step(self):
        shift = self.edition
        return lambda state, rng: {"x": state["x"] / 2 + shift + rng.random(len(state["x"]))} if shift else 0

    @property
    def energy(self):
        scale = self.edition or np.nan
        return lambda x: scale * x.sum(axis=1)

    @property
    def draw(self):
        scale = self.edition
        return lambda item, rng: rng.random() * item * scale if scale or item < 19 else object()

    def _numbers(self, shape):
        values = np.random.default_rng(self.edition).normal(size=shape)
        values.flat[-1] *= 1 if self.edition else np.nan
        return values

    def _frame(self):
        return pd.DataFrame(self._numbers((300, 2)), columns=["a", "y"]).assign(
            kind=["p", "q", "r"] * 100, shop=np.arange(300) % 2
        )

    def _file(self, name, write):
        """Each edition has a time of its own, so that writing it again is no change."""
        path, time = self.folder / name, (10 + self.edition) * 10**17
        if not path.exists() or path.stat().st_mtime_ns != time:
            write(path)
            os.utime(path, ns=(time, time))
        self.files.append(path)
        return path


class Call:
    def __init__(self, function, *arguments, **options):
        self.function, self.arguments, self.options = function, arguments, options

    def __call__(self, **job):
        """All that the result holds."""
        with warnings.catch_warnings(action="ignore", category=tg.ConvergenceWarning):
            options = {name: each for name, each in self.options.items() if name != "keep" or "out" in job}
            return self.contents(self.function(*self.arguments, **options, **job))

    def submit(self, meanwhile=lambda job: None, **job):
        meanwhile(job := tg.submit(self.function, *self.arguments, **self.options, **job))
        with warnings.catch_warnings(action="ignore", category=tg.ConvergenceWarning):
            return self.contents(job.result(120))

    def contents(self, result):
        if isinstance(result, tg.Table):
            return np.asarray(result[["a", "y"]]).tobytes()
        if not isinstance(result, Result):
            return json.dumps(as_json(np.asarray(result) if hasattr(result, "dask") else result))
        fields = row_fields(type(result))
        kept = [name for name in fields if fields[name].always_kept or name in self.options.get("keep", ())]
        arrays = {name: getattr(result, name) for name in kept} | dict(result._columns())
        return json.dumps([result.to_dict(), as_json([np.asarray(each) for each in arrays.values()])])


class Apply(Call):
    """Its output lies beside the job folder or, without one, beside the input."""

    def __call__(self, **job):
        return self._with_output(job)(**job)

    def submit(self, *meanwhile, **job):
        return self._with_output(job).submit(*meanwhile, **job)

    def contents(self, result):
        return Path(result.output).read_bytes()

    def _with_output(self, job):
        call = Call(
            self.function, *self.arguments, f"{job.get('out', self.arguments[1])}.csv", **self.options
        )
        call.contents = self.contents
        return call
