"""A least bulk ESS of 1,000 on posteriors of realistic cost, beside nutpie, and a black box beside emcee."""

import time
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from costly_models import MODELS, lotka_volterra_box, read
from hard_targets import quietly
from harness import Row, apart
from scipy.stats import gmean

import tallgrass as tg

ESS, SEEDS = 1000, (1, 2, 3)


class Fit(NamedTuple):
    """`seconds` leaves out `compiling`. `mean` and `error` are of each scalar, as declared."""

    gradients: float
    seconds: float
    compiling: float
    mean: np.ndarray
    error: np.ndarray
    converged: bool


def nutpie_fits(make, ess=ESS, seeds=SEEDS, draws=1000, both=True):
    """For each metric, a fit for each seed: its whole warm-up, and as much of its draws as the ESS takes."""
    import arviz
    import nutpie

    model, began = make(), time.perf_counter()
    compiled = nutpie.compile_pymc_model(model)
    compiling, names = time.perf_counter() - began, [each.name for each in model.free_RVs]

    rates = []

    def fit(low_rank, seed, limit=None):
        options = {"chains": 4, "cores": 2, "progress_bar": False, "low_rank_modified_mass_matrix": low_rank}
        began = time.perf_counter()
        sampler = nutpie.sample(compiled, draws=draws, seed=seed, blocking=False, **options)
        try:
            found = sampler.wait(timeout=limit)
        except TimeoutError:
            sampler.cancel()
            raise
        seconds = time.perf_counter() - began
        warm, drawn = (int(each["n_steps"].sum()) for each in (found.warmup_sample_stats, found.sample_stats))
        posterior = found.posterior[names]
        reached, mean, error = (
            np.concatenate([np.ravel(each[name]) for name in names])
            for each in (arviz.ess(posterior), posterior.mean(("chain", "draw")), arviz.mcse(posterior))
        )
        rates.append(reached.min() / seconds)
        gradients = warm + drawn * ess / reached.min()
        return Fit(
            gradients, seconds * gradients / (warm + drawn), compiling, mean, error, reached.min() > 100
        )

    if not both:
        return {"diagonal": [fit(False, seed) for seed in seeds]}
    metrics = {"low rank": [fit(True, seed) for seed in seeds]}
    # After this long, the diagonal metric would lose even with an ESS of three times its draws.
    with suppress(TimeoutError):
        limit = 3 * 4 * draws / min(rates)
        metrics["diagonal"] = [fit(False, seed, limit) for seed in seeds]
    return metrics


def our_fits(make, ess=ESS, seeds=SEEDS):
    """A short run is made twice, and what the first time takes longer is compiling."""
    theirs, began = make(), time.perf_counter()
    model = theirs if isinstance(theirs, tg.Model) else tg.Model.from_pymc(theirs)
    quietly(model, ess=ess, max_draws=5)
    between = time.perf_counter()
    quietly(model, ess=ess, max_draws=5)
    compiling = max(2 * between - began - time.perf_counter(), 0)
    return [our_fit(model, ess, seed, compiling) for seed in seeds]


def our_fit(model, ess, seed, compiling):
    began = time.perf_counter()
    found = quietly(model, ess=ess, seed=seed)
    seconds = time.perf_counter() - began
    return Fit(found.gradients, seconds, compiling, found.mean, found.mcse_mean, found.converged)


def costs(fits):
    """Gradients, seconds with compiling, and seconds without: their geometric means over the seeds."""
    return gmean([(fit.gradients, fit.seconds + fit.compiling, fit.seconds) for fit in fits])


def compare(name):
    """Its row, and the peer's costs over ours."""
    ours, metrics = apart(our_fits, MODELS[name]), apart(nutpie_fits, MODELS[name])
    mine, theirs = costs(ours), np.min([costs(fits) for fits in metrics.values()], axis=0)
    sound = [fit for fits in metrics.values() for fit in fits if fit.converged]
    row = Row(
        f"ESS of 1,000, {name}: gradients; time with compiling; without",
        "nutpie",
        *(f"{each[0] / 1e3:,.0f} thousand; {each[1]:.1f}; {each[2]:.1f} seconds" for each in (mine, theirs)),
        "; ".join(f"{each:.1f}x" for each in theirs / mine),
        "no more gradients",
        mine[0] <= theirs[0],
        f"{sum(fit.converged for fit in ours)} of {len(ours)} converged; {agreement(name, ours, sound)}",
    )
    return row, theirs / mine


