"""A loop around other steps. Only its latest state is kept, and a larger limit carries it on."""

import time
from collections.abc import Callable
from typing import TypeVar

from tallgrass.engine.steps import step as settings
from tallgrass.engine.steps.step import Step, Steps
from tallgrass.identity.identify import digest_of_data
from tallgrass.store.claims import Activity

State = TypeVar("State")

LATEST = "latest"
_WITNESS = "witness"


def loop(
    steps: Steps,
    step: Step,
    start: State,
    advance: Callable[[State], State],
    until: Callable[[State], bool],
    limit: int,
) -> State:
    checkpoints, name = step.checkpoints, LATEST

    def iteration(count: int, state: State) -> State:
        outer, steps.iteration = steps.iteration, (count + 1, steps.passes)
        try:
            with steps.aside(checkpoints.within(str(count))):
                return advance(state)
        finally:
            steps.iteration = outer

    if step.probing and checkpoints.names():
        # The first iteration's steps were kept for this, and each probes itself.
        if (witness := checkpoints.get(_WITNESS)) is not None:
            step.require_same(digest_of_data(iteration(0, start)), witness)
        elif LATEST in checkpoints.names():
            checkpoints.remove()
    count, state = checkpoints.get(name) or (0, start)
    if count > limit:
        name = f"until-{limit}"
        count, state = checkpoints.get(name) or (0, start)

    spent, saved = list[int](), time.monotonic()
    is_over = count >= limit or until(state)
    while not is_over:
        begun = steps.begun
        state = iteration(count, state)
        if step.witnessed and not count:
            checkpoints.save(_WITNESS, digest_of_data(state))
        elif steps.begun > begun:
            spent.append(count)
        count += 1
        is_over = count >= limit or until(state)
        if is_over or time.monotonic() > saved + settings.saving_interval(settings.SAVE_AFTER_SECONDS, state):
            checkpoints.save(name, (count, state))
            for each in spent:
                checkpoints.remove(str(each))
            if steps.begun == begun:
                step.watch(Activity(step.name, count, limit))
            spent, saved = [], time.monotonic()
    steps.remember(count)
    return state
