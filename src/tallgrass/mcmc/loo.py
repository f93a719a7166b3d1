"""The `loo` operation and its result."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Unpack

import numpy as np

from tallgrass.display.charts import Chart, Histogram
from tallgrass.engine.jobs.loading import stored_result
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Cost, JobOptions, Plan, digest_of_data
from tallgrass.engine.results import ChunkedArray, Result, array, hidden, result
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.mcmc.adapters.base import Adapter
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.diagnostics import psis
from tallgrass.mcmc.diagnostics.summary import summarize_draws
from tallgrass.mcmc.diagnostics.tiles import Tile, tiles
from tallgrass.mcmc.layout import POSTERIOR, STATS
from tallgrass.mcmc.likelihood import count_terms, evaluate_terms, find_shapes, require_terms
from tallgrass.mcmc.model import Model, adapt, identify_model
from tallgrass.mcmc.samples import Samples, in_group
from tallgrass.mcmc.targets.base import make_target
from tallgrass.store.job import Location
from tallgrass.store.saving import digest_of

# A task keeps so many ratios, and takes a quarter as many new ones at a time.
_KEPT_NUMBERS = 1 << 23
_LEAST_DRAWS, _NAMED = 100, 10

Shapes = Mapping[str, tuple[int, ...]]


class Comparison(NamedTuple):
    """One model's elpd less the other's, so above zero where the first predicts better."""

    difference: float
    se: float


@result("mcmc.Loo")
class Loo(Result):
    """How well a model predicts each observation from the others.

    `elpd` is the sum of the `pointwise` log predictive densities, `se` its standard error, and `p` the
    effective number of parameters. The observations are those of each observed variable in turn, flattened.
    """

    elpd: float
    se: float
    p: float
    draws: int
    problems: list[str]
    pointwise: Array = array("observation", shown=False)
    pareto_k: Array = array("observation", shown=False)
    # A digest of the observed values, where the model shows them.
    _observed: str = hidden()

    def compare(self, other: "Loo") -> Comparison:
        """With another model of the same observations. The error is that of the paired differences."""
        if not isinstance(other, Loo):
            raise InputError(f"compare takes the result of another tg.loo, not a {type(other).__name__}.")
        if len(self.pointwise) != len(other.pointwise) or len({self._observed, other._observed} - {""}) > 1:
            raise InputError(
                f"The two models observe different values ({len(self.pointwise):,} and "
                f"{len(other.pointwise):,} of them). Fit both to the same rows, in the same order and units."
            )
        return Comparison(*psis.add_up(self.pointwise - other.pointwise))

    def _warning(self) -> str | None:
        return "\n".join(self.problems) or None

    def _verdict(self) -> str:
        return f"unreliable. {self._full_warning()}" if self._full_warning() else "reliable"

    def _charts(self) -> list[Chart]:
        return [Histogram("Pareto shapes", "k", "observations", self.pareto_k)]


@operation
def loo(samples: Location | Samples, model: Model, **job: Unpack[JobOptions]) -> Plan[Loo]:
    """Estimate how well a model predicts new observations, by Pareto-smoothed leave-one-out.

    It uses all the draws, and neither holds nor stores the log-likelihood of each at each observation.

    Args:
        samples: The result of sample, or its folder.
        model: The NumPyro, PyMC, Bambi or Stan model that they were drawn from, with its data.
    """
    found = samples if isinstance(samples, Result) else stored_result(samples)
    if not isinstance(found, Samples) or not len(found.names):
        raise InputError("loo takes the samples of a finished tg.sample, or of one fit of tg.sample_each.")
    adapter, posterior = adapt(model), in_group(found._kept, POSTERIOR)
    require_terms(adapter, "loo")
    if (draws := found.chains * found.draws) < _LEAST_DRAWS:
        raise InputError(f"loo needs {_LEAST_DRAWS} draws or more, and the samples have {draws}.")
    first = _read_first_draws(adapter, posterior)
    _require_same_density(adapter, first, in_group(found._kept, STATS))
    shapes = find_shapes(adapter, first)
    blocks = len(_cut(count_terms(shapes), psis.count_kept(draws, draws)))
    return Plan(
        partial(_leave_out, adapter, posterior, shapes),
        cost=lambda: Cost(
            (blocks + 2, 2 * blocks + 2),
            24 * min(_KEPT_NUMBERS, draws * count_terms(shapes)) + (1 << 24),
            16 * count_terms(shapes),
            blocks=blocks,
            libraries=adapter.libraries,
        ),
        arguments={"samples": digest_of(found, []), "model": adapter},
        code=identify_model(adapter),
    )


def _read_first_draws(model: Adapter, posterior: Mapping[str, ChunkedArray]) -> dict[str, Array]:
    for name in model.latent:
        if name not in posterior or posterior[name].spec.shape[2:] != model.variables[name].shape:
            raise InputError(
                f'The samples have no "{name}" of shape {model.variables[name].shape}, which the model '
                "needs. Give the model that they were drawn from, and keep every unknown in var_names."
            )
    return {name: posterior[name].region((slice(1), slice(2))).read()[0] for name in model.latent}


@np.errstate(all="ignore")
def _require_same_density(
    model: Adapter, first: Mapping[str, Array], stats: Mapping[str, ChunkedArray]
) -> None:
    stored = stats["lp"].region((slice(1), slice(2))).read()[0] if "lp" in stats else ()
    for at, logp in enumerate(stored):
        point = model.unconstrain({name: each[at] for name, each in first.items()})
        if np.isclose(make_target(model, 1).logp(point)[0], logp, rtol=1e-9, atol=1e-5):
            return
    raise InputError(
        "The samples were not drawn from this model with these data: its log density at them is another. "
        "Give the same model, or sample this one. The draws of a unit vector don't determine the density, "
        "so for such a model sample with log_likelihood=True, and use ArviZ's loo."
    )


def _leave_out(model: Adapter, posterior: Mapping[str, ChunkedArray], shapes: Shapes, run: Run) -> Loo:
    chains, length = next(iter(posterior.values())).spec.shape[:2]
    draws, total = chains * length, count_terms(shapes)
    ess = np.nanmean(summarize_draws(run, posterior, False).mean_ess) if chains > 1 else draws
    kept, pieces = (
        psis.count_kept(draws, float(ess)),
        tiles({name: posterior[name] for name in model.latent}),
    )
    elpd, shapes_k, lpd = run.fold(
        "loo", _cut(total, kept), partial(_of_block, model, pieces, shapes, kept), partial(np.append, axis=1)
    )
    observed = [each.values.astype(float).ravel() for each in model.observed.values()]
    return Loo(
        *psis.add_up(elpd),
        float((lpd - elpd).sum()),
        draws,
        _name_unreliable(shapes, shapes_k, psis.find_reliable_shape(draws)),
        elpd,
        shapes_k,
        digest_of_data(np.concatenate(observed)) if observed else "",
    )


def _cut(total: int, kept: int) -> list[tuple[int, int, int]]:
    """Blocks of one width: the first term, the width, and how many the block before has already."""
    width = -(-total // -(-total * kept // _KEPT_NUMBERS))
    return [(min(at, total - width), width, max(0, at + width - total)) for at in range(0, total, width)]


def _of_block(
    model: Adapter, pieces: Sequence[Tile], shapes: Shapes, kept: int, block: tuple[int, int, int]
) -> Array:
    first, width, repeated = block
    step = max(1, _KEPT_NUMBERS // 4 // width)

    def evaluate_batches() -> Iterator[Array]:
        for tile in pieces:
            values = (each.reshape(-1, *each.shape[2:]) for each in tile.read())
            draws = dict(zip(tile.regions, values, strict=True))
            for at in range(0, len(draws[model.latent[0]]), step):
                some = {name: each[at : at + step] for name, each in draws.items()}
                batch = evaluate_terms(model, some, count_terms(shapes), first, width)
                for term in np.flatnonzero(~np.isfinite(batch.sum(axis=0)))[:1]:
                    raise InputError(
                        f"The log-likelihood of {_name_term(shapes, first + term)} is not finite at a draw. "
                        "Check that it is computed as in the density."
                    )
                yield batch

    return psis.leave_out(evaluate_batches(), width, kept)[:, repeated:]


def _name_unreliable(shapes: Shapes, pareto_k: Array, limit: float) -> list[str]:
    if not (count := int((pareto_k > limit).sum())):
        return []
    worst = np.argsort(-pareto_k, kind="stable")[: min(count, _NAMED)]
    names = ", ".join(f"{_name_term(shapes, at)} ({pareto_k[at]:.2f})" for at in worst)
    return [
        f"The estimate is unreliable for {count:,} of {len(pareto_k):,} observations, whose Pareto k is over "
        f"{limit:.2g}: {names}{', ...' * (count > _NAMED)}. Each moves the posterior too far. Check them, "
        "and fit again without each or use a likelihood with heavier tails."
    ]


def _name_term(shapes: Shapes, at: Any) -> str:
    for name, shape in shapes.items():
        if at < np.prod(shape):
            return f"{name}[{', '.join(map(str, np.unravel_index(at, shape)))}]" if shape else name
        at -= int(np.prod(shape))
    raise IndexError(at)
