"""Regressions with effects, and generalised linear models, as whole commands from Parquet."""

import itertools
import json
import sys
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from commands import TALLGRASS
from harness import Row, fresh, made, overhead, peak_memory, speedup, timed, warm_cluster, whole_command

import tallgrass as tg

LEVELS = {"worker": 1_000_000, "firm": 50_000, "year": 20}
GROUP_ROWS = 250_000
FIXEST = """
import json, sys, pandas as pd, pyfixest as pf
path, function, formula, cluster, back_end = sys.argv[1:]
demeaner = pf.LsmrDemeaner() if back_end == "within" else pf.MapDemeaner(backend=back_end)
options = dict(vcov={"CRV1": cluster}, demeaner=demeaner, lean=True, copy_data=False, store_data=False)
fit = getattr(pf, function)(formula, pd.read_parquet(path), **options)
print(json.dumps([fit.coef().tolist(), fit.se().tolist()]))
"""
WITHIN = """
import sys, numpy as np, pandas as pd, within
frame = pd.read_parquet(sys.argv[1])
ids = np.asfortranarray(frame[["worker", "firm", "year"]], np.uint32)
within.solve_batch(ids, frame[["x", "y"]].to_numpy())
"""
LOGIT = """
import json, sys, pandas as pd, statsmodels.api as sm
frame = pd.read_parquet(sys.argv[1])
fit = sm.Logit(frame.pop("y").to_numpy(), sm.add_constant(frame.to_numpy())).fit(disp=0)
print(json.dumps([fit.params.tolist(), fit.bse.tolist()]))
"""


