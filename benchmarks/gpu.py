"""`device="cuda"` beside NumPyro's NUTS on the same card, both in float64 and with their compiling."""

import sys
import time
import warnings
from functools import partial

import numpy as np
from harness import Row, apart

import tallgrass as tg


def logistic(rows, width):
    import numpyro
    import numpyro.distributions as dist

    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, width)) + 0.5 * rng.normal(size=(rows, 1))
    y = x @ rng.normal(0, width**-0.5, width) > rng.logistic(size=rows)

    def model(x, y):
        beta = numpyro.sample("beta", dist.Normal().expand([width]))
        numpyro.sample("y", dist.Bernoulli(logits=x @ beta), obs=y)

    return model, (x, y.astype(int))


def item_response(people, items):
    import numpyro
    import numpyro.distributions as dist

    rng = np.random.default_rng(0)
    logits = rng.lognormal(0, 0.3, items) * (rng.normal(size=(people, 1)) - rng.normal(size=items))
    y = logits > rng.logistic(size=logits.shape)

    def model(y):
        ability = numpyro.sample("ability", dist.Normal().expand([people, 1]))
        slope = numpyro.sample("slope", dist.LogNormal(0, 0.5).expand([items]))
        difficulty = numpyro.sample("difficulty", dist.Normal(0, 2).expand([items]))
        numpyro.sample("y", dist.Bernoulli(logits=slope * (ability - difficulty)), obs=y)

    return model, (y.astype(int),)


def varying_intercepts(rows, groups):
    import numpyro
    import numpyro.distributions as dist

    rng = np.random.default_rng(0)
    group = rng.integers(groups, size=rows)
    y = rng.normal(size=groups)[group] + rng.normal(size=rows)

    def model(group, y):
        spread, noise = (numpyro.sample(name, dist.HalfNormal(2)) for name in ("spread", "noise"))
        intercept = numpyro.sample("intercept", dist.Normal(0, spread).expand([groups]))
        numpyro.sample("y", dist.Normal(intercept[group], noise), obs=y)

    return model, (group, y)


# Each with its chains, and the draws of each.
MODELS = {
    "logistic regression, 1,000 x 25": (partial(logistic, 1000, 25), 4096, 200),
    "logistic regression, 200,000 x 100": (partial(logistic, 200_000, 100), 64, 200),
    "item response, 1,000 people x 50 items": (partial(item_response, 1000, 50), 256, 200),
    "varying intercepts, 20,000 rows in 200 groups": (partial(varying_intercepts, 20_000, 200), 256, 200),
}
# In the order in which the models draw them.
NAMES = ("beta", "ability", "slope", "difficulty", "spread", "noise", "intercept")


def ours(make, chains, draws):
    """Seconds, the least ESS, and each scalar's mean with its error."""
    model, data = make()
    began = time.perf_counter()
    with warnings.catch_warnings(action="error", category=tg.ConvergenceWarning):
        found = tg.sample(tg.Model.from_numpyro(model, *data), chains, draws, device="cuda")
    return time.perf_counter() - began, found.ess_bulk.min(), found.mean, found.mcse_mean


def numpyro_nuts(make, chains, draws):
    """With half of its usual warm-up. Its diagnostics are not timed."""
    import jax
    from numpyro.diagnostics import effective_sample_size
    from numpyro.infer import MCMC, NUTS

    jax.config.update("jax_enable_x64", True)
    model, data = make()
    began = time.perf_counter()
    options = {"num_chains": chains, "chain_method": "vectorized", "progress_bar": False}
    mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=draws, **options)
    mcmc.run(jax.random.key(0), *data)
    found = jax.device_get(mcmc.get_samples(group_by_chain=True))
    seconds = time.perf_counter() - began
    names = [name for name in NAMES if name in found]
    values = np.concatenate([found[name].reshape(chains, draws, -1) for name in names], axis=2)
    ess = effective_sample_size(values)
    return seconds, ess.min(), values.mean(axis=(0, 1)), values.std(axis=(0, 1)) / ess**0.5


def name_card():
    import jax

    return jax.devices()[0].device_kind if jax.default_backend() == "gpu" else None


def rows():
    if (card := apart(name_card)) is None:
        print("Left out: it needs an NVIDIA GPU and JAX's CUDA build.")
        sys.exit()
    for name, (make, chains, draws) in MODELS.items():
        mine, theirs = (apart(fit, make, chains, draws) for fit in (ours, numpyro_nuts))
        gap = np.max(np.abs(mine[2] - theirs[2]) / np.hypot(mine[3], theirs[3]))
        yield Row(
            f"Least ESS a second on a GPU, {name}, {chains:,} chains of {draws}",
            "NumPyro's NUTS",
            *(f"{ess / seconds:,.0f} ({seconds:.0f} s)" for seconds, ess, _, _ in (mine, theirs)),
            f"{mine[1] / mine[0] / (theirs[1] / theirs[0]):.1f}x",
            "",
            gap < 4.5,
            f"{card}. The worst of {len(mine[2]):,} means differs by {gap:.1f} errors",
        )
