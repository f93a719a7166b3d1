"""One model over many data sets. The peers fit some of them, and their time is scaled up to all."""

import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
from harness import Row, fresh, made, overhead, peak_memory, speedup, warm_cluster

import tallgrass as tg

FITS, ROWS = 10_000, 60


def robust(x, y):
    import numpyro
    from numpyro.distributions import HalfNormal, Normal, StudentT

    a, b = numpyro.sample("a", Normal(0, 10)), numpyro.sample("b", Normal(0, 10))
    numpyro.sample("y", StudentT(4, a + b * x, numpyro.sample("s", HalfNormal(5))), obs=y)


def datasets(sizes):
    rng = np.random.default_rng(0)
    lines = ((rng.normal(size=rows), *rng.normal(0, (3, 1, 0.5))) for rows in sizes)
    return [{"x": x, "y": a + b * x + np.exp(s) * rng.standard_t(4, len(x))} for x, a, b, s in lines]


def ours(sizes):
    given, began = datasets(sizes), time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=tg.ConvergenceWarning):
        fits = tg.sample_each(robust, given, out=fresh("fits"))
    return time.perf_counter() - began, fits.converged.mean(), np.median(fits.ess_bulk.min(axis=1))


def nutpie_loop(count, cores):
    """The seconds to compile, those of a fit, and the median least ESS."""
    import nutpie
    import pymc as pm

    given, began = datasets([ROWS] * count), time.perf_counter()
    with pm.Model() as model:
        line = pm.Normal("a", 0, 10) + pm.Normal("b", 0, 10) * pm.Data("x", given[0]["x"])
        pm.StudentT("seen", nu=4, mu=line, sigma=pm.HalfNormal("s", 5), observed=pm.Data("y", given[0]["y"]))
    compiled = nutpie.compile_pymc_model(model)
    ready, options = (
        time.perf_counter(),
        {"chains": 4, "draws": 150, "save_warmup": False, "progress_bar": False},
    )
    traces = [nutpie.sample(compiled.with_data(**each), cores=cores, **options) for each in given]
    seconds = (time.perf_counter() - ready) / count
    return ready - began, seconds, median_ess([[each.posterior[name] for name in "abs"] for each in traces])


def numpyro_under_vmap(count):
    import jax
    from numpyro.infer import MCMC, NUTS

    jax.config.update("jax_enable_x64", True)

    def chain(key, data):
        mcmc = MCMC(NUTS(robust), num_warmup=150, num_samples=150, progress_bar=False)
        mcmc.run(key, **data)
        return jax.numpy.stack([mcmc.get_samples()[name] for name in "abs"])

    given = jax.tree.map(lambda *each: np.array(each), *datasets([ROWS] * count))
    keys, began = jax.random.split(jax.random.key(0), (count, 4)), time.perf_counter()
    compiled = jax.jit(jax.vmap(jax.vmap(chain, (0, None), 1))).lower(keys, given).compile()
    ready, draws = time.perf_counter(), np.asarray(compiled(keys, given))
    return ready - began, (time.perf_counter() - ready) / count, median_ess(draws)


def median_ess(fits):
    import arviz

    return np.median([min(arviz.ess(np.asarray(each)) for each in fit) for fit in fits[:40]])


def in_new_processes(function, *calls):
    with ProcessPoolExecutor(len(calls), multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(function, *zip(*calls, strict=True)))


def rows():
    ((seconds, converged, ess),) = in_new_processes(ours, [[ROWS] * FITS])
    peers = [
        ("nutpie in a loop, with two cores", nutpie_loop, [(200, 2)], 10),
        ("nutpie in a loop in each of two processes", nutpie_loop, [(200, 1)] * 2, None),
        ("NumPyro's NUTS under vmap, in each of two processes", numpyro_under_vmap, [(128,)] * 2, 3),
    ]
    for peer, function, calls, target in peers:
        compiling, each, their_ess = np.mean(in_new_processes(function, *calls), axis=0)
        note = (
            f"{converged:.1%} converge. Median least ESS {ess:.0f}; the other's {their_ess:.0f}, and its "
            f"time is from {calls[0][0] * len(calls)} fits"
        )
        work = f"{FITS:,} robust regressions of {ROWS} rows to an ESS of 400, with compiling"
        yield speedup(work, peer, seconds, compiling + FITS * each / len(calls), target, note)


def size_rows():
    sizes = np.geomspace(5, 5000, 5000).round().astype(int)
    ((unequal, converged, _),) = in_new_processes(ours, [np.random.default_rng(0).permutation(sizes)])
    ((equal, *_),) = in_new_processes(ours, [[round(sizes.mean())] * len(sizes)])
    work = f"{len(sizes):,} such regressions of 5 to 5,000 rows, with compiling"
    yield overhead(
        work, f"As many of {sizes.mean():.0f} rows each", unequal, equal, 2, f"{converged:.1%} converge"
    )


def accuracy_rows():
    from mcmc.families import counts, errors, exact_counts, exact_normal, normal_model, simulate_normal

    rng = np.random.default_rng(0)
    sizes = np.geomspace(3, 120, FITS).astype(int)
    normal = [simulate_normal(rng, rows)[1] for rows in sizes]
    poisson = [{"y": rng.poisson(rng.gamma(2), rows)} for rows in sizes]
    for name, model, given, exact in (
        ("a normal's mean and variance", normal_model(), normal, exact_normal),
        ("a Poisson rate", counts, poisson, lambda y: [exact_counts(y).mean()]),
    ):
        with warnings.catch_warnings(action="ignore", category=tg.ConvergenceWarning):
            fits = tg.sample_each(model, given)
        z, converged = errors(fits, [exact(**each) for each in given]), fits.converged.mean()
        means, sds = (
            ", ".join(f"{each:.2f}" for each in figures) for figures in (z.mean(axis=0), z.std(axis=0))
        )
        met = (
            converged >= 0.99
            and np.abs(z.mean(axis=0)).max() < 0.1
            and np.abs(z.std(axis=0) - 1).max() < 0.05
        )
        note = f"{converged:.2%} converge. {np.mean(np.abs(z) > 1.96):.1%} of the errors are beyond 1.96"
        work = f"Errors of the means over their MCSE, in {FITS:,} fits of {name} to 3 to 120 rows"
        yield Row(
            work,
            "The exact posteriors",
            f"mean {means}; sd {sds}",
            "",
            "",
            "0 and 1; 99% converge",
            met,
            note,
        )


def large_rows():
    count = 100_000

    def write(path):
        given = datasets(np.random.default_rng(0).integers(5, 60, count))
        columns = {name: np.concatenate([each[name] for each in given]) for name in "xy"}
        frame = pd.DataFrame(columns).assign(
            unit=np.repeat(np.arange(count), [len(each["x"]) for each in given])
        )
        frame.sample(frac=1, random_state=0).to_parquet(path, row_group_size=500_000)

    source, out = made("many-groups.parquet", write), fresh("groups")
    with warm_cluster() as client, peak_memory(client) as peak, warnings.catch_warnings(action="ignore"):
        fits = tg.sample_each(robust, source, by="unit", out=out)
    files = sum(each.is_file() for each in out.rglob("*"))
    note = f"{peak.client / 1e6:.0f} MB in the client. {fits.converged.mean():.2%} converge"
    yield Row(
        f"{count:,} such regressions, the groups of an unsorted table, with their draws",
        "",
        f"{peak.workers / 1e6:.0f} MB a worker, {files:,} files",
        "",
        "",
        "1 GB, 10,000 files",
        peak.workers < 1e9 and files < 10_000,
        note,
    )
