"""The data sets of a job: a list or a dict of them, or the groups of a tall table."""

from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from tallgrass.arguments import is_a
from tallgrass.engine.plan import keys_of_items
from tallgrass.errors import InputError
from tallgrass.mcmc.adapters.base import ModelOfData
from tallgrass.mcmc.constraints import Array

MOST_DATASETS = 1_000_000


class Datasets(NamedTuple):
    """`item(position)` is for a task, and `opened` makes the data set of it there.

    `sizes` are about their rows, and `digests` tell each from another under the same key.
    """

    keys: Array
    sizes: Array
    digests: Array
    item: Callable[[int], Any]
    opened: Callable[[Any], Any]


def listed(datasets: Any, family: ModelOfData, is_stored: bool) -> Datasets:
    keys = list(datasets) if isinstance(datasets, Mapping) else None
    is_table = isinstance(datasets, str | np.ndarray) or hasattr(datasets, "columns")
    given = [] if is_table or not isinstance(datasets, Iterable) else list(datasets)
    given = [datasets[key] for key in keys] if keys else given
    if not any(isinstance(each, Mapping) or is_a(each, "pandas", "DataFrame") for each in given):
        raise InputError(
            "datasets must be a list of dicts of arrays, with at least one. For the groups of a table, name "
            'their column, as in by="gene" (--by).'
        )
    require_few(len(given))
    if keys and not (
        all(isinstance(each, str) for each in keys) or all(isinstance(each, Integral) for each in keys)
    ):
        raise InputError("The keys of datasets must be all text, or all whole numbers.")
    given = [
        each[[name for name in each if family.takes_entry(name)]]
        if is_a(each, "pandas", "DataFrame")
        else each
        for each in given
    ]
    if family.has_fallback:
        _require_same_entries(keys or range(len(given)), given)
    digests = (
        b"".join(keys_of_items(list(zip(keys, given, strict=True)) if keys else given, False))
        if is_stored
        else bytes(8 * len(given))
    )
    sizes = np.array([_size(each) for each in given])
    return Datasets(
        np.array(keys) if keys else np.arange(len(given)),
        sizes,
        np.frombuffer(digests, np.uint64),
        given.__getitem__,
        _itself,
    )


def require_few(count: int) -> None:
    if count > MOST_DATASETS:
        raise InputError(
            f"There are more than {MOST_DATASETS:,} data sets, the limit. Divide them among jobs."
        )


def _require_same_entries(keys: Iterable[Any], given: list[Any]) -> None:
    """A pm.Data that one leaves out would keep the values that the model was built with."""
    entries = {key: set(each.keys()) for key, each in zip(keys, given, strict=True) if hasattr(each, "keys")}
    everything = set().union(*entries.values())
    for key, own in entries.items():
        if lacking := everything - own:
            raise InputError(
                f'Data set {key!r} has no "{min(lacking)}", which others set. Give all the same entries.'
            )


def _size(dataset: Any) -> int:
    entries = [each for _, each in dataset.items()] if hasattr(dataset, "items") else []
    lengths = (
        len(each) if isinstance(each, list | tuple) else (*getattr(each, "shape", ()), 0)[0]
        for each in entries
    )
    return max(lengths, default=0)


def _itself(dataset: Any) -> Any:
    return dataset
