"""Stan programs beside Stan's own NUTS, which stanli runs on the same densities."""

import json
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from costly import ESS, SEEDS
from hard_targets import quietly
from harness import Row, fresh, speedup, warm_cluster
from many_fits import ROWS, datasets
from posteriors import FOLDER
from scipy.stats import gmean

import tallgrass as tg

ROBUST = """
data { int N; vector[N] x, y; }
parameters { real a, b; real<lower=0> s; }
model { [a, b] ~ normal(0, 10); s ~ normal(0, 5); y ~ student_t(4, a + b * x, s); }
"""


def by_stan(program, data, seed):
    """Its gradients and seconds: the whole warm-up, and as much of its draws as the ESS takes."""
    import stanli

    began = time.perf_counter()
    fit = stanli.Model(program, data=data).sample(seed=seed, parallel_chains=2, save_warmup=True, refresh=0)
    seconds, steps = time.perf_counter() - began, fit["n_leapfrog__"].reshape(4, -1)
    warm, drawn = steps[:, :1000].sum(), steps[:, 1000:].sum()
    gradients = warm + drawn * ESS / find_least_ess(fit, 1000)
    return gradients, seconds * gradients / (warm + drawn)


def find_least_ess(fit, skipped=0):
    import arviz

    return np.nanmin([arviz.ess(fit.draws(name)[:, skipped:]) for name in fit.names])


def by_us(program, data, seed):
    """Also the worst mean's distance from its reference, in joint errors."""
    began = time.perf_counter()
    found = quietly(tg.Model.from_stan(program, data), ess=ESS, seed=seed)
    seconds, table, gaps = time.perf_counter() - began, found.summary(), []
    for name, known in json.loads(program.with_name("reference.json").read_text())["parameters"].items():
        base, _, index = name.rstrip("]").partition("[")
        own = table.loc[f"{base}[{int(index) - 1}]" if index else base]
        gaps.append(abs(own["mean"] - known["mean"]) / np.hypot(own["mcse_mean"], known["mcse_mean"]))
    return found.gradients, seconds, max(gaps) if found.converged else np.inf


def rows():
    programs, ours, theirs = sorted(FOLDER.glob("*/model.stan")), [], []
    by_us(programs[0], programs[0].with_name("data.json"), 0)
    for program in programs:
        given = program, program.with_name("data.json")
        ours.append([by_us(*given, seed) for seed in SEEDS])
        theirs.append([by_stan(*given, seed) for seed in SEEDS])
        print(program.parent.name, gmean(ours[-1]), gmean(theirs[-1]), flush=True)
    worst, (mine, peers) = (
        np.max(ours, axis=(0, 1))[2],
        (gmean(each, axis=1)[:, :2] for each in (ours, theirs)),
    )
    ratios, work = gmean(peers / mine), f"ESS of 1,000 on {len(programs)} Stan programs, geometric mean"
    counts = (f"{gmean(each[:, 0]):,.0f}" for each in (mine, peers))
    note = f"The worst mean is {worst:.1f} errors from its reference"
    yield Row(
        f"{work}: gradients",
        "Stan's NUTS",
        *counts,
        f"{ratios[0]:.1f}x fewer",
        "10x",
        ratios[0] >= 10 and worst < 4.5,
        note,
    )
    gains = peers[:, 1] / mine[:, 1]
    note = f"Faster on {np.sum(gains > 1)}; from {gains.min():.2f}x to {gains.max():.1f}x"
    yield speedup(f"{work}: time", "Stan's NUTS", gmean(mine[:, 1]), gmean(peers[:, 1]), 2, note)


def loop_of_stan(given):
    import stanli

    mir, began = stanli.stan_to_mir(ROBUST), time.perf_counter()
    fits = [
        stanli.Model(mir=mir, data=each | {"N": ROWS}).sample(samples=150, parallel_chains=1, refresh=0)
        for each in given
    ]
    return time.perf_counter() - began, np.median([find_least_ess(each) for each in fits[:40]])


def fit_rows(count=2000):
    """Stan has its default warm-up, and four chains of 150 draws."""
    given = datasets([ROWS] * count)
    with warm_cluster(), warnings.catch_warnings(action="ignore", category=tg.ConvergenceWarning):
        began = time.perf_counter()
        fits = tg.sample_each(ROBUST, given, out=fresh("stan"))
        seconds = time.perf_counter() - began
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        times, reached = zip(*pool.map(loop_of_stan, [given[::2], given[1::2]]), strict=True)
    note = (
        f"{fits.converged.mean():.1%} converge. Median least ESS {np.median(fits.ess_bulk.min(axis=1)):.0f}; "
    )
    note += f"the other's {np.mean(reached):.0f}"
    work = f"{count:,} robust regressions of {ROWS} rows in Stan, to an ESS of 400"
    yield speedup(work, "Stan's NUTS in a loop in each of two processes", seconds, max(times), 1, note)
