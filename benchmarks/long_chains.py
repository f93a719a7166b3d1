"""Other samplers at their best on the reference posteriors: one long chain on each core, with a full metric.

A sampler compiles and warms up, and gives a function that draws. Its time to a given ESS is that set-up, plus
the ESS over its measured rate.
"""

import importlib
import multiprocessing
import time

import numpy as np
from peer_samplers import least_ess
from posteriors import linear, posterior, read

CORES, WARMUP, DRAWS, LIMIT_SECONDS = 2, 500, 2000, 90


def flat_density(name):
    import jax.numpy as jnp

    from tallgrass.mcmc.space import Space

    model = posterior(name)[0]
    space = Space(model.params)

    def logp(x):
        values = space.arguments(space.constrain(jnp, x[:, None]))
        return (model.logp(*(each[0] for each in values)) + space.log_jacobian(jnp, x[:, None])).sum()

    return logp, jnp.full(space.size, 0.1)


def numpyro_nuts(name, seed):
    import jax
    from numpyro.infer import NUTS

    logp, start = flat_density(name)
    kernel = NUTS(potential_fn=lambda x: -logp(x), dense_mass=True)
    state = kernel.init(jax.random.key(seed), WARMUP, start)

    @jax.jit
    def walk(state):
        return jax.lax.scan(
            lambda state, _: (new := kernel.sample(state, (), {}), new.z), state, length=WARMUP
        )

    state = jax.block_until_ready(walk(state))[0]

    def draw(state=state):
        pieces = []
        for _ in range(DRAWS // WARMUP):
            state, piece = walk(state)
            pieces.append(piece)
        return np.concatenate(pieces), 0

    return draw


def blackjax_nuts(name, seed):
    import blackjax
    import jax

    logp, start = flat_density(name)
    adaptation = blackjax.window_adaptation(blackjax.nuts, logp, is_mass_matrix_diagonal=False)
    (state, settings), _ = adaptation.run(jax.random.key(seed), start, WARMUP)
    step, keys = blackjax.nuts(logp, **settings).step, jax.random.split(jax.random.key(seed + 9), DRAWS)
    walk = jax.jit(
        lambda state: jax.lax.scan(lambda state, key: (new := step(key, state)[0], new.position), state, keys)
    )
    compiled = walk.lower(jax.block_until_ready(state)).compile()
    return lambda: (np.asarray(compiled(state)[1]), 0)


def nutpie_nuts(name, seed):
    import nutpie

    model = in_pymc(name)
    compiled = nutpie.compile_pymc_model(model)

    def draw():
        options = {"chains": 1, "seed": seed, "progress_bar": False, "low_rank_modified_mass_matrix": True}
        found = nutpie.sample(compiled, draws=DRAWS, tune=WARMUP, **options)
        warm, steps = (
            int(group["n_steps"].sum()) for group in (found.warmup_sample_stats, found.sample_stats)
        )
        columns = [found.posterior[each.name].values.reshape(DRAWS, -1) for each in model.free_RVs]
        return np.hstack(columns), warm / (warm + steps)

    return draw


def in_pymc(name):
    import pymc as pm
    import pytensor
    import pytensor.tensor as pt

    d, fit = read(name), linear(name)
    with pm.Model() as model:
        if fit is not None:
            both = pt.concatenate([pm.Flat("beta", shape=len(fit.names)), [sigma := pm.HalfFlat("sigma")]])
            for law, *numbers in set(fit.priors) - {("flat",)}:
                at = [at for at, each in enumerate(fit.priors) if each == (law, *numbers)]
                given = (
                    pm.Normal.dist(*numbers)
                    if law == "normal"
                    else pm.StudentT.dist(numbers[0], mu=numbers[1], sigma=numbers[2])
                )
                pm.Potential(f"prior{at[0]}", pm.logp(given, both[at]))
            pm.Normal("y", pt.dot(fit.x.astype(float), model["beta"]), sigma, observed=fit.y)
        elif "schools" in name:
            effects = pm.Normal("mu", 0, 5) + pm.HalfCauchy("tau", 5) * pm.Normal("z", shape=8)
            pm.Normal("y", effects, d["sigma"], observed=d["y"])
        elif "arma" in name:
            mu, phi, theta = pm.Normal("mu", 0, 10), pm.Normal("phi", 0, 2), pm.Normal("theta", 0, 2)
            shocks = d["y"] - mu - phi * pt.concatenate([[mu], d["y"][:-1]])
            errors = pytensor.scan(
                lambda shock, error, theta: shock - theta * error, shocks, pt.zeros(()), theta
            )[0]
            pm.Potential("y", pm.logp(pm.Normal.dist(0, pm.HalfCauchy("sigma", 2.5)), errors))
        elif "garch" in name:
            mu, alpha0, alpha1 = pm.Flat("mu"), pm.HalfFlat("alpha0"), pm.Uniform("alpha1")
            beta1, first = (1 - alpha1) * pm.Uniform("share"), pt.as_tensor(np.float64(d["sigma1"] ** 2))
            news = alpha0 + alpha1 * (d["y"][:-1] - mu) ** 2
            later = pytensor.scan(lambda new, variance, beta1: new + beta1 * variance, news, first, beta1)[0]
            pm.Normal("y", mu, pt.sqrt(pt.concatenate([[first], later])), observed=d["y"])
            pm.Potential("jacobian", pt.log1p(-alpha1))
        elif "mix" in name:
            mu = pm.Normal(
                "mu", 0, 2, shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1]
            )
            theta, sigma = pm.Beta("theta", 5, 5), pm.HalfNormal("sigma", 2, shape=2)
            pm.NormalMixture("y", [theta, 1 - theta], mu, sigma=sigma, observed=d["y"])
        else:
            rho, alpha = pm.Gamma("rho", 25, 4), pm.HalfNormal("alpha", 2)
            kernel = alpha**2 * pt.exp(-((d["x"][:, None] - d["x"]) ** 2) / (2 * rho**2)) + 1e-10 * np.eye(11)
            pm.Poisson("k", pt.exp(pt.linalg.cholesky(kernel) @ pm.Normal("z", shape=11)), observed=d["k"])
    return model


PEERS = {"nutpie": nutpie_nuts, "NumPyro": numpyro_nuts, "BlackJAX": blackjax_nuts}


def seconds_to(ess, peer, name):
    """Infinite if the peer has not drawn within the limit, or its chains disagree."""
    with multiprocessing.get_context("spawn").Pool(CORES) as pool:
        try:
            runs = pool.starmap_async(_timed, [(peer, name, seed) for seed in range(CORES)]).get(
                LIMIT_SECONDS
            )
        except multiprocessing.TimeoutError:
            return np.inf
    setups, seconds, draws = map(np.array, zip(*runs, strict=True))
    return setups.mean() + seconds.mean() * ess / least_ess(draws)


def _timed(peer, name, seed):
    import jax

    jax.config.update("jax_enable_x64", True)
    importlib.import_module({"nutpie": "pymc", "NumPyro": "numpyro.infer", "BlackJAX": "blackjax"}[peer])
    began = time.perf_counter()
    draw = PEERS[peer](name, seed + 1)
    ready = time.perf_counter()
    draws, warm_share = draw()
    seconds = time.perf_counter() - ready
    return ready - began + warm_share * seconds, (1 - warm_share) * seconds, draws
