"""An edit of the user's code is refused, and what is no edit is not."""

# ruff: noqa: E501
import json
import os
import re
import sqlite3
import subprocess
import sys
import warnings
from contextlib import closing

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from parts.interrupts import at_step

import tallgrass as tg
from tallgrass.engine.jobs import call as calls
from tallgrass.engine.jobs import resolve

pytestmark = [
    pytest.mark.usefixtures("one_thread"),
    pytest.mark.filterwarnings("error::tallgrass.errors.ResumeWarning"),
]

PRELUDE = """
import collections, dataclasses, enum, functools, logging, re, threading
import numpy as np, pandas as pd, scipy.sparse, scipy.stats
import tallgrass as tg
"""
# Each defines f. With "A|B" between angle brackets, A is the original and B the edit.
EDITS = {
    "a literal": "def f(x): return x * <2|3>",
    "an operator": "def f(x): return x <*|/> 2",
    "a far branch": "def f(x): return x if x < <100|1000> else -1",
    "a library function": "def f(x): return float(np.<sin|tan>(x))",
    "an imported name": "from numpy import <sin|tan> as g\ndef f(x): return float(g(x))",
    "a global": "K = <2|3>\ndef f(x): return x * K",
    "the type of a global": "K = <2|2.0>\ndef f(x): return x * K",
    "a default": "def f(x, k=<2|3>): return x * k",
    "a keyword default": "def f(x, *, k=<2|3>): return x * k",
    "a closure": "f = (lambda k: lambda x: x * k)(<2|3>)",
    "a partial": "f = functools.partial(lambda k, x: x * k, <2|3>)",
    "a helper": "def g(x): return x * <2|3>\ndef f(x): return g(x)",
    "a nested function": "def f(x): return sum(x * <2|3> for _ in range(2))",
    "a cached helper": "@functools.cache\ndef g(x): return x * <2|3>\ndef f(x): return g(x)",
    "a vectorized helper": "g = np.vectorize(lambda x: x * <2|3>)\ndef f(x): return g(x)",
    "a decorated function": "@np.errstate(all='ignore')\ndef f(x): return x * <2|3>",
    "a recursive helper": "def g(x): return g(x - 1) + <1|2> if x else 0\ndef f(x): return g(x)",
    "an array": "W = np.arange(1e4); W[7000] = <1|2>\ndef f(x): return x * W.sum()",
    "a dict of settings": "C = {'k': <2|3>}\ndef f(x): return x * C['k']",
    "a longer list": "C = [1, <2|2, 3>]\ndef f(x): return x * sum(C)",
    "a function in a dict": "C = {'g': lambda x: x * <2|3>}\ndef f(x): return C['g'](x)",
    "which of two closures": "a, b = [(lambda k: lambda x: x * k)(k) for k in (2, 3)]\nG = (a, b, <a|b>)\ndef f(x): return G[2](x)",
    "a frame": "D = pd.DataFrame({'a': [1, 2], 'b': ['p', '<q|qq>']})\ndef f(x): return x * len(D.b[1])",
    "a frame that is added to": "D = pd.Series([1, <2|3>])\ndef f(x): return x * int(D.add(1).sum())",
    "a sparse matrix": "S = scipy.sparse.eye_array(3) * <2|3>\ndef f(x): return x * S.sum()",
    "a frozen law": "L = scipy.stats.norm(0, <1|2>)\ndef f(x): return x * L.std()",
    "a pattern": "R = re.compile('<a|b>')\ndef f(x): return x * bool(R.match('a'))",
    "an attribute": "class F:\n def __init__(s, k): s.k = k\n def __call__(s, x): return x * s.k\nf = F(<2|3>)",
    "a method": "class F:\n def g(s, x): return x * <2|3>\n def h(s, x): return s.g(x)\nf = F().h",
    "a base class": "class A:\n k = <2|3>\nclass F(A):\n def __call__(s, x): return x * s.k\nf = F()",
    "a property": "class C:\n @property\n def k(s): return <2|3>\nc = C()\ndef f(x): return x * c.k",
    "a dataclass's default": "@dataclasses.dataclass(slots=True)\nclass C: k: int = <2|3>\ndef f(x): return x * C().k",
    "an enum": "class K(enum.Enum): A = 2; B = 3\nk = K.<A|B>\ndef f(x): return x * k.value",
    "a constant beside a counter": "class F:\n def __init__(s): s.n, s.k = 0, <2|3>\n def __call__(s, x): s.n += 1; return x * s.k\nf = F()",
    "a fitted result": "G = tg.Gaussian([<2|3>], 1)\ndef f(x): return x * G.mean[0]",
    "a name in a query": "cut = <0|7>\ndef f(x): return len(pd.DataFrame({'a': [x]}).query('a > @cut'))",
    "a name in a stored query": "cut, Q = <0|7>, 'a > @cut'\ndef f(x): return len(pd.DataFrame({'a': [x]}).query(Q))",
    "an evaluated name": "k = <2|3>\ndef f(x): return eval('x * k')",
    "a global by its text": "k = <2|3>\ndef f(x): return x * globals()['k']",
    "a seeded generator": "R = np.random.default_rng(<1|2>)\ndef f(x): return x * R.bit_generator.seed_seq.entropy",
}
NO_EDITS = {
    "a comment": "def f(x):< |  # Twice.\n >return x * 2",
    "a docstring": "def f(x):\n <|'Twice.'>\n return x * 2",
    "a moved line": "<|\n\n>def f(x):\n return (x<|\n> * 2)",
    "a renamed local": "def f(x):\n <a|b> = 2\n return x * <a|b>",
    "an unused global": "K = <2|3>\ndef f(x): return x * 2",
    "an import in the same cell": "<|import numpy as np>\ndef f(x): return float(np.sin(x))",
    "a set of words": "S = {<'a', 'b', 'c'|'c', 'b', 'a'>}\ndef f(x): return x * ('a' in S)",
    "a global counter": "n = <0|7>\ndef f(x):\n global n\n n += 1\n return x",
    "a list of calls": "calls = [<|1>]\ndef f(x): calls.append(x); return x",
    "a tally": "calls = collections.Counter(<|'ab'>)\ndef f(x): calls['f'] += 1; return x",
    "a counting attribute": "class F:\n def __call__(s, x): s.n += 1; return x\nf = F()\nf.n = <0|7>",
    "a counting function": "def f(x): f.n += 1; return x\nf.n = <0|7>",
    "a nonlocal counter": "def make(n):\n def f(x):\n  nonlocal n\n  n += 1\n  return x\n return f\nf = make(<0|7>)",
    "a lock and a logger": "L, log = threading.Lock(), logging.getLogger('a')\ndef f(x):\n with L: log.debug('')\n return x",
    "a cached property": "class C:\n @functools.cached_property\n def k(s): return 2\nc = C()\n<|c.k>\ndef f(x): return x * c.k",
    "a warm cache": "@functools.cache\ndef g(x): return x\n<|g(5)>\ndef f(x): return g(x)",
}


