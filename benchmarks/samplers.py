"""Real posteriors, black boxes, a very large run, tall likelihoods, and the honesty of the errors."""

from functools import partial

import numpy as np
from costly import costs, nutpie_fits, our_fits
from hard_targets import mean_of_tau, quietly
from harness import Row, apart, fresh, peak_memory, timed, warm_cluster
from peer_samplers import least_ess, measure
from posteriors import FOLDER, misfit, posterior
from posteriors_in_pymc import in_pymc
from scipy.stats import gmean

import tallgrass as tg
from tallgrass.demo import schools

ESS = 100_000


def names():
    return sorted(path.parent.name for path in FOLDER.glob("*/reference.json"))


def our_ess(samples):
    return min(samples.ess_bulk.min(), samples.ess_tail.min())


def accuracy_rows(work="`ess=1000`", ess=1000, most=0.15):
    runs = []
    for name in names():
        model, report = posterior(name)
        samples = quietly(model, ess=ess)
        runs.append((samples.converged, *misfit(name, samples, report)))
    converged, means, sds = np.array(runs).T
    ours = (
        f"{converged.sum():.0f} converged; worst mean {means.max():.1f} errors off, worst sd {sds.max():.1%}"
    )
    met = converged.all() and means.max() < 4 and sds.max() < most
    yield Row(
        f"{len(runs)} posteriors, {work}",
        "posteriordb's reference",
        ours,
        "",
        "",
        f"4 errors, {most:.0%}",
        met,
    )


def default_rows():
    return accuracy_rows("all defaults", None, 0.05)


def coverage_rows():
    gammas = tg.Model(lambda g: (2 * np.log(g) - g).sum(axis=1), {"g": tg.positive(4)}, lambda g: 2 / g - 1)
    tau = mean_of_tau(schools.EFFECTS, schools.ERRORS)
    cases = {
        "four gammas": (gammas, "auto", slice(4), 3),
        "the same without a gradient": (gammas, "metropolis", slice(4), 3),
        "tau of the eight schools": (schools.model, "auto", slice(1, 2), tau),
    }
    for name, (model, kernel, scalars, exact) in cases.items():
        runs = [quietly(model, kernel=kernel, seed=seed) for seed in range(200)]
        share = np.mean([(np.abs(run.mean - exact) < 1.96 * run.mcse_mean)[scalars] for run in runs])
        flagged = np.mean([not run.converged for run in runs])
        yield Row(
            f"mean ± 1.96 MCSE with `ess=1000`, 200 seeds, {name}",
            "the truth",
            f"covers {share:.1%}; {flagged:.1%} flagged",
            "",
            "",
            "92 to 98%; under 5%",
            0.92 <= share <= 0.98 and flagged < 0.05,
        )


def in_jax(name):
    return posterior(name)[0]


def posterior_rows():
    ratios = []
    for name in names():
        ours = apart(our_fits, partial(in_jax, name), ESS)
        metrics = apart(nutpie_fits, partial(in_pymc, name), ESS)
        mine, theirs = costs(ours)[1:], np.min([costs(fits)[1:] for fits in metrics.values()], axis=0)
        ratios.append(theirs / mine)
        yield Row(
            f"ESS of 100,000, {name.partition('-')[2].replace('_', ' ')}",
            "nutpie",
            f"{mine[0]:.1f} s",
            f"{theirs[0]:.1f} s",
            f"{ratios[-1][0]:.1f}x as fast",
            "converges",
            all(fit.converged for fit in ours),
            f"without compiling, {mine[1]:.1f} s and {theirs[1]:.1f} s",
        )
    for work, mean in zip(("with", "without"), gmean(ratios), strict=True):
        yield Row(
            f"ESS of 100,000, geometric mean, {work} compiling",
            "nutpie",
            "",
            "",
            f"{mean:.1f}x as fast",
            "5x",
            mean >= 5,
        )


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
