"""The distributions of a generalised linear model's response, as functions of the linear predictor η."""

from typing import Any

import numpy as np
from scipy import special

from tallgrass.errors import InputError
from tallgrass.linalg.core.small import Floats

# Far beyond any fit, and safe to square.
_MOST_LOG_MEAN = 300.0


class Family:
    """The response may lie at so many `ends` of its range: 0, and then 1. With a canonical link, the
    curvature does not depend on it."""

    ends, is_canonical, has_dispersion = 0, True, False
    allowed = ""

    def allows(self, y: Floats) -> Any:
        raise NotImplementedError

    def link(self, mean: Any) -> Any:
        return np.log(mean)

    def mean(self, eta: Floats) -> Floats:
        return np.exp(eta)

    def evaluate(self, y: Floats, eta: Floats) -> tuple[Floats, Floats, Floats]:
        """The part of the log-likelihood that depends on η, its gradient, and minus its curvature."""
        raise NotImplementedError

    def information(self, eta: Floats) -> Floats:
        """The expected curvature, where the link is not canonical."""
        raise NotImplementedError

    def constants(self, y: Floats, weights: Any, dispersion: float) -> tuple[Any, Any]:
        """The greatest value of that part, and the weighted rest of the log-likelihood."""
        raise NotImplementedError

    def check(self, y: Floats, name: str) -> None:
        if not (allowed := self.allows(y)).all():
            raise InputError(
                f"The response has the value {y[~allowed][0]:g}, but a {name} one must be {self.allowed}."
            )


class _Logistic(Family):
    ends, allowed = 2, "from 0 to 1"

    def allows(self, y: Floats) -> Any:
        return (y >= 0) & (y <= 1)

    def link(self, mean: Any) -> Any:
        return special.logit(mean)

    def mean(self, eta: Floats) -> Floats:
        return np.asarray(special.expit(eta))

    def evaluate(self, y: Floats, eta: Floats) -> tuple[Floats, Floats, Floats]:
        # From the nearer end, so that no digits are lost beside either.
        odds, gap = np.exp(-np.abs(eta)), y - ~np.signbit(eta)
        rare = odds / (1 + odds)
        return gap * eta - np.log1p(odds), gap + np.copysign(rare, eta), rare * (1 - rare)

    def constants(self, y: Floats, weights: Any, dispersion: float) -> tuple[Any, Any]:
        if not (y * (1 - y)).any():
            return 0.0, 0.0
        ways = (
            special.gammaln(weights + 1)
            - special.gammaln(weights * y + 1)
            - special.gammaln(weights * (1 - y) + 1)
        )
        return special.xlogy(y, y) + special.xlogy(1 - y, 1 - y), ways


class _Probit(_Logistic):
    is_canonical = False

    def link(self, mean: Any) -> Any:
        return special.ndtri(mean)

    def mean(self, eta: Floats) -> Floats:
        return np.asarray(special.ndtr(eta))

    def evaluate(self, y: Floats, eta: Floats) -> tuple[Floats, Floats, Floats]:
        up, down = y * (rise := _hazard(-eta)), (1 - y) * (fall := _hazard(eta))
        log_likelihood = y * special.log_ndtr(eta) + (1 - y) * special.log_ndtr(-eta)
        return log_likelihood, up - down, up * (rise + eta) + down * (fall - eta)

    def information(self, eta: Floats) -> Floats:
        return _hazard(eta) * _hazard(-eta)


class _Poisson(Family):
    ends, allowed = 1, "0 or more"

    def allows(self, y: Floats) -> Any:
        return y >= 0

    def evaluate(self, y: Floats, eta: Floats) -> tuple[Floats, Floats, Floats]:
        mean = np.exp(np.minimum(eta, _MOST_LOG_MEAN))
        return y * eta - mean, y - mean, mean

    def constants(self, y: Floats, weights: Any, dispersion: float) -> tuple[Any, Any]:
        return special.xlogy(y, y) - y, -weights * special.gammaln(y + 1)


class _Gamma(Family):
    is_canonical, has_dispersion, allowed = False, True, "above 0"

    def allows(self, y: Floats) -> Any:
        return y > 0

    def evaluate(self, y: Floats, eta: Floats) -> tuple[Floats, Floats, Floats]:
        ratio = np.exp(np.minimum(np.log(y) - eta, _MOST_LOG_MEAN))
        return -ratio - eta, ratio - 1, ratio

    def information(self, eta: Floats) -> Floats:
        return np.ones_like(eta)

    def constants(self, y: Floats, weights: Any, dispersion: float) -> tuple[Any, Any]:
        shape, logs = weights / dispersion, np.log(y)
        return -1 - logs, shape * (np.log(shape) + logs) - logs - special.gammaln(shape)


FAMILIES = {"logistic": _Logistic(), "probit": _Probit(), "poisson": _Poisson(), "gamma": _Gamma()}


def _hazard(z: Floats) -> Floats:
    """The normal's density over its upper tail."""
    return np.asarray(np.sqrt(2 / np.pi) / special.erfcx(z / np.sqrt(2)))
