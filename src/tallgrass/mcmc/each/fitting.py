"""The task that fits some data sets. A fit depends only on the settings, and on its own key and data."""

import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tallgrass.credentials import redact_error
from tallgrass.engine.plan import Cost
from tallgrass.engine.run import Run
from tallgrass.errors import InputError, TallgrassError
from tallgrass.mcmc.adapters.base import Dataset, ModelOfData
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.each.binding import CHAINS, Variant, are_sound, list_variants
from tallgrass.mcmc.each.blocks import MOST_FITS
from tallgrass.mcmc.each.judging import ESTIMATES, Brief, Fit, assess, thin_and_join
from tallgrass.mcmc.each.padding import as_dataset, find_float32, first_gap
from tallgrass.mcmc.goal import Goal, check_goal
from tallgrass.mcmc.kernels.base import Trace
from tallgrass.mcmc.kernels.integers import add_sweep
from tallgrass.mcmc.layout import Layout
from tallgrass.mcmc.model import adapt_for_data
from tallgrass.mcmc.model_checks import check_model, require_enough_digits, require_indices_in_range
from tallgrass.mcmc.runner import Runner
from tallgrass.mcmc.sample import check_kernel
from tallgrass.mcmc.targets.base import make_target
from tallgrass.mcmc.tuning.metrics import MOST_DENSE_FOR_GRADIENTS
from tallgrass.mcmc.tuning.starts import NoDensity
from tallgrass.mcmc.tuning.warm_up import Method, warm_up
from tallgrass.streams import stream

# The most steps between kept draws in a first attempt, and the least in a second. That has to be the better
# evidence, or a fit could pass by being tried twice.
_FIRST_THIN = 4
_LIBRARIES = {
    "tallgrass",
    "jax",
    "numpy",
    "numpyro",
    "pandas",
    "pymc",
    "pytensor",
    "scipy",
    *sys.stdlib_module_names,
}
# What a worker holds once it has compiled a few shapes.
COMPILING_BYTES = 550_000_000
# These say nothing of a data set.
_WORKERS_FAULTS = (ImportError, MemoryError)


@dataclass
class _Case:
    """A data set, with the model that is being tried for it, and those that are left."""

    seed: int
    given: Any
    data: Dataset = field(default_factory=dict)
    left: Iterator[Variant] | None = None
    fit: Fit | None = None
    variant: Variant = field(init=False)


