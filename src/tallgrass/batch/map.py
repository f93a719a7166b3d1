"""A user's function of each of many items."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal, Unpack

import numpy as np

from tallgrass.arguments import whole_number
from tallgrass.batch.gathering import InBatch, gathered, in_batch, sound_entries
from tallgrass.batch.mapped import Mapped
from tallgrass.engine.jobs.loading import result_being_extended
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Cost, JobOptions, Plan
from tallgrass.engine.run import Run
from tallgrass.engine.steps.map import MapStep, Work
from tallgrass.engine.users.items import OfItem, label_of, listed, require_function
from tallgrass.errors import ProbeFailed
from tallgrass.identity.identify import keys_of_items, survey
from tallgrass.store.packing import packed
from tallgrass.store.values import Values

_MOST_KINDS = 256


@operation(grows=("items",))
def map(
    function: Callable[..., Any],
    items: Iterable[Any],
    seed: int | None = None,
    retries: int = 0,
    errors: Literal["raise", "keep"] = "raise",
    **job: Unpack[JobOptions],
) -> Plan[Mapped]:
    """Apply a function to each item. Calling again runs only those that failed, are missing or were appended.

    Args:
        function: Takes an item, and with a seed a random generator too, and returns a value.
        items: Anything in an order: numbers, paths, dicts of settings.
        seed: Gives each item a generator that depends only on this and on the item's position.
        retries: How many more times to try an item that raises.
        errors: Once all the items have had their turn, "raise" raises the first error. With "keep", a failed
            item's value is None, and `failures` has its traceback.
    """
    require_function("function", function)
    given, is_stored = listed(items), job.get("out") is not None
    # A worker needs the functions and classes among the items too.
    kinds = list({id(each) if callable(each) else type(each): each for each in given}.values())
    code = {"function": function, "items": kinds[:_MOST_KINDS]}
    values = Values(survey(code).classes, loaded=True)
    keys = keys_of_items(given, with_code=job.get("version") is None) if is_stored else []
    of_item = OfItem(function, seed, "map", values, shown=True)
    work = Work(of_item, whole_number("retries", retries, 0), in_batch if is_stored else bytes)
    return Plan(
        partial(_mapped, work, given, keys, errors == "raise"),
        arguments={"items": len(given), "retries": None, "errors": None},
        code=code,
        cost=lambda: Cost(held=1000 * len(given), files=8),
        identified=lambda: {"function": function},
        is_complete=partial(_is_complete, keys),
        values=values,
    )


def _mapped(work: Work, items: Sequence[Any], keys: list[bytes], raises: bool, run: Run) -> Mapped:
    step, count = run._steps.begin("map"), len(items)
    mapping = MapStep(step, work, items, keys or None)
    for position in sorted(mapping.found.others - mapping.found.digests.keys()):
        if position < count:
            raise _other_item(position)
    earlier: Mapped | None = result_being_extended(step)
    if earlier is not None:
        _is_complete(keys, earlier)
    known = {} if earlier is None else sound_entries(step, earlier)
    if earlier is not None and step.probing and known and not mapping.found.digests:
        mapping.probe(min(known), in_batch(earlier._bytes(min(known))))
    found = mapping.run(known)
    if raises:
        found.raise_first(count)
    if not found.others:
        run._steps.spent.append(step.checkpoints)
    failed = {
        at: packed((label_of(items[at]), each.traceback), Values()) for at, each in found.failures.items()
    }
    stored = (
        {at: InBatch(found.batches[at], at, *each) for at, each in found.digests.items()}
        if step.job
        else found.digests
    )
    entries = {**known, **stored, **failed}
    array, ends = gathered(run, step, [entries[at] for at in range(count)], earlier)
    return Mapped(
        array, ends, np.frombuffer(b"".join(keys), np.uint64), np.isin(np.arange(count), list(failed))
    )


def _is_complete(keys: list[bytes], earlier: Mapped) -> bool:
    """An item that failed may have been corrected. Any other must be as it was."""
    now = np.frombuffer(b"".join(keys[: len(earlier)]), np.uint64)
    for position in np.flatnonzero((now != earlier._keys) & ~earlier._failed)[:1]:
        raise _other_item(int(position))
    return not earlier._failed.any()


def _other_item(position: int) -> ProbeFailed:
    return ProbeFailed(
        f"Item {position:,} is not the one whose value is stored. Add new items at the end; or choose "
        "another folder, or replace the job with overwrite=True."
    )
