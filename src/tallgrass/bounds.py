"""Closed-form inequalities of high-dimensional probability. A bound on a probability is at most 1."""

import math
from typing import Literal

from tallgrass.errors import InputError

__all__ = [
    "bernstein",
    "chebyshev",
    "chernoff",
    "gaussian_annulus",
    "hoeffding",
    "jl_dimension",
    "markov",
    "power_iterations",
    "sub_gaussian",
]


def markov(mean: float, t: float) -> float:
    """P(X ≥ t) ≤ mean / t, for X ≥ 0. (Markov's inequality.)"""
    _not_negative(mean=mean, t=t)
    return min(1.0, mean / t) if t else 1.0


def chebyshev(variance: float, t: float) -> float:
    """P(|X - E X| ≥ t) ≤ variance / t². (Chebyshev's inequality.)"""
    _not_negative(variance=variance, t=t)
    return markov(variance, t * t)


def chernoff(mean: float, delta: float, tail: Literal["upper", "lower"] = "upper") -> float:
    """For a sum X of independent terms in [0, 1], P(X ≥ (1 + δ) mean) ≤ (e^δ / (1 + δ)^(1 + δ))^mean.

    The lower tail, P(X ≤ (1 - δ) mean), has -δ for δ. (Mitzenmacher and Upfal, "Probability and Computing",
    theorems 4.4 and 4.5.)
    """
    _not_negative(mean=mean, delta=delta)
    if tail not in ("upper", "lower") or (tail == "lower" and delta > 1):
        raise InputError('tail must be "upper", or "lower" with delta at most 1.')
    delta = delta if tail == "upper" else -delta
    return min(1.0, math.exp(mean * (delta - ((1 + delta) * math.log1p(delta) if delta > -1 else 0))))


def hoeffding(n: int, t: float, low: float = 0.0, high: float = 1.0) -> float:
    """P(|M - E M| ≥ t) ≤ 2 exp(-2 n t² / (high - low)²).

    M is the mean of n independent terms in [low, high]. (Hoeffding 1963, theorem 2.)
    """
    _not_negative(n=n, t=t, **{"high - low": high - low})
    return _both_tails(2 * n * t * t, (high - low) ** 2)


def sub_gaussian(sigma: float, t: float) -> float:
    """P(|X - E X| ≥ t) ≤ 2 exp(-t² / 2σ²), if E exp(λ (X - E X)) ≤ exp(λ² σ² / 2) for all λ.

    (Wainwright, "High-Dimensional Statistics", section 2.1.2.)
    """
    _not_negative(sigma=sigma, t=t)
    return _both_tails(t * t, 2 * sigma * sigma)


def bernstein(n: int, t: float, variance: float, bound: float) -> float:
    """For the mean M of n independent terms, each of this variance and within `bound` of its expectation,
    P(|M - E M| ≥ t) ≤ 2 exp(-n t² / (2 variance + 2 bound t / 3)).

    (Vershynin, "High-Dimensional Probability", theorem 2.8.4.)
    """
    _not_negative(n=n, t=t, variance=variance, bound=bound)
    return _both_tails(n * t * t, 2 * variance + 2 * bound * t / 3)


def gaussian_annulus(d: int, beta: float) -> float:
    """For a standard Gaussian in d dimensions, P(|‖X‖ - √d| ≥ β) ≤ exp(-β² / 2) + exp(-β²).

    The second term, for the inside, is absent where β ≥ √d. (From the Chernoff bounds on χ² in Dasgupta and
    Gupta 2003, lemma 2.2.)
    """
    _not_negative(beta=beta, **{"d - 1": d - 1})
    return min(1.0, math.exp(-beta * beta / 2) + math.exp(-beta * beta) * (beta < math.sqrt(d)))


def jl_dimension(n: int, eps: float) -> int:
    """The dimension to which n points can be projected with every squared distance kept within 1 ± eps.

    k = ⌈4 ln n / (eps²/2 - eps³/3)⌉. Under a Gaussian projection to k dimensions, each pair leaves
    that range with probability at most 2 / n². (Dasgupta and Gupta, "An elementary proof of a theorem
    of Johnson and Lindenstrauss", 2003.)
    """
    if not n >= 1:
        raise InputError(f"n is the number of points and must be at least 1, not {n!r}.")
    _within_unit(eps=eps)
    return max(1, math.ceil(4 * math.log(n) / (eps**2 / 2 - eps**3 / 3)))


def power_iterations(eps: float, delta: float) -> int:
    """⌈ln(1 / εδ) / 2ε⌉ products with AᵀA, from a start that has δ or more along the top singular vector.

    After them, the part outside the singular vectors with values above (1 - ε) σ₁ is at most ε. (Blum,
    Hopcroft and Kannan, "Foundations of Data Science", theorem 3.11.)
    """
    _within_unit(eps=eps, delta=0.5 if delta == 1 else delta)
    return math.ceil(math.log(1 / (eps * delta)) / (2 * eps))


def _both_tails(square: float, spread: float) -> float:
    return min(1.0, 2 * math.exp(-square / spread)) if spread else float(not square)


def _not_negative(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value < math.inf:
            raise InputError(f"{name} must be finite and 0 or more, not {value!r}.")


def _within_unit(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < 1:
            raise InputError(f"{name} must lie strictly between 0 and 1, not {value!r}.")