def edition(source, number):
    names = {"__name__": "__main__"}
    exec(PRELUDE, names)
    exec(re.sub(r"<([^<>|]*)\|([^<>|]*)>", rf"\{number}", source), names)
    return names["f"]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "job"


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_refused(name, out):
    original, same, edited = (edition(EDITS[name], number) for number in (1, 1, 2))
    first = list(tg.map(original, [0, 1], out=out))
    assert list(tg.map(same, [0, 1], out=out)) == first
    with pytest.raises(tg.StoreError, match=r"code has changed.*version="):
        tg.map(edited, [0, 1], out=out)


@pytest.mark.parametrize("name", NO_EDITS)
def test_what_is_no_edit_carries_on(name, out):
    first = list(tg.map(edition(NO_EDITS[name], 1), [0, 1], out=out))
    assert list(tg.map(edition(NO_EDITS[name], 2), [0, 1, 2], out=out))[:2] == first


def test_the_error_names_what_changed(out):
    tg.map(edition(EDITS["a global"], 1), [1], out=out)
    with pytest.raises(tg.StoreError, match='in "K"'):
        tg.map(edition(EDITS["a global"], 2), [1], out=out)


def test_a_version_stands_for_the_code(out):
    assert list(tg.map(lambda x: x, [1], out=out, version="1")) == [1]
    assert list(tg.map(lambda x: -x, [1, 2], out=out, version="1")) == [1, -2]
    for version in ("2", None):
        with pytest.raises(tg.StoreError, match='version="1"'):
            tg.map(lambda x: x, [1, 2], out=out, version=version)