def table(name, rows, width, levels, respond, dtype=np.float64):
    """Rows in no order, whose predictors go with their effects."""

    def write(path):
        rng, writer = np.random.default_rng(0), None
        effects, slopes = (
            {name: rng.normal(0, 0.3, count) for name, count in levels.items()},
            rng.normal(0, 0.2, width),
        )
        for _ in range(rows // GROUP_ROWS):
            ids = {
                name: rng.integers(count, size=GROUP_ROWS, dtype=np.int32) for name, count in levels.items()
            }
            level = sum(effects[name][each] for name, each in ids.items())
            x = (rng.standard_normal((width, GROUP_ROWS), dtype) + level).astype(dtype)
            columns = {
                "y": respond(rng, slopes @ x + level),
                **{f"x{at}": each for at, each in enumerate(x)},
                **ids,
            }
            writer = writer or pq.ParquetWriter(path, pa.table(columns).schema, use_dictionary=False)
            writer.write_table(pa.table(columns))
        writer.close()

    return made(f"{name}.parquet", write)


def formula_of(width, levels):
    return f"y ~ {' + '.join(f'x{at}' for at in range(width))}" + f" | {' + '.join(levels)}" * bool(levels)


def compared(words, peers):
    """Our seconds, fit and peak; and the name, seconds, peak and gaps of the fastest peer."""

    def ours():
        return whole_command(TALLGRASS, *words, "--out", out := fresh("panel")).peak, tg.load(out)

    ((seconds, (peak, fit)),) = timed(ours, repeats=3)
    theirs = {
        name: timed(partial(whole_command, sys.executable, "-c", *each), repeats=1)[0]
        for name, each in peers.items()
    }
    name = min(theirs, key=lambda each: theirs[each][0])
    gaps = np.abs(
        np.array([fit.coef, fit.stderr]) / json.loads(theirs[name][1].output.splitlines()[-1]) - 1
    ).max(axis=1)
    note = f"{peak / 1e6:,.0f} MB, and its {theirs[name][1].peak / 1e6:,.0f} MB. "
    note += f"Coefficients differ by {gaps[0]:.0e}, and errors by {gaps[1]:.0e}"
    return seconds, fit, peak, name, theirs[name][0], theirs[name][1].peak, note


def fixest_peers(path, function, formula):
    return {
        f"pyfixest, with the fastest of its back ends, {each}": (
            FIXEST,
            path,
            function,
            formula,
            "worker",
            each,
        )
        for each in ("rust", "within")
    }


def effect_rows():
    path, formula = table("panel", 10_000_000, 10, LEVELS, np.random.Generator.normal), formula_of(10, LEVELS)
    words = ["regress", path, formula, "--cov", "cluster", "--groups", "worker"]
    ours, _, peak, peer, theirs, their_peak, note = compared(words, fixest_peers(path, "feols", formula))
    work = "`tallgrass regress`, 10,000,000 x 10, effects of 1,000,000, 50,000 and 20 levels, clustered"
    yield speedup(work, peer, ours, theirs, 4, note)
    sizes = f"{peak / 1e6:,.0f} MB", f"{their_peak / 1e6:,.0f} MB", f"{their_peak / peak:.1f}x less"
    yield Row("Its memory", "pyfixest", *sizes, "5x", their_peak >= 5 * peak)


def movers(rows, shape):
    """Ten years of each worker. One in ten moves once: to a firm nearby, or as a rule within a block."""
    rng, workers, firms = np.random.default_rng(0), rows // 10, rows // 100
    home = rng.integers(firms, size=workers)
    steps = {
        "on a ring": rng.choice([-3, -2, -1, 1, 2, 3], workers),
        "on a grid": rng.choice([-1, 1], workers) * rng.choice([1, int(firms**0.5)], workers),
        "between blocks": rng.integers(100, size=workers) - home % 100 + 100 * (rng.random(workers) < 0.02),
    }[shape] * (rng.random(workers) < 0.1)
    worker, year = np.divmod(np.arange(rows), 10)
    firm = (home[worker] + steps[worker] * (year >= rng.integers(1, 10, workers)[worker])) % firms
    level = rng.normal(size=workers)[worker] + rng.normal(size=firms)[firm] + year / 10
    x = level + rng.normal(size=rows)
    return pd.DataFrame(
        {"worker": worker, "firm": firm, "year": year, "x": x, "y": x + level + rng.normal(size=rows)}
    )


def mover_rows():
    import within

    for rows, shape in itertools.product((10**6, 10**7), ("on a ring", "on a grid", "between blocks")):
        frame = movers(rows, shape)
        ids = np.asfortranarray(frame[["worker", "firm", "year"]], np.uint32)
        (ours, fit), (theirs, peer) = timed(
            partial(tg.regress, frame, "y ~ x | worker + firm + year"),
            partial(within.solve_batch, ids, frame[["x", "y"]].to_numpy()),
            repeats=3,
        )
        x, y = np.asarray(peer.demeaned).T
        gap = abs(fit.coef[0] * (x @ x) / (x @ y) - 1)
        note = f"{fit.iterations} iterations. The slopes differ by {gap:.0e}"
        work = f"`regress`, {rows:,} rows, three effects with few movers {shape}"
        yield overhead(work, "`within`'s demeaning", ours, theirs, 1, note)
    path = made("movers.parquet", lambda path: frame.to_parquet(path, row_group_size=GROUP_ROWS))
    ours = whole_command(TALLGRASS, "regress", path, "y ~ x | worker + firm + year").peak
    theirs = whole_command(sys.executable, "-c", WITHIN, path).peak
    sizes = f"{ours / 1e6:,.0f} MB", f"{theirs / 1e6:,.0f} MB", f"{theirs / ours:.1f}x less"
    yield Row(
        "The memory of the last, as commands from Parquet", "`within`", *sizes, "3x", theirs >= 3 * ours
    )


def poisson_rows():
    levels = {"worker": 500_000, "firm": 25_000}
    path, formula = (
        table("counts", 5_000_000, 5, levels, lambda rng, eta: rng.poisson(np.exp(eta))),
        formula_of(5, levels),
    )
    words = ["glm", path, formula, "--family", "poisson", "--cov", "cluster", "--groups", "worker"]
    ours, _, _, peer, theirs, _, note = compared(words, fixest_peers(path, "fepois", formula))
    yield speedup(
        "`tallgrass glm`, Poisson, 5,000,000 x 5, effects of 500,000 and 25,000 levels, clustered",
        peer,
        ours,
        theirs,
        1,
        note,
    )


def logit_rows():
    path = table(
        "wins", 10_000_000, 20, {}, lambda rng, eta: (eta > rng.logistic(size=len(eta))).astype(np.int8)
    )
    ours, fit, _, peer, theirs, _, note = compared(
        ["glm", path, formula_of(20, {})], {"statsmodels' Logit": (LOGIT, path)}
    )
    row = speedup(
        "`tallgrass glm`, logit, 10,000,000 x 20", peer, ours, theirs, 5, f"{fit.iterations} passes. {note}"
    )
    yield row._replace(target="5x, in 6 passes", met=row.met and fit.iterations <= 6)


def large_rows():
    path = table("long-panel", 100_000_000, 10, LEVELS, np.random.Generator.normal, np.float32)
    with warm_cluster("2GB") as client, peak_memory(client) as peak:
        fitted = partial(
            tg.regress, path, formula_of(10, LEVELS), cov="cluster", groups="worker", out=fresh("panel")
        )
        ((seconds, fit),) = timed(fitted, repeats=1)
    note = f"{seconds:.0f} s, and {peak.client / 1e6:,.0f} MB in the client. "
    note += f"{fit.iterations} iterations. The predictors are float32"
    work = "The same effects on 100,000,000 rows, on two workers limited to 2 GB"
    yield Row(
        work,
        "",
        f"{peak.workers / 1e6:,.0f} MB a worker",
        "",
        "",
        "2 GB",
        fit.converged and peak.workers < 2e9,
        note,
    )