class Fitter(NamedTuple):
    """`max_draws` counts steps, kept or not."""

    family: ModelOfData
    ess: float
    max_draws: int
    kernel: str
    acceptance: float | None
    names: Sequence[str] | None
    seed: int
    rhat: float | None = None
    loo: bool = False

    @property
    def draws(self) -> int:
        """Of each chain, whatever the fit. A hard one takes more steps between them."""
        return 2 * Goal(self.ess, None).first(CHAINS)

    @property
    def kernel_name(self) -> str:
        return self.kernel if self.kernel != "auto" else "hmc" if self.family.has_grad else "metropolis"

    @property
    def is_batched(self) -> bool:
        return self.family.in_jax and self.kernel_name == "hmc"

    @np.errstate(all="ignore")
    def fits(self, datasets: Sequence[tuple[object, Any]]) -> list[Fit]:
        """Of pairs of a key and a data set."""
        cases = [
            _Case(xxhash.xxh64_intdigest(f"{self.seed} {key}".encode()), given) for key, given in datasets
        ]
        while waiting := [case for case in cases if case.fit is None]:
            alike: dict[object, list[_Case]] = {}
            for case in filter(self._bind_next, waiting):
                models = case.variant.model, *case.variant.controls
                alike.setdefault(
                    (*(each.compiled or id(each) for each in models), *case.variant.names), []
                ).append(case)
            for some in alike.values():
                self._try(some)
        return [case.fit for case in cases if case.fit]

    @np.errstate(all="ignore")
    def can_pad(self, examples: Sequence[Any]) -> bool | None:
        """Whether data sets like these share their code across sizes. None if all are faulty."""
        for case in (_Case(0, each) for each in examples):
            while self._bind_next(case) and not first_gap(case.data):
                if not case.variant.controls or are_sound([case.variant], _somewhere([case]), 0)[0]:
                    return bool(case.variant.controls)
        return None

    def _bind_next(self, case: _Case) -> bool:
        try:
            if case.left is None:
                case.data = as_dataset(case.given)
                case.left = list_variants(self.family, self.family.check_data(case.data), self.names)
            case.variant = next(case.left)
            rounded = tuple(
                name for name in find_float32(case.given) if name in (case.variant.model.data or ())
            )
            case.variant = case.variant._replace(
                model=case.variant.model.replace(rounded=rounded), loo=self.loo
            )
            require_indices_in_range(case.variant.model)
        except _WORKERS_FAULTS:
            raise
        except Exception as error:
            case.fit = _failed(error, case.data)
        return case.fit is None

    def _try(self, cases: list[_Case]) -> None:
        """Leaves those without a fit whose model is not sound."""
        try:
            sound = are_sound([case.variant for case in cases], _somewhere(cases), 0)
            if tried := [case for case, is_sound in zip(cases, sound, strict=True) if is_sound]:
                fits, ends = zip(*self._fit(tried), strict=True)
                sound = are_sound([case.variant for case in tried], np.array(ends), 1)
                for case, fit, is_sound in zip(tried, fits, sound, strict=True):
                    case.fit = fit if is_sound or not fit.brief.layout else None
        except _WORKERS_FAULTS:
            raise
        except Exception as error:
            if len(cases) == 1:
                cases[0].fit = _failed(error, cases[0].data)
            for case in cases if len(cases) > 1 else ():
                self._try([case])

    def _fit(self, cases: list[_Case]) -> list[tuple[Fit, Array]]:
        """Each with the place where its chains ended."""
        model = cases[0].variant.model
        method, centre = Method.of(self.kernel, model, self.acceptance), _centre(cases[0].variant)
        if (
            model.data is None
            or model.integers
            or method.kernel != "hmc"
            or len(centre) > MOST_DENSE_FOR_GRADIENTS
        ):
            return [self._fit_alone(case, method, 1) for case in cases]
        from tallgrass.mcmc.each.batched import fit_batch

        rngs, goal = (
            [stream(case.seed, "quick") for case in cases],
            Goal(self.ess, _FIRST_THIN * self.draws, self.rhat),
        )
        quick = fit_batch([case.variant for case in cases], centre, rngs, method, goal, self.draws)
        for case, each in zip(cases, quick, strict=True):
            if each is not None:
                require_enough_digits(case.variant.model, each[1])
        return [
            each or self._fit_alone(case, method, _FIRST_THIN)
            for case, each in zip(cases, quick, strict=True)
        ]

    def _fit_alone(self, case: _Case, method: Method, thin: int) -> tuple[Fit, Array]:
        """As `sample` would."""
        variant, goal = case.variant, Goal(self.ess, self.max_draws, self.rhat)
        try:
            start = check_model(variant.model, None, CHAINS, case.seed)[1]
        except NoDensity as error:
            return _failed(error, case.data), _somewhere([case])[0]
        runner = Runner(variant.model, Layout(CHAINS, CHAINS, self.draws, self.draws), {}, {}, 1, case.seed)
        warm = warm_up(Run.inline(), runner, method, start._replace(width=CHAINS), None)
        seen, kernel = warm.describe(self.ess), add_sweep(warm.kernel, variant.model.integers)
        seeds = stream(case.seed, "generated").integers(2**32, size=self.draws * CHAINS)
        target, rng, chains, kept = (
            make_target(variant.model, CHAINS),
            stream(case.seed, "draws"),
            warm.blocks[0],
            None,
        )
        while True:
            chains, more = target.walk(kernel, chains, rng, self.draws // (1 if kept is None else 2), thin, 0)
            more = Trace(*(each[None] for each in more))
            kept = more if kept is None else thin_and_join(kept, more)
            values = target.values(np.hstack(kept.position[0]), variant.names, seeds)
            scalars = np.hstack([each.reshape(len(each), -1) for each in values], dtype=float).T
            (found,) = assess(variant, kept, scalars.reshape(1, -1, self.draws, CHAINS), thin, seen)
            if not found.goes_on(goal):
                return found.fit(variant, goal, warm.steps), chains.position
            thin *= 2


def make_fitter(
    model: Any,
    ess: Any,
    max_draws: Any,
    kernel: str,
    acceptance: Any,
    names: Any,
    seed: int,
    rhat: Any = None,
) -> Fitter:
    family, goal = adapt_for_data(model), check_goal(ess, rhat, None, max_draws)
    if goal is None:
        raise InputError("ess must be a number, such as 400.")
    check_kernel(kernel, family.has_grad, acceptance)
    names = None if names is None else [names] if isinstance(names, str) else list(names)
    if names == []:
        raise InputError("var_names must name at least one variable.")
    fitter = Fitter(family, goal.ess, goal.limit(CHAINS), kernel, acceptance, names, int(seed), goal.rhat)
    if fitter.max_draws < fitter.draws:
        raise InputError(f"An ess of {ess:,} takes {fitter.draws:,} draws a chain or more. Raise max_draws.")
    return fitter


def fitting_cost(fitter: Fitter, count: int, keep_draws: bool) -> Cost:
    """As if a fit had five scalars, where only running the model would tell."""
    scalars = fitter.family.scalars or 5
    draws, summary = 8 * CHAINS * fitter.draws * (scalars + 1), 8 * len(ESTIMATES) * scalars + 80
    return Cost(
        (0, 0),
        min(count * draws, 1 << 23) * 4,
        count * (summary + keep_draws * draws),
        blocks=-(-count // MOST_FITS),
        held=count * (1500 + 2 * summary),
        libraries=COMPILING_BYTES * fitter.family.in_jax,
        files=50 + keep_draws * (scalars + 3) * (2 + count * draws // (1 << 23)),
    )


def _centre(variant: Variant) -> Array:
    return variant.model.initial_point[:, None]


def _somewhere(cases: list[_Case]) -> Array:
    centre = _centre(cases[0].variant)
    offsets = stream(0, "check").uniform(-1, 1, (len(centre), CHAINS))
    offsets[cases[0].variant.model.continuous :] = 0
    return np.array([centre + offsets] * len(cases))


def _failed(error: Exception, data: Dataset) -> Fit:
    redact_error(error)
    if isinstance(error, NoDensity):
        gap = first_gap(data)
        problem = (
            f'{gap}, so the density is not finite. Leave that row out: for a table, pass missing="drop".'
            if gap
            else "The density is not finite at any start. Check that the model can give such data."
        )
    elif isinstance(error, TallgrassError):
        problem = str(error)
    else:
        users_own = [
            f" in {frame.f_code.co_name}, line {line}"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES
        ]
        problem = f"The model raised {type(error).__name__}{''.join(users_own[-1:])}: {error!s:.500}"
    return Fit(Brief.of_failure(problem))