def test_code_that_has_stored_nothing_may_be_corrected(out):
    with pytest.raises(NameError):
        tg.fold(np.ones((3, 2)), lambda block: blok.sum(), out=out)  # noqa: F821
    assert tg.fold(np.ones((3, 2)), lambda block: block.sum(), out=out) == 6


def jobs(settings):
    rows = np.ones((8, 2))

    def scaled(value):
        return value * settings["scale"]

    @tg.operation
    def in_loop(run):
        return run.loop("loop", 1, scaled, limit=3)

    @tg.operation
    def in_body(run):
        return scaled(run.fold("sum", rows, np.sum))

    @tg.operation
    def in_inner_fold(run):
        return run.loop(
            "loop", 0, lambda total: total + run.fold("sum", rows, lambda b: scaled(b).sum()), limit=2
        )

    def lazy():
        return da.from_array(rows, (2, 2)).map_blocks(scaled)

    return {
        "fold": lambda out: tg.fold(rows, lambda block: scaled(block).sum(), out=out),
        "map": lambda out: list(tg.map(scaled, [1, 2], out=out)),
        "loop": lambda out: in_loop(out=out),
        "body": lambda out: in_body(out=out),
        "inner fold": lambda out: in_inner_fold(out=out),
        "lazy input": lambda out: tg.fit_gaussian(lazy(), out=out).mean.tolist(),
        "ingest": lambda out: np.asarray(tg.ingest(lazy(), out)).tolist(),
        "sample": lambda out: tg.sample(
            tg.Model(lambda x: -scaled(x[:, 0] ** 2), 1), 64, 400, out=out
        ).mean.tolist(),
    }


@pytest.mark.parametrize("name", jobs({}))
def test_a_value_that_is_changed_in_place_is_an_edit(name, out):
    settings = {"scale": 2}
    job = jobs(settings)[name]
    first = job(out)
    settings["scale"] = 3
    stored = (out / "zarr.json").read_bytes()
    for _ in range(2):
        with pytest.raises(tg.StoreError, match='has changed since, in "settings"'):
            job(out)
    assert (out / "zarr.json").read_bytes() == stored
    settings["scale"] = 2
    assert (job(out), tg.Job(out).status().state) == (first, "done")


def test_what_cannot_be_compared_is_refused_until_a_version_answers_for_it(out):
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as database:

        def f(x):
            return database.execute("select 2 * ?", [x]).fetchone()[0]

        tg.map(f, [1], out=out)
        with pytest.raises(tg.StoreError, match=r'be compared, in "database".*version="1"'):
            tg.map(f, [1], out=out)
        with pytest.raises(tg.StoreError, match="code has changed"):
            tg.map(lambda x: -f(x), [1], out=out, version="1")
        for items in ([1], [1, 2], [1, 2]):
            assert list(tg.map(f, items, out=out, version="1")) == [2 * each for each in items]


def test_a_log_that_is_only_written_to_is_no_edit(out, tmp_path):
    with (tmp_path / "log").open("w") as log:
        for items in ([1], [1, 2]):
            assert list(tg.map(lambda x: print(x, file=log, flush=True) or x, items, out=out)) == items
    assert (tmp_path / "log").read_text().split() == ["1", "2"]


