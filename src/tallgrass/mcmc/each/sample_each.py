"""The `sample_each` operation: its arguments, and its steps."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np

from tallgrass.data.read import Data, read
from tallgrass.data.table import Table
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Code, Cost, Plan, TallOptions, digest_of_data
from tallgrass.engine.run import KILLED, Run
from tallgrass.errors import InputError, OtherItems
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.each.binding import CHAINS
from tallgrass.mcmc.each.blocks import Fitting, blocks_of
from tallgrass.mcmc.each.datasets import Datasets, listed
from tallgrass.mcmc.each.fits import Fits
from tallgrass.mcmc.each.fitting import Fitter, fitting_cost, make_fitter
from tallgrass.mcmc.each.gathering import InBatch, find_undamaged, gather_draws
from tallgrass.mcmc.each.groups import PART_BYTES, Grouping, census_of, grouped, sort_into_parts
from tallgrass.mcmc.each.judging import (
    COUNTS,
    ESTIMATES,
    LOO_COLUMNS,
    Brief,
    Fit,
    layout_around,
    places_within,
    scalars_of,
    variables_in,
)
from tallgrass.mcmc.each.padding import padded_length
from tallgrass.mcmc.model import Model
from tallgrass.mcmc.sample import KernelName

# From so many sizes on, the user is told that each is compiled.
_MANY_SIZES = 10


@operation(grows=("datasets", "ess", "rhat", "max_draws", "loo"))
def sample_each(
    model: Model | Callable[..., Any],
    datasets: Data,
    ess: float = 400,
    keep_draws: bool = True,
    *,
    by: str | None = None,
    rhat: float | None = None,
    max_draws: int | None = None,
    kernel: KernelName = "auto",
    target_accept: float | None = None,
    var_names: Sequence[str] | None = None,
    loo: bool = False,
    seed: int = 0,
    **job: Unpack[TallOptions],
) -> Plan[Fits]:
    """Fit one model to each of many data sets. Each has its own tuning, random numbers and verdict.

    Args:
        model: A NumPyro function, or a model from JAX whose logp does, takes a data set's entries as
            keywords. Of a PyMC model they set the pm.Data, and of a Stan file its data. One named mask is
            told which rows are real.
        datasets: A list of dicts of arrays, to which a later call may append; a dict of such dicts; or a
            table.
        ess: The bulk effective sample size for every scalar of every fit, and half of it for the tails.
            A larger number on the same out fits them all again.
        keep_draws: Whether to store the draws, beside their summary.
        by: The column whose values divide a table into data sets.
        rhat: As for sample.
        max_draws: The most steps of each chain of a hard fit: by default 100 x ess / 8, and at least 2,000. A
            larger number on the same out tries those again that did not converge.
        kernel: As for sample.
        target_accept: As for sample.
        var_names: The variables to store. By default all, but for derived ones with a value for each row.
        loo: Also estimate how well each fit predicts, by leave-one-out. Added on the same out, it fits them
            all again.
        seed: With a data set's key, fixes its random numbers.
    """
    fitter = make_fitter(model, ess, max_draws, kernel, target_accept, var_names, seed, rhat)._replace(
        loo=bool(loo)
    )
    code = Code({"model": model}, "model", lambda: {"model": fitter.family.identity()})
    arguments = {"max_draws": fitter.max_draws, "keep_draws": bool(keep_draws), "var_names": fitter.names}
    if by is None:
        given = listed(datasets, fitter.family, job.get("out") is not None)
        return Plan(
            partial(_of_list, fitter, keep_draws, given),
            cost=lambda: fitting_cost(fitter, len(given.keys), keep_draws),
            arguments=arguments | {"datasets": len(given.keys)},
            open_arguments=["rhat"],
            is_complete=partial(_is_complete, given),
            code=code,
        )
    table, grouping = grouped(read(datasets), by, fitter.family)
    return Plan(
        partial(_of_table, fitter, keep_draws, grouping),
        [table],
        cost=partial(_table_cost, fitter, keep_draws),
        arguments=arguments | {"by": grouping.by},
        open_arguments=["rhat"],
        is_complete=lambda earlier: earlier._digests.all(),
        code=code,
    )


def _table_cost(fitter: Fitter, keep_draws: bool, table: Table) -> Cost:
    """As if a group had a hundred rows, which only a pass would tell."""
    cost = fitting_cost(fitter, -(-table.rows // 100), keep_draws)
    return cost._replace(
        passes=(2, 2), memory=cost.memory + min(6 * PART_BYTES, 40 * table.rows * table.width)
    )


def _of_list(fitter: Fitter, keep_draws: bool, given: Datasets, run: Run) -> Fits:
    examples = [
        given.item(at) for at in np.argsort(given.sizes, kind="stable")[len(given.sizes) // 2 :][:4].tolist()
    ]
    return _fit(run, fitter, keep_draws, given, _order(run, fitter, given.sizes, examples), 0)


def _of_table(fitter: Fitter, keep_draws: bool, grouping: Grouping, run: Run, table: Table) -> Fits:
    census = census_of(run, table, grouping)
    order = _order(run, fitter, census.sizes, [grouping.dataset(census.example)])
    with run.scratch("groups", until_published=True) as parts:
        given = sort_into_parts(run, table, grouping, census, order, parts.within(digest_of_data(order)[:8]))
        return _fit(run, fitter, keep_draws, given, order, table.rows - int(census.sizes.sum()))


def _order(run: Run, fitter: Fitter, sizes: Array, examples: list[Any]) -> Array:
    """Those that share compiled code come together, and the largest first. No fit depends on it."""
    distinct, places = np.unique(sizes, return_inverse=True)
    if len(distinct) >= _MANY_SIZES and fitter.family.in_jax:
        with run.independent():
            (can_pad,) = run.map("padding", fitter.can_pad, [examples])
        if can_pad is False:
            remedy = (
                "Its mask must keep the padding out of every term, count and mean."
                if fitter.family.has_mask
                else "Give it a keyword mask, and leave out of the density the rows where that is false."
            )
            logging.getLogger("tallgrass").warning(
                f"The model can't be padded safely, so each of the {len(distinct):,} sizes is compiled, "
                f"for some seconds. {remedy}"
            )
            return np.argsort(-sizes, kind="stable")
    return np.argsort(-np.array([padded_length(each) for each in distinct.tolist()])[places], kind="stable")


def _fit(run: Run, fitter: Fitter, keep_draws: bool, given: Datasets, order: Array, dropped: int) -> Fits:
    count, digests = len(given.keys), given.digests.copy()
    earlier: Fits | None = run.previous_result()
    fitting = Fitting(
        partial(_fits, fitter, keep_draws, given.opened),
        lambda at: (given.keys[at].item(), given.item(at)),
        _without_draws if run.job else _itself,
        lambda fit: bool(fit.brief.problems),
    )
    briefs: dict[int, Brief] = {}
    if earlier is not None:
        _is_complete(given, earlier)
        earlier = earlier if earlier._goal == [fitter.ess, fitter.rhat, fitter.loo] else None
    if earlier is not None:
        settled = (earlier._digests == digests[: len(earlier)]) & (
            earlier._is_converged | (earlier._max_draws == fitter.max_draws)
        )
        briefs = {
            at: earlier._brief(at) for at in np.flatnonzero(settled & find_undamaged(run, earlier)).tolist()
        }
    blocks = blocks_of(order[~np.isin(order, list(briefs))], given.sizes, fitter.is_batched)
    fits: list[Fit | InBatch | None] = [None] * count
    before = len(briefs), sum(bool(each.problems) for each in briefs.values())
    for done in fitting.each(
        run, (fitter.ess, fitter.rhat, fitter.max_draws, fitter.loo), blocks, digests, before
    ):
        fit = done.value or Fit(Brief.of_failure(KILLED.replace("item", "data set")))
        briefs[done.position], fits[done.position] = (
            fit.brief,
            InBatch(done.stored, done.member) if run.job and done.value else fit,
        )
        digests[done.position] *= done.value is not None  # So that the same call tries it again.
        if done.stored.checkpoints not in run.spent:
            run.spent.append(done.stored.checkpoints)
    fields = _fields([briefs[at] for at in range(count)], given.keys)
    stamp = digests.tobytes() + fields["mean"].tobytes()
    arrays = (
        gather_draws(run, given.keys, fields["_layouts"][0], fitter.draws, fits, earlier, stamp)
        if keep_draws
        else {}
    )
    return Fits(
        fitter.kernel_name,
        CHAINS,
        fitter.draws,
        given.keys,
        **fields,
        _digests=digests,
        _max_draws=fitter.max_draws,
        _arrays=arrays,
        dropped=dropped,
        _goal=[fitter.ess, fitter.rhat, fitter.loo],
    )


def _fields(briefs: list[Brief], keys: Array) -> dict[str, Any]:
    distinct = list(dict.fromkeys(each.layout for each in briefs))
    if not any(distinct):
        raise InputError(
            f"No data set could be fitted. Of the first, {keys[0].item()!r}: {briefs[0].problems}"
        )
    whole = layout_around(distinct)
    layouts, names = (
        {each: at for at, each in enumerate(dict.fromkeys([whole, *distinct]))},
        scalars_of(variables_in(whole)),
    )
    estimates = np.full((len(ESTIMATES), len(briefs), len(names)), np.nan)
    for at, each in enumerate(briefs):
        estimates[:, at, places_within(whole, each.layout)] = each.estimates
    counts = dict(zip(COUNTS, np.array([each.counts for each in briefs]).T.copy(), strict=True))
    return {
        "names": np.array(names),
        **dict(zip(ESTIMATES, estimates, strict=True)),
        **counts,
        "padded": counts["padded"] > 0,
        "_loo": None
        if all(each.loo is None for each in briefs)
        else np.array(
            [np.full(len(LOO_COLUMNS), np.nan) if each.loo is None else each.loo for each in briefs]
        ),
        "_layouts": list(layouts),
        "_layout_of": np.array([layouts[each.layout] for each in briefs]),
        "_flagged": np.flatnonzero([each.problems != "" for each in briefs]),
        "_problems": np.array([each.problems for each in briefs if each.problems], object),
    }


def _is_complete(given: Datasets, earlier: Fits) -> bool:
    """A data set that did not converge may have been corrected. Any other must be as it was."""
    differs = given.digests[: len(earlier)] != earlier._digests
    for at in np.flatnonzero(differs & earlier._is_converged)[:1]:
        raise OtherItems(
            f"Data set {given.keys[at].item()!r} has changed since its fit was stored. Add new ones at the "
            "end; or choose another folder, or replace the job with overwrite=True."
        )
    return not differs.any()


def _fits(fitter: Fitter, keep_draws: bool, opened: Callable[[Any], Any], items: list[Any]) -> list[Fit]:
    fits = fitter.fits([(key, opened(item)) for key, item in items])
    return fits if keep_draws else list(map(_without_draws, fits))


def _without_draws(fit: Fit) -> Fit:
    return Fit(fit.brief)


def _itself(fit: Fit) -> Fit:
    return fit
