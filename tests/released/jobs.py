"""One small job of every kind. Running this file adds those that `formats/N.tar.gz` lacks."""

import json
import tarfile
import tempfile
import warnings
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd

import tallgrass as tg
from tallgrass.engine.jobs.loading import stored_result
from tallgrass.engine.rows import row_fields
from tallgrass.store.arrays import FORMAT_VERSION

FORMATS = Path(__file__).with_name("formats")
ODD_NAME = "<b>$x^$ & 名</b>"

_rng = np.random.default_rng(0)
X = _rng.normal(size=(60, 4)) @ _rng.normal(size=(4, 4)) + 6 * _rng.integers(2, size=(60, 1))
FRAME = pd.DataFrame(X, columns=["a", "b", ODD_NAME, "y"]).assign(kind=["p", "q", "r"] * 20)
NUMBERS = FRAME.iloc[:, :4]
EDGES = np.char.add("<i>", _rng.integers(12, size=(50, 2)).astype(str))
FIELD = np.where([[True, False], [True, True]], X.reshape(60, 2, 2), np.nan)
PREPARED = (
    tg.read(NUMBERS).where("a > -1").assign(z="exp(b)")[["z", "y"]].assign(y="y * y").normalize().log1p()
)
MODEL = tg.Model(lambda x: -(x**2).sum(axis=1) / 2, 2, lambda x: -x)
FAMILY = tg.Model(lambda x, y: -((x - y) ** 2).sum(axis=1) / 2, 1, lambda x, y: y - x)
FITS = {"keep": ["fitted", "residuals", "leverage"]}

JOBS = {
    "ingest": (tg.ingest, [FRAME], {}),
    "lstsq": (tg.lstsq, [NUMBERS.iloc[:, :3], X[:, 3]], {}),
    "qr": (tg.qr, [X], {"keep": ["q"]}),
    "pinv": (tg.pinv, [X], {"keep": ["transposed"]}),
    "svd": (tg.svd, [X, 2], {"keep": ["u"]}),
    "pca": (tg.pca, [NUMBERS, 3], {"keep": ["scores"]}),
    "prepared": (tg.pca, [PREPARED, 2], {"keep": ["scores"], "whiten": True}),
    "describe": (tg.describe, [FRAME], {}),
    "diagonal": (tg.fit_gaussian, [np.tile(X[:3], 3000), "diagonal"], {}),
    "field": (tg.pca, [FIELD, 1], {"keep": ["scores"]}),
    "project": (tg.project, [X, 3], {}),
    "sparse projection": (tg.project, [X, 200], {"kind": "sparse"}),
    "power": (tg.power_iteration, [X, 2], {"gram": True}),
    "regress": (
        tg.regress,
        [FRAME, f"y ~ center(a) + `{ODD_NAME}` + kind"],
        FITS,
    ),
    "absorb": (tg.regress, [FRAME, "y ~ a"], FITS | {"absorb": "kind", "cov": "hc1"}),
    "ridge": (tg.regress, [FRAME, "y ~ a + b"], FITS | {"ridge": [0.1, 10]}),
    "bayes": (tg.bayes_regress, [FRAME, "y ~ a + kind"], {}),
    "gaussian": (tg.fit_gaussian, [NUMBERS], {"prior": {"mean": 0, "kappa": 1, "dof": 6, "scale": 1}}),
    "ppca": (tg.ppca, [X, 2], {"keep": ["scores"]}),
    "factors": (tg.factor_analysis, [X, 1], {"keep": ["scores"]}),
    "mixture": (tg.mixture, [NUMBERS, 2], {"keep": ["labels"]}),
    "pagerank": (tg.pagerank, [EDGES], {}),
    "hits": (tg.hits, [EDGES], {}),
    "communities": (tg.communities, [EDGES], {}),
    "markov": (tg.analyse_chain, [EDGES], {"graph": True}),
    "sample": (tg.sample, [MODEL, 4, 20], {}),
    "gibbs": (tg.gibbs, [lambda x: x.sum(axis=1), 2], {"chains": 4, "draws": 20}),
    "fold": (
        tg.fold,
        [FRAME, lambda rows: {"kinds": rows.groupby("kind").y.sum(), "n": np.ones(3)}],
        {"frames": True},
    ),
    "map": (
        tg.map,
        [lambda at: {"root": np.full(2, at**0.5), "inverse": 1 / at}, range(4)],
        {"errors": "keep"},
    ),
    "effects": (
        tg.regress,
        [FRAME.assign(shop=np.arange(60) % 4), "y ~ 1 | kind + shop | a ~ b"],
        FITS | {"keep": ["fitted"]},
    ),
    "logit": (tg.glm, [FRAME, "I(y > 3) ~ a + offset(b / 9) | kind"], {"keep": ["fitted", "residuals"]}),
    "responses": (tg.regress, [FRAME, "y + b ~ a + kind"], {"ridge": [1, 9], "keep": ["fitted"]}),
    "fits": (tg.sample_each, [FAMILY, {ODD_NAME: {"y": [1.0]}, "bad": {"y": [np.nan]}}, 100], {}),
    "calibration": (tg.calibrate, [FAMILY, lambda rng: ({"x": [rng.normal()]}, {"y": [0.0]}), 20], {}),
    "glm": (tg.sample_glm, [FRAME, "y ~ a", "gaussian"], {"chains": 4, "draws": 20}),
}


def run(name, out):
    function, arguments, options = JOBS[name]
    with warnings.catch_warnings(action="ignore", category=tg.ConvergenceWarning):
        return function(*arguments, out=out, **options)


def contents(name, out):
    """All that a reader gets from the folder, as JSON."""
    result = stored_result(out)
    kept = [
        field
        for field, each in row_fields(type(result)).items()
        if each.always_kept or field in JOBS[name][2].get("keep", ())
    ]
    arrays = {field: getattr(result, field) for field in kept}
    arrays |= result._columns() if name in ("ingest", "sample", "gibbs", "glm") else {}
    arrays |= {"draws": result[ODD_NAME]["x"]} if name == "fits" else {}
    for method in ("predict", "transform", "logpdf"):
        if hasattr(result, method):
            made = getattr(result, method)((NUMBERS if name == "prepared" else JOBS[name][1][0])[:3])
            arrays[method] = made.mean if name == "bayes" else made
    return {
        "fields": result.to_dict(),
        "arrays": {field: np.asarray(each).tolist() for field, each in arrays.items()},
    }


if __name__ == "__main__":
    FORMATS.mkdir(exist_ok=True)
    kept = FORMATS / f"{FORMAT_VERSION}.tar.gz"
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        if kept.exists():
            with tarfile.open(kept) as archive:
                archive.extractall(filter="data")
        for name in (name for name in JOBS if not Path(name).exists()):
            run(name, name)
            Path(f"{name}.json").write_text(json.dumps(contents(name, name)))
        with tarfile.open(kept, "w:gz") as archive:
            for name in sorted(Path().iterdir()):
                archive.add(name, filter=lambda entry: None if "/_work" in entry.name else entry)