def test_a_step_is_not_resumed_with_other_random_numbers(out):
    @tg.operation
    def careless(run):
        weight = np.random.default_rng().random()
        first = run.map("first", lambda _: weight, [0])
        return first + run.map("second", lambda _: weight, [0])

    with at_step(1), pytest.raises(KeyboardInterrupt):
        careless(out=out)
    with pytest.warns(tg.ResumeWarning, match="run.rng"):
        assert len(set(careless(out=out))) == 1


def test_a_file_that_a_step_reads_is_part_of_the_job(out, tmp_path):
    @tg.operation
    def total(run, path):
        return run.fold("sum", path, np.sum)

    np.save(path := tmp_path / "a.npy", np.ones(3))
    assert total(str(path), out=out) == total(str(path), out=out) == 3
    np.save(path, np.ones(4))
    with pytest.raises(tg.StoreError, match=r"a.npy, which has changed"):
        total(str(path), out=out)


def numpyro_model(high=1, factor=1, seen=1.0):
    import numpyro
    from numpyro import distributions

    def model():
        x = numpyro.sample("x", distributions.Uniform(0, high))
        numpyro.deterministic("y", factor * x)
        numpyro.sample("z", distributions.Normal(0, 1), obs=seen)

    return tg.Model.from_numpyro(model)


def pymc_model(high=1, factor=1, seen=1.0):
    import pymc

    with pymc.Model() as model:
        pymc.Deterministic("y", factor * pymc.Uniform("x", 0, high))
        pymc.Normal("z", 0, 1, observed=seen)
    return tg.Model.from_pymc(model)


@pytest.mark.filterwarnings("ignore::tallgrass.errors.ConvergenceWarning")
@pytest.mark.parametrize("model", [numpyro_model, pytest.param(pymc_model, marks=pytest.mark.slow)])
def test_a_traced_model_is_known_by_its_program(model, out):
    for _ in range(2):
        tg.sample(model(), 4, 10, out=out)
    for edit in ({"high": 100}, {"factor": 100}, {"seen": 1 + 1e-12}):
        with pytest.raises(tg.StoreError, match="model has changed"):
            tg.sample(model(**edit), 4, 10, out=out)


@pytest.mark.filterwarnings("ignore::tallgrass.errors.ConvergenceWarning")
@pytest.mark.parametrize("library", ["np", "jnp"])
@pytest.mark.parametrize(
    "edit", ["xp.where(x < 50, 0, -xp.inf)", "xp.exp(-((x - 90) ** 2))"], ids=["bound", "mode"]
)
def test_an_edit_far_from_every_draw_is_refused(library, edit, out):
    import jax.numpy

    xp, make = (np, tg.Model) if library == "np" else (jax.numpy, tg.Model.from_jax)

    def model(more):
        return make(eval(f"lambda x: (-(x**2) + {more}).sum(axis=-1)", {"xp": xp}), 1)

    tg.sample(model(0), 4, 10, out=out)
    with pytest.raises(tg.StoreError, match="model has changed"):
        tg.sample(model(edit), 4, 10, out=out)


