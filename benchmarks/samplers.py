"""Real posteriors, black boxes, a very large run, tall likelihoods, and the honesty of the errors."""

import math
import time

import numpy as np
from harness import Row, fresh, peak_memory, timed, warm_cluster
from long_chains import PEERS, seconds_to
from peer_samplers import least_ess, measure
from posteriors import FOLDER, misfit, posterior

import tallgrass as tg

ESS = 100_000


def names():
    return sorted(path.parent.name for path in FOLDER.glob("*/reference.json"))


def our_ess(samples):
    return min(samples.ess_bulk.min(), samples.ess_tail.min())


def accuracy_rows():
    with warm_cluster():
        runs = []
        for name in names():
            model, report = posterior(name)
            samples = tg.sample(model, out=fresh("posterior"))
            runs.append((samples.converged, *misfit(name, samples, report)))
    converged, means, sds = np.array(runs).T
    ours = (
        f"{converged.sum():.0f} converged; worst mean {means.max():.1f} errors off, worst sd {sds.max():.1%}"
    )
    met = converged.all() and means.max() < 4 and sds.max() < 0.05
    yield Row(
        f"{len(runs)} posteriors, all defaults", "posteriordb's reference", ours, "", "", "4 errors, 5%", met
    )


def coverage_rows():
    def skewed(g):
        return (2 * np.log(g) - g).sum(axis=1)

    gammas = tg.Model(skewed, {"g": tg.positive(4)}, lambda g: 2 / g - 1)
    covered = []
    for seed in range(200):
        samples = tg.sample(gammas, 64, 100, ("hmc", "metropolis", "slice")[seed % 3], seed=seed)
        covered.extend(np.abs(samples.mean - 3) < 1.96 * samples.mcse_mean)
    share = np.mean(covered)
    yield Row(
        "mean ± 1.96 MCSE, 200 seeds, three kernels",
        "the truth",
        f"covers {share:.1%}",
        "",
        "",
        "92 to 98%",
        0.92 <= share <= 0.98,
    )


def posterior_rows():
    with warm_cluster() as client:
        client.run(lambda: __import__("jax").devices() and None)
        ours = {name: until_enough(posterior(name)[0]) for name in names()}
    ratios = []
    for name, seconds in ours.items():
        theirs = {peer: seconds_to(ESS, peer, name) for peer in PEERS}
        best = min(theirs, key=theirs.get)
        ratios.append(theirs[best] / seconds)
        note = "; ".join(f"{peer} {each:.0f} s" for peer, each in theirs.items() if peer != best)
        figures = f"{seconds:.1f} s", f"{theirs[best]:.1f} s", f"{ratios[-1]:.1f}x as fast"
        yield Row(
            f"ESS of 100,000, {name.partition('-')[2].replace('_', ' ')}",
            best,
            *figures,
            "0.67x",
            ratios[-1] >= 1 / 1.5,
            note,
        )
    mean = np.exp(np.mean(np.log(ratios)))
    yield Row(
        f"ESS of 100,000, geometric mean of these {len(ratios)}",
        "the best on each",
        "",
        "",
        f"{mean:.1f}x as fast",
        "5x",
        mean >= 5,
    )


def until_enough(model):
    """The seconds to the wanted ESS, by extending one stored run."""
    began, out, draws = time.perf_counter(), fresh("posterior"), 250
    while (ess := our_ess(tg.sample(model, draws=draws, out=out))) < ESS:
        draws = math.ceil(1.05 * draws * ESS / ess)
    return time.perf_counter() - began


def black_box_rows(size=10):
    import emcee

    axes = np.linalg.qr(np.random.default_rng(0).standard_normal((size, size)))[0] * np.geomspace(
        1, 0.1, size
    )

    def logp(x):
        return -3 * np.log1p((x @ axes) ** 2 / 5).sum(axis=-1)

    def ensemble():
        sampler = emcee.EnsembleSampler(256, size, logp, vectorize=True)
        sampler.run_mcmc(np.random.default_rng(0).standard_normal((256, size)), 20_000)
        return sampler.get_chain(discard=2000, thin=25).swapaxes(0, 1)

    with warm_cluster():
        [(seconds, samples)] = timed(lambda: tg.sample(tg.Model(logp, size), out=fresh("box")), repeats=3)
    [(their_seconds, draws)] = timed(ensemble, repeats=1)
    # emcee ran on one core, so it is credited with twice its rate.
    yield rates(
        "no gradient, 10 correlated Student t",
        "emcee",
        our_ess(samples) / seconds,
        2 * least_ess(draws) / their_seconds,
        5,
    )


def large_run_rows():
    model = tg.Model(lambda x: -(x**2).sum(axis=1) / 2, 100, lambda x: -x)
    with warm_cluster(memory="1GB") as client, peak_memory(client) as peak:
        [(seconds, samples)] = timed(lambda: tg.sample(model, 16_384, 1000, out=fresh("large")), repeats=1)
    ours = f"workers {peak.workers / 1e6:.0f} MB, client {peak.client / 1e6:.0f} MB"
    met = samples.converged and peak.workers < 1e9 and peak.client < 500e6
    yield Row(
        "16,384 chains x 1,000 draws x 100 (13 GB)",
        "",
        ours,
        "",
        "",
        "1 GB, 500 MB",
        met,
        f"{seconds:.0f} s with the summary",
    )


def glm_rows(count=2_000_000, width=20):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((count, width))
    y = (x @ np.linspace(-0.5, 0.5, width) + rng.logistic(size=count) > 0) * 1.0
    folder = fresh("glm")
    folder.mkdir(parents=True)
    np.save(folder / "x.npy", x)
    np.save(folder / "y.npy", y)
    with warm_cluster():
        [(seconds, samples)] = timed(
            lambda: tg.sample_glm(folder / "x.npy", folder / "y.npy", out=fresh("glm")), repeats=1
        )

    def nuts():
        import jax
        from numpyro.infer import MCMC, NUTS

        def potential(x, y):
            return lambda b: (jax.nn.softplus(eta := x @ b[1:] + b[0]) - y * eta).sum() + b @ b / 12.5

        data = (jax.numpy.asarray(np.load(folder / name)) for name in ("x.npy", "y.npy"))
        # It is given the answer's mean and scales, which spares it nearly all of its warm-up.
        kernel = NUTS(potential_fn=potential(*data), inverse_mass_matrix=scales**2, adapt_mass_matrix=False)
        mcmc = MCMC(kernel, num_warmup=30, num_samples=120, progress_bar=False)
        mcmc.run(jax.random.key(0), init_params=start)
        return np.asarray(mcmc.get_samples(group_by_chain=True))

    start, scales = samples.mean, samples.sd
    peer = measure(nuts, 300)
    yield rates(
        "`sample_glm`, logistic, 2,000,000 x 20",
        "NumPyro NUTS, started at the answer",
        our_ess(samples) / seconds,
        peer.rate,
        10,
    )


def rates(work, peer, ours, theirs, target):
    figures = f"{ours:,.1f}", f"{theirs:,.1f}", f"{ours / theirs:.1f}x"
    return Row(f"least ESS per second, {work}", peer, *figures, f"{target}x", ours >= target * theirs)
