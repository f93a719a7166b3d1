"""Simulation-based calibration (Talts and others 2018): the truth should have a uniform rank."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, Unpack

import numpy as np

from tallgrass.arguments import require_function, whole_number
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Code, JobOptions, Plan
from tallgrass.engine.results import record
from tallgrass.engine.run import KILLED, Run
from tallgrass.errors import InputError
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.each.blocks import Fitting
from tallgrass.mcmc.each.calibration import Calibration, judge_ranks
from tallgrass.mcmc.each.datasets import require_few
from tallgrass.mcmc.each.fitting import Fitter, fitting_cost, make_fitter
from tallgrass.mcmc.each.judging import ESTIMATES, Fit, scalars_of, variables_in
from tallgrass.mcmc.model import Model
from tallgrass.mcmc.sample import KernelName
from tallgrass.streams import stream

# The draws among which the truth is ranked. A quarter of the ESS, so that they are as good as independent.
_DRAWS, _ESS = 99, 400
_LEAST_SIMULATIONS = 20
_MOST_NOT_CONVERGED = 0.1


@record("mcmc.Ranked")
class Ranked(NamedTuple):
    """`figures` has rows for the ranks, the true values and the posterior's variances."""

    names: list[str]
    figures: Array
    problems: str


@operation(grows=("simulations",))
def calibrate(
    model: Model | Callable[..., Any],
    simulate: Callable[[np.random.Generator], tuple[Mapping[str, Any], Mapping[str, Any]]],
    simulations: int = 1000,
    *,
    kernel: KernelName = "auto",
    target_accept: float | None = None,
    seed: int = 0,
    **job: Unpack[JobOptions],
) -> Plan[Calibration]:
    """Fit a model to data from known parameters, and test that its posteriors are right on average.

    A right model fails one time in a hundred.

    Args:
        model: As for sample_each.
        simulate: Takes a random generator. It returns two dicts: parameters drawn from the prior, and a data
            set drawn given those. Only the parameters that it names are checked.
        simulations: How many data sets to fit. More on the same out are added.
        kernel: As for sample.
        target_accept: As for sample.
        seed: Fixes all random numbers.
    """
    require_function("simulate", simulate)
    require_few(count := whole_number("simulations", simulations, _LEAST_SIMULATIONS))
    fitter = make_fitter(model, _ESS, None, kernel, target_accept, None, seed)
    return Plan(
        partial(_calibrate, fitter, simulate, count),
        cost=partial(fitting_cost, fitter, count, False),
        code=Code(
            {"model": model, "simulate": simulate},
            identify=lambda: {"model": fitter.family.identity(), "simulate": simulate},
        ),
    )


def _calibrate(fitter: Fitter, simulate: Callable[..., Any], count: int, run: Run) -> Calibration:
    # Of one length whatever the count, so that more simulations find the earlier blocks.
    blocks = np.array_split(np.arange(count), range(size := 10 if fitter.is_batched else 1, count, size))
    fitting = Fitting(
        partial(_simulated, fitter, simulate), int, Ranked._make, lambda each: bool(each.problems)
    )
    lost = Ranked([], np.zeros((3, 0)), KILLED.replace("item", "simulation"))
    found = dict(
        sorted(
            (done.position, done.value or lost) for done in fitting.each(run, None, blocks, np.zeros(count))
        )
    )
    fitted = {at: each for at, each in found.items() if each.names}
    failed = [at for at in found if at not in fitted]
    if len(fitted) < _LEAST_SIMULATIONS / 2:
        raise InputError(
            f"Only {len(fitted)} simulations could be fitted. Of number {failed[0]}: "
            f"{found[failed[0]].problems}"
        )
    names = next(iter(fitted.values())).names
    if any(each.names != names for each in fitted.values()):
        raise InputError(
            "simulate must return the same parameters, of the same shapes, each time. Leave out those "
            "that vary."
        )
    ranks, truths, variances = np.stack([each.figures for each in fitted.values()], axis=1)
    fields, problems = judge_ranks(names, ranks.astype(int), _DRAWS)
    doubtful = [at for at, each in fitted.items() if each.problems]
    if failed:
        problems.append(
            f"{len(failed):,} simulations could not be fitted. Of number {failed[0]}: "
            f"{found[failed[0]].problems}"
        )
    if len(doubtful) > _MOST_NOT_CONVERGED * count:
        problems.append(
            f"{len(doubtful):,} fits did not converge, so the ranks may show the sampler's faults and hide "
            f"the model's. Of number {doubtful[0]}: {found[doubtful[0]].problems.splitlines()[0]}"
        )
    with np.errstate(all="ignore"):
        contraction = 1 - variances.mean(axis=0) / truths.var(axis=0)
    return Calibration(
        not problems,
        problems,
        count,
        _DRAWS,
        len(doubtful),
        len(failed),
        np.array(names),
        **fields,
        contraction=contraction,
        _simulated=np.array(list(fitted)),
        _ranks=ranks.astype(int),
    )


def _simulated(fitter: Fitter, simulate: Callable[..., Any], numbers: list[int]) -> list[Ranked]:
    pairs = [simulate(stream(fitter.seed, "simulate", number)) for number in numbers]
    for pair in pairs:
        if not (
            isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], Mapping) and pair[0]
        ):
            raise InputError(
                f"simulate must return two dicts, the true parameters and the data set, not {pair!r:.60}."
            )
    truths, datasets = zip(*pairs, strict=True)
    fits = fitter._replace(names=list({name: None for each in truths for name in each})).fits(
        list(zip(numbers, datasets, strict=True))
    )
    return [
        _ranked(fit, truth, stream(fitter.seed, "ties", number))
        for fit, truth, number in zip(fits, truths, numbers, strict=True)
    ]


def _ranked(fit: Fit, truth: Mapping[str, Any], rng: np.random.Generator) -> Ranked:
    if not (variables := variables_in(fit.brief.layout)):
        return Ranked([], np.zeros((3, 0)), fit.brief.problems)
    for name, value in truth.items():
        if np.shape(value) != variables[name].shape or not np.isfinite(value).all():
            raise InputError(
                f'simulate must give "{name}" as finite numbers of shape {variables[name].shape}, not '
                f"{value!r:.60}."
            )
    known = {name: each for name, each in variables.items() if name in truth}
    own = np.flatnonzero(
        np.repeat(
            [name in truth for name in variables], [math.prod(each.shape) for each in variables.values()]
        )
    )
    values = np.concatenate([np.ravel(truth[name]) for name in known], dtype=float)
    draws = fit.draws.reshape(-1, fit.draws.shape[2])
    draws = draws[len(draws) * np.arange(_DRAWS) // _DRAWS][:, own]
    ranks = (draws < values).sum(axis=0) + rng.integers((draws == values).sum(axis=0) + 1)
    figures = np.array([ranks, values, fit.brief.estimates[ESTIMATES.index("sd"), own] ** 2])
    return Ranked(scalars_of(known), figures, fit.brief.problems)