def everyday_rows():
    ratios = []
    for name in ("radon", "item response", "Gaussian process", "horseshoe"):
        row, ratio = compare(name)
        ratios.append(ratio)
        yield row
    means = gmean(ratios)
    yield Row(
        "geometric mean of these four",
        "nutpie",
        "",
        "",
        "; ".join(f"{each:.1f}x" for each in means),
        "without compiling, 2x and none slower",
        means[2] >= 2 and np.min(ratios, axis=0)[2] >= 1,
    )


def rows():
    for name in ("stochastic volatility", "Lotka-Volterra"):
        yield compare(name)[0]


def centred_rows(most=430_000):
    """A funnel of too many unknowns for scaling moves, on which nutpie doesn't converge either."""
    fits = our_fits(MODELS["centred radon"])
    gradients, converged = costs(fits)[0], sum(fit.converged for fit in fits)
    yield Row(
        "ESS of 1,000, centred radon",
        "",
        f"{converged} of {len(fits)} converged, in {gradients / 1e3:,.0f} thousand gradients",
        "",
        "",
        f"converges, or is flagged within {most // 1000} thousand",
        all(fit.converged or fit.gradients < most for fit in fits),
    )


def fixed_cost_rows():
    model = tg.Model(lambda x: -x @ x / 2, 8, lambda x: -x, vectorized=False)
    gradients, _, seconds = costs([our_fit(model, ESS, seed, 0) for seed in range(6)][1:])
    work = "ESS of 1,000, a standard normal in 8 dimensions, as NumPy functions of one point"
    yield Row(work, "", f"{seconds:.2f} s", "", "", "0.5 s", seconds <= 0.5, f"{gradients:,.0f} gradients")


def agreement(name, ours, theirs):
    """The worst mean of the runs that converged, in joint standard errors."""
    if name == "Lotka-Volterra":
        known = read("lotka_volterra_reference").values()
        mean, error = (np.array([each[key] for each in known]) for key in ("mean", "sd"))
        error, source = error / 100, "the reference"
    elif theirs:
        mean, source = np.mean([fit.mean for fit in theirs], axis=0), f"{len(theirs)} of its runs"
        error = np.linalg.norm([fit.error for fit in theirs], axis=0) / len(theirs)
    else:
        return "none of its runs reached an ESS of 100"
    sound = [fit for fit in ours if fit.converged]
    return (
        f"worst of {len(mean)} means {worst_gap(sound, mean, error):.1f} errors from {source}"
        if sound
        else "flagged"
    )


def long_run_rows(name="stochastic volatility"):
    """Where the peer's usual run is too short to check the answer."""
    ours = apart(our_fits, MODELS[name])
    long = apart(nutpie_fits, MODELS[name], ESS, (1,), 10_000, False)["diagonal"]
    gap = worst_gap(ours, long[0].mean, long[0].error)
    yield Row(
        f"ESS of 1,000, {name}: the means",
        "nutpie, 4 chains of 10,000",
        f"worst of {len(long[0].mean)} in 3 runs {gap:.1f} errors off",
        "",
        "",
        "4.5 errors",
        gap < 4.5 and long[0].converged and all(fit.converged for fit in ours),
    )


def worst_gap(fits, mean, error):
    return max(np.max(np.abs(fit.mean - mean) / np.hypot(fit.error, error)) for fit in fits)


def black_box_rows(walkers=32, steps=4000):
    """emcee starts in a small ball at the answer, and its first tenth is its warm-up."""
    import emcee

    logp, known = lotka_volterra_box(), read("lotka_volterra_reference").values()
    params = {"theta": tg.positive(4), "z_init": tg.positive(2), "sigma": tg.positive(2)}
    ours = [our_fit(tg.Model(logp, params, vectorized=False), ESS, seed, 0) for seed in SEEDS]

    def calls_of_emcee(seed):
        np.random.seed(seed)
        start = np.log([each["mean"] for each in known]) + 0.01 * np.random.standard_normal((walkers, 8))
        sampler = emcee.EnsembleSampler(walkers, 8, lambda x: logp(*np.split(np.exp(x), [4, 6])) + x.sum())
        sampler.run_mcmc(start, steps)
        return walkers * steps / 10 + ESS * sampler.get_autocorr_time(discard=steps // 10, quiet=True).max()

    mine, theirs = costs(ours)[0], gmean([calls_of_emcee(seed) for seed in SEEDS])
    yield Row(
        "calls to an ESS of 1,000, Lotka-Volterra as a black box",
        "emcee, started at the answer",
        f"{mine:,.0f}",
        f"{theirs:,.0f}",
        f"{theirs / mine:.1f}x fewer",
        "no more",
        mine <= theirs and all(fit.converged for fit in ours),
        agreement("Lotka-Volterra", ours, []),
    )
