"""Posterior predictive draws and pointwise log-likelihoods, as steps over the stored draws."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from tallgrass.engine.results import ChunkedArray, Region
from tallgrass.engine.run import Items, Run
from tallgrass.mcmc.adapters.base import Adapter, Draws, split
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.layout import Layout, Variable
from tallgrass.mcmc.likelihood import count_terms, evaluate_terms, find_shapes
from tallgrass.streams import stream

_CHUNK_NUMBERS = 1 << 22


def draw_predictive_groups(
    run: Run,
    model: Adapter,
    posterior: Mapping[str, ChunkedArray],
    predictive: int,
    likelihood: int,
    seed: int,
) -> dict[str, ChunkedArray]:
    """The counts are of draws, over all chains."""
    arrays: dict[str, ChunkedArray] = {}
    if predictive:
        arrays |= _group(run, "posterior_predictive", model, posterior, predictive, model.predict, seed)
    if likelihood:
        pointwise = partial(_log_likelihood, model)
        arrays |= _group(run, "log_likelihood", model, posterior, likelihood, pointwise, seed)
    observed = {
        f"observed_data/{name}": (Variable(values.shape, dims=dims).named_dims(name), values)
        for name, (values, dims) in model.observed.items()
    }
    return arrays | run.write_arrays(observed)


def _group(
    run: Run,
    group: str,
    model: Adapter,
    posterior: Mapping[str, ChunkedArray],
    count: int,
    function: Callable[[Draws, int], Draws],
    seed: int,
) -> dict[str, ChunkedArray]:
    """Of the first draws of as many chains as can be, since those are the nearest to independent."""
    spec = next(iter(posterior.values())).spec
    chains = min(count, spec.shape[0])
    draws = min(-(-count // chains), spec.shape[1])
    example = function(
        {name: each.region((slice(1), slice(1))).read() for name, each in posterior.items()}, 0
    )
    variables = {}
    for name in model.terms:
        shape, (values, dims) = example[name].shape[2:], model.observed.get(name, (np.zeros(()), ()))
        known = dims[: len(shape)] if values.shape[: len(shape)] == shape else ()
        variables[name] = Variable(shape, example[name].dtype.name, known)
    size = draws * sum(math.prod(each.shape) for each in (*variables.values(), *model.variables.values()))
    layout = Layout(chains, max(1, min(chains, spec.chunks[0], _CHUNK_NUMBERS // size)), draws)
    spans = [slice(first, min(first + layout.block, chains)) for first in range(0, chains, layout.block)]
    items = [
        (block_number, {name: each.region((span, slice(draws))) for name, each in posterior.items()})
        for block_number, span in enumerate(spans)
    ]
    chunk = partial(_chunk, function, list(variables), seed)
    specs = layout.specs(group, variables, draws)
    blocks = replace(Items.of(items), plan=[spec.shape for spec in specs])
    return run.write_chunks(group.rpartition("_")[2], specs, blocks, chunk)


def _log_likelihood(model: Adapter, draws: Draws, seed: int) -> Draws:
    leading = draws[model.latent[0]].shape[:2]
    flat = {name: draws[name].reshape(-1, *draws[name].shape[2:]) for name in model.latent}
    shapes = find_shapes(model, flat)
    rows = [split(row, shapes) for row in evaluate_terms(model, flat, count_terms(shapes))]
    return {
        name: np.reshape([row[name] for row in rows], (*leading, *shape)) for name, shape in shapes.items()
    }


def _chunk(
    function: Callable[[Draws, int], Draws], names: list[str], seed: int, item: tuple[int, dict[str, Region]]
) -> list[Array]:
    block_number, regions = item
    own_seed = int(stream(seed, "predict", block_number).integers(2**31))
    found = function({name: region.read() for name, region in regions.items()}, own_seed)
    return [np.asarray(found[name]) for name in names]
