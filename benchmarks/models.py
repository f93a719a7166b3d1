"""Regression and mixtures, beside statsmodels and scikit-learn with the data already in memory."""

import time
import warnings

import numpy as np
import pandas as pd
import zarr
from harness import DATA, Row, fresh, overhead, peak_memory, speedup, timed, warm_cluster
from tall import ROWS, new_array, relative_error, tall_store

import tallgrass as tg
from tallgrass.cluster.local import local_cluster

FORMULA = "y ~ a + b + carrier + origin"


def regress_rows():
    a, b = tall_store("plain", ROWS, 1)
    groups = np.random.default_rng(0).integers(1000, size=ROWS)
    np.save(DATA / "groups.npy", groups)
    kinds = {
        "classical": ({}, {}, 15),
        "HC1": ({"cov": "hc1"}, {"cov_type": "HC1"}, 8),
        "clustered": (
            {"cov": "cluster", "groups": DATA / "groups.npy"},
            {"cov_type": "cluster", "cov_kwds": {"groups": groups}},
            8,
        ),
    }
    # A warm worker also holds the libraries of all the other operations.
    with local_cluster(workers=2) as client, client.as_current(), peak_memory(client) as ours:
        tg.regress(a, b)
    with warm_cluster():
        calls = [
            lambda options=options: tg.regress(a, b, out=fresh("fit"), **options)
            for options, _, _ in kinds.values()
        ]
        *fits, (ridge, _) = timed(
            *calls, lambda: tg.regress(a, b, ridge=np.geomspace(1e-3, 1e6, 50), out=fresh("fit"))
        )
    yield overhead("50 ridge penalties, 10 folds, 2,000,000 x 100", "the plain fit", ridge, fits[0][0], 1.5)
    import statsmodels.api as sm

    x, y = sm.add_constant(zarr.open_array(a)[:]), zarr.open_array(b)[:]
    for (kind, (_, options, target)), (seconds, fit) in zip(kinds.items(), fits, strict=True):
        with peak_memory() as theirs:
            [(their_seconds, errors)] = timed(
                lambda options=options: sm.OLS(y, x).fit(**options).bse, repeats=1
            )
        note = f"errors differ by {relative_error(fit.stderr, errors):.0e}"
        yield speedup(
            f"`regress`, {kind} errors, 2,000,000 x 100", "statsmodels", seconds, their_seconds, target, note
        )
        if kind == "classical":
            used = ours.client + 2 * ours.workers
            figures = (
                f"{used / 1e6:,.0f} MB",
                f"{theirs.client / 1e6:,.0f} MB",
                f"{theirs.client / used:.1f}x less",
            )
            yield Row(
                "`regress`, memory of all processes",
                "statsmodels",
                *figures,
                "10x",
                theirs.client >= 10 * used,
            )


def formula_rows():
    import statsmodels.formula.api as smf

    folder, rng = DATA / "categories", np.random.default_rng(0)
    folder.mkdir(exist_ok=True)
    for part in range(20):
        frame = pd.DataFrame(rng.standard_normal((500_000, 3)), columns=["a", "b", "y"])
        frame["carrier"] = pd.Categorical.from_codes(
            rng.integers(16, size=len(frame)), list("ABCDEFGHIJKLMNOP")
        ).astype(str)
        frame["origin"] = pd.Categorical.from_codes(
            rng.integers(3, size=len(frame)), ["EWR", "JFK", "LGA"]
        ).astype(str)
        frame.to_parquet(folder / f"{part}.parquet")
    with warm_cluster() as client:
        with peak_memory(client) as tenth:
            tg.regress([folder / "0.parquet", folder / "1.parquet"], FORMULA)
        with peak_memory(client) as whole:
            [(ours, _)] = timed(lambda: tg.regress(folder, FORMULA, out=fresh("fit")), repeats=3)
    [(theirs, _)] = timed(lambda: smf.ols(FORMULA, pd.read_parquet(folder)).fit().bse, repeats=1)
    note = f"workers peak at {whole.workers / 1e6:.0f} MB, and at {tenth.workers / 1e6:.0f} MB on a tenth"
    yield speedup(
        "a formula with categories, 10,000,000 rows of Parquet",
        "pandas and statsmodels",
        ours,
        theirs,
        5,
        note,
    )


def mixture_rows():
    from sklearn.mixture import GaussianMixture

    rng = np.random.default_rng(0)
    x = rng.standard_normal((ROWS, 20)) + rng.standard_normal((8, 20))[rng.integers(8, size=ROWS)] / 2
    new_array(DATA / "mixture.zarr", x.shape, 100_000)[:] = x

    def per_iteration(fit, more):
        began = time.perf_counter()
        fit(1)
        between = time.perf_counter()
        fit(1 + more)
        return (time.perf_counter() - 2 * between + began) / more

    with warnings.catch_warnings(action="ignore"):
        with warm_cluster():
            ours = per_iteration(
                lambda count: tg.mixture(DATA / "mixture.zarr", 8, tol=0, max_iter=count, out=fresh("em")), 10
            )
        theirs = per_iteration(
            lambda count: GaussianMixture(8, tol=0, max_iter=count, init_params="random_from_data").fit(x), 2
        )
    yield speedup("`mixture`, an iteration, 2,000,000 x 20, k = 8", "scikit-learn", ours, theirs, 3)
