"""4,096 chains, beside NumPyro's NUTS and BlackJAX's ChEES with as many."""

from functools import partial

import numpy as np
from harness import Row, fresh, timed, warm_cluster
from peer_samplers import Measured, blackjax_chees, measure, numpyro_nuts

import tallgrass as tg
from tallgrass.demo import schools

CHAINS, WARMUP, DRAWS, LIMIT_SECONDS = 4096, 300, 500, 120
PEERS = {"NumPyro NUTS": numpyro_nuts, "BlackJAX ChEES": blackjax_chees}

AXES = np.linalg.qr(np.random.default_rng(0).standard_normal((50, 50)))[0]
PRECISION = (AXES / np.geomspace(1, 1e4, 50)) @ AXES.T


def flat_schools(x):
    import jax.numpy as jnp

    mu, tau, z = x[0], jnp.exp(x[1]), x[2:]
    misfit = (schools.EFFECTS - mu - tau * z) / schools.ERRORS
    return -(misfit**2 + z**2).sum() / 2 - mu**2 / 50 - jnp.log1p(tau**2 / 25) + x[1]


def gaussian(x):
    return -((x @ PRECISION) * x).sum(axis=-1) / 2


def rows():
    normal = tg.Model(lambda x: -((x @ PRECISION) * x).sum(axis=-1) / 2, 50, lambda x: -x @ PRECISION)
    yield compared("eight schools", schools.model, flat_schools, 10)
    yield compared("a 50-dimensional Gaussian of condition 1e4", normal, gaussian, 50)


def compared(name, model, flat_logp, size):
    with warm_cluster():
        [(seconds, samples)] = timed(lambda: tg.sample(model, CHAINS, DRAWS, out=fresh("chains")), repeats=3)
    ours = Measured(seconds, min(samples.ess_bulk.min(), samples.ess_tail.min()))
    theirs = {
        peer: measure(partial(sampler, flat_logp, size, CHAINS, WARMUP, DRAWS), LIMIT_SECONDS)
        for peer, sampler in PEERS.items()
    }
    note = "; ".join(
        f"{peer} {f'{found.seconds:.0f} s' if found else f'unfinished at {LIMIT_SECONDS} s'}"
        for peer, found in theirs.items()
    )
    # If none finished, take every draw as independent and the limit as the time.
    finished = {peer: found for peer, found in theirs.items() if found}
    finished = finished or {"the most that either could give": Measured(LIMIT_SECONDS, CHAINS * DRAWS)}
    peer = max(finished, key=lambda peer: finished[peer].rate)
    ratio = ours.rate / finished[peer].rate
    return Row(
        f"least ESS per second, {CHAINS:,} chains, {name}",
        peer,
        f"{ours.rate:,.0f}",
        f"{finished[peer].rate:,.0f}",
        f"{ratio:.1f}x",
        "10x",
        ratio >= 10 and samples.converged,
        f"Tallgrass {seconds:.1f} s, stored and summarised; {note}",
    )
