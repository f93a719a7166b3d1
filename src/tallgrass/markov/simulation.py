"""A finite chain as a kernel for many chains at once."""

from functools import partial
from typing import Any

import numpy as np

from tallgrass.mcmc.own_kernel import State, Step


def first_states(totals: Any, rng: np.random.Generator, count: int) -> State:
    return {"state": np.searchsorted(totals, rng.random(count) * totals[-1], "right")}


def next_states(moves: Any) -> Step:
    return partial(_step, np.append(0, np.cumsum(moves.data)), moves.indptr, moves.indices.astype(np.int64))


def _step(totals: Any, starts: Any, targets: Any, state: State, rng: np.random.Generator) -> State:
    first, stop = starts[state["state"]], starts[state["state"] + 1]
    drawn = totals[first] + rng.random(len(first)) * (totals[stop] - totals[first])
    return {"state": targets[np.minimum(np.searchsorted(totals, drawn, "right"), stop) - 1]}
