"""Eight schools (Rubin 1981), in its non-centred form.

School j's measured effect is normal about mu + tau z[j].
The priors are z ~ N(0, 1), mu ~ N(0, 5) and tau ~ Cauchy(0, 5).
"""

from typing import Any

import numpy as np

from tallgrass.mcmc.constraints import positive, real
from tallgrass.mcmc.model import Model

EFFECTS = np.array([28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0])
ERRORS = np.array([15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0])


def logp(mu: Any, tau: Any, z: Any) -> Any:
    misfit = (EFFECTS - (mu[:, None] + tau[:, None] * z)) / ERRORS
    return -(misfit**2 + z**2).sum(axis=-1) / 2 - mu**2 / 50 - np.log1p(tau**2 / 25)


def grad(mu: Any, tau: Any, z: Any) -> tuple[Any, Any, Any]:
    pull = (EFFECTS - (mu[:, None] + tau[:, None] * z)) / ERRORS**2
    return (
        pull.sum(axis=-1) - mu / 25,
        (pull * z).sum(axis=-1) - 2 * tau / (25 + tau**2),
        pull * tau[:, None] - z,
    )


model = Model(logp, {"mu": real(), "tau": positive(), "z": real(8)}, grad)