SCRIPT = """
import sys, warnings
import dask, dask.array as da, dask.dataframe as dd, numpy as np, pandas as pd
import tallgrass as tg
from helpers import twice
import helpers
warnings.simplefilter("error", tg.ResumeWarning)

def inner_import(block):
    import deep
    return block.sum() * deep.K

frame = dd.read_parquet("x.parquet")
fit = tg.pca("x.npy", 2, out="fit")
model = tg.regress("x.csv", "a ~ b + kind", out="model")
inputs = {
    "kept": tg.project("x.npy", 3, out="projected").array,
    "table": tg.read("x.npy").array * 2,
    "dropped": tg.read("x.csv", ["a", "b"], "drop").array,
    "transform": fit.transform("x.npy"),
    "in memory": fit.transform(np.load("x.npy")),
    "scores": fit.scores,
    "predicted": model.predict("x.csv")[:, None],
    "frame": frame[["a", "b"]],
    "filtered": frame[frame.kind.isin({"p", "q"})][["a", "b"]],
    "pushed": dd.read_parquet("x.parquet", ["a", "b"], filters=[("a", ">", 0)]),
    "grouped": frame.groupby("kind").mean(),
    "csv": dd.read_csv("x.csv", usecols=["a", "b"]),
    "frame to array": frame[["a", "b"]].to_dask_array(lengths=True),
    "array to frame": dd.from_dask_array(tg.read("x.npy").array),
    "pandas": dd.from_pandas(pd.read_parquet("x.parquet")[["a", "b"]], npartitions=3).map_partitions(twice),
    "delayed frames": dd.from_delayed([dask.delayed(pd.read_parquet)("x.parquet", columns=["a", "b"])]),
    "random": da.random.default_rng(0).normal(size=(50, 3), chunks=(10, 2)).map_blocks(twice),
    "delayed": da.from_delayed(dask.delayed(twice)(dask.delayed(np.eye)(3)), (3, 3), float),
    "persisted": (da.ones((9, 2), chunks=3).cumsum(axis=0) ** 2).persist(),
}
for name, data in inputs.items():
    try:
        tg.pca(data, 1, out=name)
    except tg.StoreError:
        print(name)
for name, leaf in {"attribute": lambda block: helpers.twice(block).sum(), "import": inner_import}.items():
    try:
        tg.fold("x.npy", leaf, out=name)
    except tg.StoreError:
        print(name)
"""


@pytest.mark.slow
def test_an_unchanged_script_finds_its_results_in_a_new_process(tmp_path):
    rows = np.random.default_rng(0).normal(size=(60, 4))
    frame = pd.DataFrame(rows[:, :2], columns=["a", "b"]).assign(kind=["p", "q", "r"] * 20)
    np.save(tmp_path / "x.npy", rows)
    frame.to_parquet(tmp_path / "x.parquet")
    frame.to_csv(tmp_path / "x.csv", index=False)

    def refused(seed, factor, top=""):
        (tmp_path / "script.py").write_text(top + SCRIPT)
        (tmp_path / "helpers.py").write_text(f"{top}K = {factor}\ndef twice(x): return K * x")
        (tmp_path / "deep.py").write_text(f"K = {factor}")
        settings = os.environ | {"PYTHONHASHSEED": str(seed), "PYTHONDONTWRITEBYTECODE": "1"}
        ended = subprocess.run(
            [sys.executable, "script.py"], cwd=tmp_path, env=settings, capture_output=True, text=True
        )
        assert not ended.returncode, ended.stderr
        return ended.stdout.splitlines()

    assert refused(1, 2) == []
    stored = {path: path.read_bytes() for path in tmp_path.glob("*/zarr.json")}
    assert refused(2, 2, "# A comment.\n") == []
    assert refused(3, 3) == ["pandas", "random", "delayed", "attribute", "import"]
    assert stored == {path: path.read_bytes() for path in tmp_path.glob("*/zarr.json")}


def test_other_versions_resume_with_a_warning_or_compute_again(out, monkeypatch):
    rows = np.random.default_rng(0).normal(size=(20, 20))

    def job(max_iter):
        with warnings.catch_warnings(action="ignore", category=tg.ConvergenceWarning):
            return tg.power_iteration(rows @ rows.T, max_iter=max_iter, out=out).history.tolist()

    first = job(2)
    stored = json.loads((out / "zarr.json").read_text())["attributes"]["tallgrass_job"]["id"]
    monkeypatch.setattr(calls, "core_versions", lambda: {"numpy": "9.0"})
    assert job(2) == first
    with pytest.warns(
        tg.ResumeWarning, match=f"numpy {np.__version__}. It is carried on, and the bits may differ"
    ):
        assert job(3)[:2] == first
    assert stored in (out / "zarr.json").read_text()
    monkeypatch.setattr(resolve, "stream", lambda seed: np.random.default_rng(1))
    with pytest.warns(tg.ResumeWarning, match="It is computed again, and the bits may differ"):
        assert job(4)[:2] == first
    assert stored not in (out / "zarr.json").read_text()
