"""Priors, which the user gives as a dict of numbers and arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tallgrass.errors import InputError
from tallgrass.linalg.core.small import Floats


def read_prior(prior: Any, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, Floats] | None:
    if prior is None:
        return None
    if not isinstance(prior, Mapping) or not set(required) <= prior.keys() <= {*required, *optional}:
        also = f", and perhaps {', '.join(optional)}" if optional else ""
        raise InputError(f"prior must be None, or a dict with the keys {', '.join(required)}{also}.")
    try:
        return {key: np.asarray_chkfinite(value, float) for key, value in prior.items()}
    except (ValueError, TypeError):
        raise InputError("Every value in prior must be a finite number, or an array of them.") from None


def positive_entry(prior: Mapping[str, Floats], key: str, above: float = 0) -> float:
    if prior[key].ndim or not prior[key] > above:
        raise InputError(f'prior["{key}"] must be one number above {above:g}, not {prior[key]}.')
    return float(prior[key])


def vector_entry(prior: Mapping[str, Floats], key: str, names: Sequence[str]) -> Floats:
    given = prior.get(key, np.zeros(()))
    if given.shape not in ((), (len(names),)):
        raise InputError(f'prior["{key}"] must be one number, or one for each of: {", ".join(names[:20])}.')
    return np.broadcast_to(given, len(names))


def root_entry(prior: Mapping[str, Floats], key: str, names: Sequence[str]) -> Floats:
    """The lower Cholesky factor of a matrix, which may be given as its diagonal or as one number."""
    matrix = prior[key] if prior[key].ndim == 2 else np.diag(vector_entry(prior, key, names))
    if matrix.shape != (len(names),) * 2 or not np.allclose(matrix, matrix.T):
        raise InputError(
            f'prior["{key}"] must be symmetric, with a row for each of: {", ".join(names[:20])}.'
        )
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        raise InputError(f'prior["{key}"] must be positive definite.') from None


def normal_prior(prior: Mapping[str, Floats], names: Sequence[str]) -> tuple[Floats, Floats]:
    """The mean, and the matrix that whitens about it."""
    return vector_entry(prior, "mean", names), np.linalg.inv(root_entry(prior, "cov", names))
