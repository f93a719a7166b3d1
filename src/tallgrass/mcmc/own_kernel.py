"""Chains of any kernel: a function from one state, a dict of arrays with a chain axis, to the next."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np

from tallgrass.arguments import whole_number
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Code, JobOptions, Plan
from tallgrass.engine.results import ChunkedArray
from tallgrass.engine.run import Run, reduce_resumably
from tallgrass.errors import InputError
from tallgrass.mcmc.conclusion import Verdict, conclude, judge
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics.verdict import Circumstances
from tallgrass.mcmc.drawing import draw, fix_layout
from tallgrass.mcmc.goal import Length, check_goal
from tallgrass.mcmc.layout import POSTERIOR, Layout, Variable, check_name, draws_cost, lay_out
from tallgrass.mcmc.samples import Samples
from tallgrass.streams import stream

State = dict[str, Array]
Step = Callable[[State, np.random.Generator], State]
Init = Callable[[np.random.Generator, int], State]

_INTERVAL = 16


class UsersFunction:
    """An argument that is code. `description` is what the job records of it, beside its identity."""

    def __init__(self, function: Any, role: str, description: object = "a function") -> None:
        if not callable(function):
            raise InputError(f"{role} must be a function, not {function!r:.60}.")
        self.call: Callable[..., Any] = function
        self._described = description

    def __call__(self, *arguments: Any) -> Any:
        return self.call(*arguments)

    def _description(self) -> object:
        return self._described


def as_argument(function: Any, role: str) -> UsersFunction:
    return function if isinstance(function, UsersFunction) else UsersFunction(function, role)


@operation(grows=("draws", "ess", "rhat", "max_draws"))
def run_chains(
    step: Callable[..., Any],
    init: Callable[..., Any],
    chains: int | None = None,
    draws: int | None = None,
    warmup: int = 0,
    *,
    ess: float | None = None,
    rhat: float | None = None,
    max_draws: int | None = None,
    thin: int = 1,
    seed: int = 0,
    **job: Unpack[JobOptions],
) -> Plan[Samples]:
    """Run many chains of your own kernel, and judge whether they converged.

    Args:
        step: step(state, rng) gives the next state, a dict of arrays with a leading chain axis.
        init: init(rng, n) gives the first state of n chains.
        chains: How many chains to run: 1,024, or with ess as many as suit it.
        draws: The draws kept from each chain, without ess: 500. More on the same out extend the run.
        warmup: The steps before the first that is kept.
        ess: As for sample: draw until every scalar has this effective sample size.
        rhat: As for sample.
        max_draws: As for sample.
        thin: Keep one step in this many.
        seed: Fixes the random numbers that rng gives.
    """
    functions = {"step": as_argument(step, "step"), "init": as_argument(init, "init")}
    length = Length.of_call(chains, draws, check_goal(ess, rhat, draws, max_draws))
    whole_number("thin", thin)
    whole_number("warmup", warmup, 0)
    variables = find_variables(step, init, seed)

    def work(run: Run) -> Samples:
        layout, _ = fix_layout(run, lay_out(variables, length.chains), length)
        starts = run.map("burn", partial(_warmed_up, step, init, layout, warmup, seed), range(layout.blocks))
        found = draw_by_steps(run, step, starts, variables, layout, length, thin, seed, superchains=False)
        return conclude(run, *found, "own", warmup)

    return Plan(
        work,
        cost=lambda: draws_cost(variables, length.chains, length.likely_draws),
        arguments=functions | length.describe(),
        open_arguments=length.list_open(),
        code=Code({name: each.call for name, each in functions.items()}, "kernel"),
    )


def find_variables(step: Step, init: Init, seed: int) -> dict[str, Variable]:
    """What the kernel stores, from a few trial steps."""
    rng, count = stream(seed, "trial"), 7
    first = _checked("init", init(rng, count), count)
    later = _checked("step", walk(step, first, rng, 4), count)
    for name in later:
        check_name(name)
    if {name: each.shape for name, each in first.items()} != {
        name: each.shape for name, each in later.items()
    }:
        raise InputError(
            f"init returned {_shapes(first)}, but step returned {_shapes(later)}. Return the same from both."
        )
    return {name: Variable(each.shape[1:], each.dtype.name) for name, each in later.items()}


def walk(step: Step, state: State, rng: np.random.Generator, steps: int) -> State:
    # A copy, since many kernels update in place.
    state = {name: np.array(value) for name, value in state.items()}
    for _ in range(steps):
        state = step(state, rng)
        if not isinstance(state, Mapping):
            raise InputError(f"step must return the new state, a dict of arrays, not {state!r:.60}.")
    return {name: np.asarray(value) for name, value in state.items()}


def long_walk(step: Step, state: State, key: tuple[Any, ...], steps: int) -> State:
    def advance(state: State, interval: int) -> State:
        return walk(step, state, stream(*key, interval), min(_INTERVAL, steps - interval * _INTERVAL))

    return reduce_resumably(state, advance, range(-(-steps // _INTERVAL)))


def draw_by_steps(
    run: Run,
    step: Step,
    starts: Sequence[State],
    variables: Mapping[str, Variable],
    layout: Layout,
    length: Length,
    thin: int,
    seed: int,
    superchains: bool,
    problems: Sequence[str] = (),
) -> tuple[dict[str, ChunkedArray], Verdict]:
    advance = partial(_segment, step, variables, layout, thin, seed)
    seen = Circumstances("own", goal=length.goal and length.goal.ess, problems=problems)
    return draw(
        run,
        advance,
        starts,
        layout,
        {POSTERIOR: variables},
        length,
        lambda arrays: judge(run, arrays, seen, superchains),
    )


def _warmed_up(step: Step, init: Init, layout: Layout, warmup: int, seed: int, block_number: int) -> State:
    width = layout.width(block_number)
    start = _checked("init", init(stream(seed, "init", block_number), width), width)
    return long_walk(step, start, (seed, "burn", block_number), warmup)


def _segment(
    step: Step,
    variables: Mapping[str, Variable],
    layout: Layout,
    thin: int,
    seed: int,
    state: State,
    block_number: int,
    segment: int,
    length: int,
) -> tuple[State, dict[str, Array]]:
    def advance(states: list[State], number: int) -> list[State]:
        return [
            *states,
            walk(
                step, states[-1], stream(seed, "draws", block_number, segment * layout.segment + number), thin
            ),
        ]

    _, *states = reduce_resumably([state], advance, range(length))
    chunks = {}
    for name, variable in variables.items():
        values = np.stack([each[name] for each in states], axis=1)[: layout.width(block_number)]
        if not np.can_cast(values.dtype, variable.dtype):
            raise InputError(
                f'step returned "{name}" as {variable.dtype}, then as {values.dtype}. Keep one type.'
            )
        chunks[f"{POSTERIOR}/{name}"] = values.astype(variable.dtype, copy=False)
    return states[-1], chunks


def _checked(role: str, state: Any, count: int) -> State:
    if not isinstance(state, Mapping) or not state:
        raise InputError(f'{role} must return a dict of arrays, such as {{"x": x}}, not {state!r:.60}.')
    arrays = {name: np.asarray(value) for name, value in state.items()}
    for name, value in arrays.items():
        if value.shape[:1] != (count,) or not value.size or value.dtype.kind not in "biuf":
            raise InputError(
                f'For {count} chains, {role} returned "{name}" as {value.dtype} of shape {value.shape}. '
                "It must be real numbers, with the chains on the first axis."
            )
    return arrays


def _shapes(state: State) -> str:
    return ", ".join(f"{name} {value.shape}" for name, value in state.items())
