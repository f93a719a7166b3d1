"""Where the pilot's chains begin."""

import numpy as np

from tallgrass.errors import InputError
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.target import Target

PILOT_CHAINS = 128


def near_starts(target: Target, rng: np.random.Generator) -> Array:
    """Points of finite density, in (-2, 2) on the free scale if there are any there."""
    for scale in (1.0, 0.1, 10.0, 0.01, 100.0, 1e-4, 1e4):
        points = rng.uniform(-2 * scale, 2 * scale, (target.space.size, PILOT_CHAINS))
        # Mixed signs would never find a density that needs all its many coordinates positive.
        for tried in (points, np.abs(points)):
            finite = np.isfinite(target.logp(tried))
            if finite.any():
                return tried[:, finite]
    raise InputError(
        "logp is NaN or infinite at every start that was tried. Declare each parameter's constraint, "
        "such as tg.positive(), or pass init with a point where logp is finite."
    )


def given_starts(target: Target, points: Array) -> Array:
    """The user's points; of too many, those farthest apart, so that no cluster of them is lost."""
    logp = target.logp(points)
    if not np.isfinite(logp).all():
        bad = np.argmin(np.isfinite(logp))
        raise InputError(f"logp is {logp[bad]} at point {bad} of init. Start where it is finite.")
    if points.shape[1] <= PILOT_CHAINS:
        return points
    scaled = points / np.maximum(points.std(axis=1, keepdims=True), 1e-300)
    chosen = [int(np.argmax(logp))]
    distance = np.full(points.shape[1], np.inf)
    while len(chosen) < PILOT_CHAINS:
        distance = np.minimum(distance, ((scaled - scaled[:, chosen[-1:]]) ** 2).sum(axis=0))
        chosen.append(int(np.argmax(distance)))
    return points[:, chosen]


def spread_out(near: Array, rng: np.random.Generator) -> Array:
    """Half of the starts stay near; the rest spread over scales up to 100, to fall into other basins."""
    far = rng.uniform(-2, 2, (len(near), PILOT_CHAINS // 2)) * np.geomspace(1.5, 50, PILOT_CHAINS // 2)
    return np.concatenate([near[:, : PILOT_CHAINS // 2], far], axis=1)
