"""`mixed` beside lme4 and GPBoost. It needs R, with lmerTest, nanoparquet and jsonlite."""

import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from commands import TALLGRASS
from harness import DATA, Row, fresh, made, peak_memory, speedup, timed, warm_cluster, whole_command
from stats.designs import make_design, simulate_groups

import tallgrass as tg

RATINGS = Path(__file__).parents[2] / "shared/data/lme4/InstEval.csv.gz"
RANDOM_TERMS = [
    "(1 + x | worker)",
    "(large | worker) + (1 | firm)",
    "(x || worker) + (z | firm)",
    "(1 | island) + (1 | worker)",
    "(1 | firm/plant) + (0 + x | worker)",
    "(0 + kind | worker) + (1 | firm)",
]
FIT_IN_R = """
suppressMessages(library(lmerTest))
control <- lmerControl("bobyqa", optCtrl = list(rhoend = 1e-11, maxfun = 1e6))
fits <- lapply(jsonlite::read_json(commandArgs(TRUE)[1]), function(case) {
  d <- nanoparquet::read_parquet(case$path)
  d$large <- d$x  # In large units, lme4 stops short of the maximum.
  fit <- suppressMessages(lmer(as.formula(case$formula), d, case$reml, control, weights = w))
  parts <- as.data.frame(VarCorr(fit))
  list(table = unname(coef(summary(fit))[, 1:3]), sd = parts$sdcor[is.na(parts$var2)], fit = logLik(fit)[1])
})
cat(jsonlite::toJSON(fits, digits = NA, auto_unbox = TRUE))
"""
GPBOOST = """
import sys, gpboost, numpy as np, pandas as pd
d = pd.read_parquet(sys.argv[1])
model = gpboost.GPModel(group_data=d[["worker", "firm"]], num_parallel_threads=2)
model.fit(y=d.y, X=np.column_stack([np.ones(len(d)), d.x]))
print(*np.sqrt(np.ravel(model.get_cov_pars())[:3]))
"""


def agreement_rows():
    """Each design has a group of one row. `island` is disconnected, and `large` is in units of 10,000."""
    cases = []
    for seed in range(4):
        frame = make_design(seed)
        (frame if seed % 2 else frame.assign(w=1.0)).to_parquet(path := DATA / f"design-{seed}.parquet")
        formulas = (f"y ~ x + z + offset(t) + {each}" for each in RANDOM_TERMS)
        cases += [{"path": str(path), "formula": each, "reml": seed < 2} for each in formulas]
    (DATA / "designs.json").write_text(json.dumps(cases))
    (DATA / "fit.R").write_text(FIT_IN_R)
    output = subprocess.run(
        ["Rscript", DATA / "fit.R", DATA / "designs.json"], stdout=subprocess.PIPE, check=True
    )
    gaps = []
    for case, peer in zip(cases, json.loads(output.stdout), strict=True):
        fit = tg.mixed(case["path"], case["formula"], case["reml"], "w")
        coef, stderr, df = np.transpose(peer["table"])
        deviations = pd.concat(fit.sd.values())
        sd = np.sort([*deviations * np.where(deviations.index == "large", 1e4, 1), fit.sigma])
        own = fit.coef - coef, fit.stderr - stderr, sd - np.sort(peer["sd"]), fit.log_likelihood - peer["fit"]
        gaps.append([np.abs(each).max() for each in (*own, fit.df / df - 1)])
    worst = np.max(gaps, axis=0)
    work = f"`mixed` on {len(cases)} unbalanced designs: coefficients, errors, deviations and log-likelihood"
    note = f"Degrees of freedom differ from lmerTest's by up to {worst[-1]:.1%}"
    yield Row(
        work, "lme4", f"differ by {worst[:-1].max():.0e}", "", "", "1e-4", worst[:-1].max() <= 1e-4, note
    )


