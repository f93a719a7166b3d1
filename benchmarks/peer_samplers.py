"""Other samplers on a JAX density of one flat vector, each in a fresh process with a time limit.

Their time covers compilation, warm-up and sampling, but neither imports nor diagnostics.
"""

import multiprocessing
import time
from typing import NamedTuple

import cloudpickle
import numpy as np


class Measured(NamedTuple):
    seconds: float
    ess: float

    @property
    def rate(self):
        return self.ess / self.seconds


def least_ess(draws):
    """The least bulk or tail ESS, by ArviZ, of (chains, draws, scalars)."""
    import arviz

    scalars = np.moveaxis(np.asarray(draws), 2, 0)
    # Ranking millions of draws is slow, and chains are exchangeable: some of them stand for all.
    chains = max(4, min(len(draws), 200_000 // draws.shape[1]))
    each = [arviz.ess(scalar[:chains], method=method) for scalar in scalars for method in ("bulk", "tail")]
    return float(np.min(each)) * len(draws) / min(chains, len(draws))


def numpyro_nuts(logp, size, chains, warmup, draws):
    import jax
    from numpyro.infer import MCMC, NUTS

    mcmc = MCMC(
        NUTS(potential_fn=lambda x: -logp(x)),
        num_warmup=warmup,
        num_samples=draws,
        num_chains=chains,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0), init_params=_starts(chains, size))
    return np.asarray(mcmc.get_samples(group_by_chain=True))


def blackjax_chees(logp, size, chains, warmup, draws):
    import blackjax
    import jax
    import optax

    adaptation = blackjax.chees_adaptation(logp, chains, adaptation_info_fn=lambda *_: None)
    (states, settings), _ = adaptation.run(
        jax.random.key(0), _starts(chains, size), 0.1, optax.adam(0.025, b1=0, b2=0.95), warmup
    )
    step = jax.vmap(blackjax.dynamic_hmc(logp, **settings).step)

    def advance(states, key):
        states, _ = step(jax.random.split(key, chains), states)
        return states, states.position

    _, positions = jax.lax.scan(advance, states, jax.random.split(jax.random.key(1), draws))
    return np.asarray(positions).swapaxes(0, 1)


def measure(sampler, limit):
    """The time and ESS of `sampler()`, or None if it has not finished after `limit` seconds."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_run, args=(cloudpickle.dumps(sampler), theirs))
    process.start()
    theirs.close()
    try:
        ours.recv()
        return Measured(ours.recv(), ours.recv()) if ours.poll(limit) else None
    finally:
        process.kill()
        process.join()


def _run(sampler, pipe):
    import blackjax  # noqa: F401
    import jax
    import numpyro.infer  # noqa: F401

    jax.config.update("jax_enable_x64", True)
    sampler = cloudpickle.loads(sampler)
    pipe.send("ready")
    began = time.perf_counter()
    draws = sampler()
    pipe.send(time.perf_counter() - began)
    pipe.send(least_ess(draws))


def _starts(chains, size):
    return np.random.default_rng(0).uniform(-2, 2, (chains, size))
