"""The fits' draws, from the many batches that computed them into a few arrays with a `dataset` dimension."""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tallgrass.engine.results import ArraySpec, ChunkedArray, Region
from tallgrass.engine.run import Items, Run, StoredValues
from tallgrass.errors import InputError
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.each.binding import CHAINS
from tallgrass.mcmc.each.fits import DATASET, Fits
from tallgrass.mcmc.each.judging import KEPT_STATS, Fit, coords_in, places_within, variables_in
from tallgrass.mcmc.layout import DRAW_DIMS, POSTERIOR, STATS, Variable

# Of all the arrays together.
_LEAST_CHUNK_BYTES, _MOST_CHUNK_BYTES, _WANTED_FILES = 1 << 23, 1 << 26, 4000


class InBatch(NamedTuple):
    """The fit is number `member` of a stored block."""

    stored: StoredValues
    member: int


class _Chunk(NamedTuple):
    """None stands for a fit that is in the `earlier` arrays."""

    fits: Sequence[Fit | InBatch | None]
    earlier: dict[str, Region]


def chunk_of(count: int, fit_bytes: int, arrays: int) -> int:
    """How many fits share a chunk."""
    wanted = min(
        max(count * fit_bytes * (arrays + 1) // _WANTED_FILES, _LEAST_CHUNK_BYTES), _MOST_CHUNK_BYTES
    )
    return min(max(1, wanted // fit_bytes), count)


def find_undamaged(run: Run, earlier: Fits) -> Array:
    """Which of its fits have all their draws as they were written."""
    is_sound = np.ones(len(earlier), bool)
    for rows in run.find_damaged_rows(each for each in earlier._arrays.values() if len(each.spec.dims) > 1):
        is_sound[rows] = False
    return is_sound


def gather_draws(
    run: Run,
    keys: Array,
    layout: str,
    draws: int,
    fits: Sequence[Fit | InBatch | None],
    earlier: Fits | None,
    stamp: bytes,
) -> dict[str, ChunkedArray]:
    """The `stamp` tells these fits from others."""
    variables = {
        f"{POSTERIOR}/{name}": each._replace(dtype="float64") for name, each in variables_in(layout).items()
    }
    variables |= {f"{STATS}/{name}": Variable(dtype=dtype) for name, dtype in KEPT_STATS.items()}
    if any(DATASET in (path.partition("/")[2], *each.dims) for path, each in variables.items()):
        raise InputError(f'"{DATASET}" names a dimension of the draws. Choose another name in the model.')
    size = chunk_of(
        len(keys),
        8 * CHAINS * draws * sum(math.prod(each.shape) for each in variables.values()),
        len(variables),
    )
    specs = [
        ArraySpec(
            path,
            (len(keys), *tail),
            (size, *(max(1, n) for n in tail)),
            each.dtype,
            (DATASET, *DRAW_DIMS, *each.named_dims(path.partition("/")[2])),
        )
        for path, each in variables.items()
        for tail in [(CHAINS, draws, *each.shape)]
    ]
    old, chunks = earlier._arrays if earlier else {}, []
    for first in range(0, len(keys), size):
        some = fits[first : first + size]
        box = (slice(first, first + size),)
        is_needed = any(each is None for each in some)
        chunks.append(
            _Chunk(some, {path: old[path].region(box) for path in variables if is_needed and path in old})
        )
    items = replace(Items.of(chunks), plan=zlib.crc32(stamp))
    arrays = run.write_chunks("gather", specs, items, partial(_values, layout, specs))
    labels = {DATASET: keys, "chain": np.arange(CHAINS), "draw": np.arange(draws)} | coords_in(layout)
    coords = {
        f"{spec.path.partition('/')[0]}/{dim}": ((dim,), labels[dim])
        for spec in specs
        for dim in spec.dims
        if dim in labels
    }
    return arrays | run.write_arrays({path: each for path, each in coords.items() if path not in arrays})


def _values(layout: str, specs: Sequence[ArraySpec], chunk: _Chunk) -> list[Array]:
    count, ends = len(chunk.fits), np.cumsum([math.prod(spec.shape[3:]) for spec in specs])
    flat = np.full((count, *specs[0].shape[1:3], ends[-1]), np.nan)
    for at, fit in _each_fit(chunk.fits):
        if fit.brief.layout:
            flat[at][..., np.r_[places_within(layout, fit.brief.layout), -len(KEPT_STATS) : 0]] = fit.draws
    found = []
    for spec, part in zip(specs, np.split(flat, ends[:-1], axis=3), strict=True):
        values = (part if spec.dtype == "float64" else part > 0).reshape(count, *spec.shape[1:]).copy()
        if spec.path in chunk.earlier:
            old, kept = (
                chunk.earlier[spec.path].read(),
                [at for at, each in enumerate(chunk.fits) if each is None],
            )
            both: Any = (kept, *map(slice, map(min, old.shape[1:], spec.shape[1:])))
            values[both] = old[both]
        found.append(values)
    return found


def _each_fit(fits: Sequence[Fit | InBatch | None]) -> Iterator[tuple[int, Fit]]:
    """With one block in memory at a time."""
    wanted: dict[int, list[tuple[int, InBatch]]] = {}
    for at, each in enumerate(fits):
        if isinstance(each, InBatch):
            wanted.setdefault(id(each.stored), []).append((at, each))
        elif each is not None:
            yield at, each
    for places in wanted.values():
        ((_, block),) = places[0][1].stored.read()
        yield from ((at, block[each.member]) for at, each in places)