def coverage_rows():
    low, high = np.transpose(
        [tg.mixed(simulate_groups(seed), "y ~ x + (1 | group)").conf_int()[1] for seed in range(200)]
    )
    share = np.mean((low <= 1) & (high >= 1))
    work = "95% intervals of a group-level slope that cover it, in 200 simulations of 10 groups"
    yield Row(work, "", f"{share:.1%}", "", "", "92 to 98%", 0.92 <= share <= 0.98)


def rating_rows():
    if not RATINGS.exists():
        print(f"Left out: it needs lme4's InstEval as {RATINGS}.")
        sys.exit()
    path = made("ratings.parquet", pd.read_csv(RATINGS).to_parquet)
    formula = "y ~ service + (1 | s) + (1 | d) + (1 | dept)"
    in_r = f"print(summary(lme4::lmer({formula}, nanoparquet::read_parquet(commandArgs(TRUE)[1]))))"
    (ours, _), (theirs, _) = timed(
        partial(whole_command, TALLGRASS, "mixed", path, formula),
        partial(whole_command, "Rscript", "-e", in_r, path),
        repeats=3,
    )
    yield speedup("`tallgrass mixed`, InstEval's 73,421 ratings from Parquet", "lme4", ours, theirs, 2)


def write_crossed(path, rows, workers, firms, unequal):
    """Deviations of 1, 0.5 and 1. Unequal levels have log-normal shares, with a deviation of 1.5."""
    rng, step = np.random.default_rng(0), min(rows, 2_000_000)
    shares = [np.cumsum(rng.lognormal(0, 1.5 * unequal, count)) for count in (workers, firms)]
    of_worker, of_firm = rng.normal(size=workers), 0.5 * rng.normal(size=firms)
    schema = pa.schema({"y": pa.float64(), "x": pa.float32(), "worker": pa.int32(), "firm": pa.int32()})
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for _ in range(rows // step):
            worker, firm = (np.searchsorted(each, np.sort(each[-1] * rng.random(step))) for each in shares)
            worker, firm, x = (
                rng.permutation(worker),
                rng.permutation(firm),
                rng.standard_normal(step, np.float32),
            )
            y = x + of_worker[worker] + of_firm[firm] + rng.normal(size=step)
            writer.write_table(pa.table([y, x, worker, firm], schema.names).cast(schema), 1 << 20)


def crossed_rows():
    path = made(
        "crossed.parquet", partial(write_crossed, rows=10**6, workers=50_000, firms=10_000, unequal=False)
    )
    (ours, mine), (theirs, peer) = timed(
        partial(whole_command, TALLGRASS, "mixed", path, "y ~ x + (1 | worker) + (1 | firm)", "--json"),
        partial(whole_command, sys.executable, "-c", GPBOOST, path),
        repeats=3,
    )
    found = [each["estimate"] for each in json.loads(mine.output)["components"]]
    gap = np.abs(np.roll(found, 1) - np.array(peer.output.split()[-3:], float)).max()
    work = "The same, 1,000,000 rows with 50,000 and 10,000 crossed levels"
    yield speedup(work, "GPBoost", ours, theirs, 5, f"Deviations differ by {gap:.0e}")


def large_rows():
    path = made(
        "large-crossed.parquet",
        partial(write_crossed, rows=10**8, workers=2 * 10**6, firms=10**5, unequal=True),
    )
    with warm_cluster("2GB") as client, peak_memory(client) as peak:
        began = time.perf_counter()
        fit = tg.mixed(path, "y ~ x + (1 | worker) + (1 | firm)", out=fresh("mixed"))
    found = fit.components()
    errors = np.abs((found.variance - [1, 0.25, 1]) / found.stderr).max()
    work = "`mixed`, 100,000,000 rows with 2,000,000 and 100,000 very unequal crossed levels, on two workers"
    note = f"The client held {peak.client / 1e6:,.0f} MB. Variances are within {errors:.1f} errors"
    ours = f"{time.perf_counter() - began:.0f} s, {peak.workers / 1e6:,.0f} MB a worker"
    yield Row(work, "", ours, "", "", "2,000 MB", fit.converged and peak.workers < 2e9, note)
