"""The model of one data set, on code that is compiled for as many others as is safe."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tallgrass.errors import InputError
from tallgrass.mcmc.adapters.base import MASK, REAL_ROWS, Adapter, Dataset, ModelOfData
from tallgrass.mcmc.constraints import Array
from tallgrass.mcmc.each.padding import first_gap, first_rows, is_numbers, padded, padded_length, row_counts

CHAINS = 8
_MOST_TRACED, _MOST_REFUSALS = 24, 4096
_ROUNDING = 1e-9

_traced: dict[object, Adapter] = {}
_refused: set[object] = set()
_lock = threading.Lock()


class Variant(NamedTuple):
    """`names` are of the variables to store. A model that may have padding has two `controls`.

    Their padding is longer than the data, and is the least or the greatest of their values. So it moves any
    count, mean or quantile that it is let into. The `shorter` pair is some first rows, padded as the
    data are and not at all, which shows a model that asks how many there are. One that `needs_gradient` is
    only good if that is finite. With `loo`, its fit has a leave-one-out estimate.
    """

    model: Adapter
    names: list[str]
    controls: Sequence[Adapter] = ()
    is_padded: bool = False
    needs_gradient: bool = False
    shorter: Sequence[Adapter] = ()
    loo: bool = False


def list_variants(family: ModelOfData, data: Dataset, wanted: Sequence[str] | None) -> Iterator[Variant]:
    """To be tried in turn: padded, at its own size, and with the data built in.

    Whole numbers are taken as data where they can be, and else as settings, such as the size of a plate.
    """
    counts = row_counts(data) or [0]
    for as_settings in (False, True) if family.in_jax else ():
        binder = _Binder(family, data, as_settings, wanted)
        yield from filter(None, map(binder.with_padding, counts))
        yield from filter(None, map(binder.at_own_size, counts))
    whole = padded(data, counts[0], counts[0], MASK if family.has_mask else None)
    model = family.bind(
        {name: each.item() if _is_whole_number(each) else each for name, each in whole.items()}
    )
    if model.in_jax:
        model = _compiled(model, {}).replace(data={})
    yield Variant(model, _names(model, None, wanted))


def are_sound(alike: Sequence[Variant], position: Array, control: int) -> Array:
    """Of models that share their code: which have the same density, gradient and variables as a control."""
    first = alike[0]
    if not (first.controls or first.needs_gradient):
        return np.ones(len(alike), bool)
    from tallgrass.mcmc.targets.batched import BatchedTarget

    def rows_of(models: list[Adapter], among: Any = slice(None)) -> Array:
        target = BatchedTarget(models, CHAINS)
        logp, grad = target.both(position[among])
        return np.hstack([logp[:, None], grad, target.scalars(position[among], first.names)])

    own = rows_of([each.model for each in alike])
    has_density, has_gradient = (
        np.isfinite(own[:, 0]),
        np.isfinite(own[:, 1 : 1 + position.shape[1]]).all(axis=1),
    )
    sound = has_density.any(axis=1) & (has_gradient | ~has_density).all(axis=1)
    sound |= [not each.needs_gradient for each in alike]
    if any(each.is_padded for each in alike):
        sound &= _agree(own, rows_of([each.controls[control] for each in alike])) | [
            not each.is_padded for each in alike
        ]
    for code in {each.shorter[1].compiled for each in alike if each.shorter and not control}:
        some = [at for at, each in enumerate(alike) if each.shorter and each.shorter[1].compiled is code]
        sound[some] &= _agree(*(rows_of([alike[at].shorter[side] for at in some], some) for side in (0, 1)))
    return sound


def _agree(own: Array, other: Array) -> Array:
    allowed = _ROUNDING * np.abs(own).max(axis=2, where=np.isfinite(own), initial=0, keepdims=True)
    return ((np.abs(other - own) <= allowed) | ~(np.isfinite(own) | np.isfinite(other))).all(axis=(1, 2))


class _Binder(NamedTuple):
    family: ModelOfData
    data: Dataset
    as_settings: bool
    wanted: Sequence[str] | None

    def with_padding(self, rows: int) -> Variant | None:
        mask = MASK if self.family.has_mask else REAL_ROWS if self.family.masks_itself else None
        length = padded_length(rows)
        if not (rows and mask and (model := self._model(padded(self.data, rows, length, mask)))):
            return None
        low, high = (
            self._model(padded(self.data, rows, padded_length(2 * length), mask, each))
            for each in (np.min, np.max)
        )
        few = first_rows(self.data, rows, count := 1 << (rows.bit_length() - 1))
        pair = (
            [self._model(padded(few, count, each, mask)) for each in (length, count)] if rows < length else []
        )
        shorter = [each for each in pair if each is not None and each.params == model.params]
        if low is None or high is None or low.params != model.params or len(shorter) < len(pair):
            return None
        if rows < length and self.family.is_python and not self._is_same_program(model, rows, length, mask):
            return None
        names = _names(model, low, self.wanted)
        if any(
            each.variables.get(name) != model.variables[name] for name in names for each in (low, *shorter)
        ):
            return None
        # Padding may be why there is no density, unless the data have a gap.
        return Variant(model, names, [low, high], rows < length, not first_gap(self.data), shorter)

    def at_own_size(self, rows: int) -> Variant | None:
        mask = MASK if self.family.has_mask else None
        if (model := self._model(padded(self.data, rows, rows, mask))) is None:
            return None
        derives = rows and len(model.variables) > len(model.latent) and self.wanted is None
        longer = self._model(padded(self.data, rows, rows + 1, mask)) if derives else None
        # In JAX a NaN in the branch of a switch that is not taken still reaches the gradient.
        needs_gradient = self.family.has_fallback and not first_gap(self.data)
        return Variant(model, _names(model, longer, self.wanted), needs_gradient=needs_gradient)

    def _is_same_program(self, model: Adapter, rows: int, length: int, mask: str) -> bool:
        """Whether the model does with its own rows what it does with the padded ones."""
        from tallgrass.mcmc.targets.traced import differ_in_length_alone

        known = model.compiled.serves_rows
        if rows not in known:
            own = self._model(padded(self.data, rows, rows, mask))
            known[rows] = bool(
                own and differ_in_length_alone(own.compiled.jaxpr, model.compiled.jaxpr, rows, length)
            )
        return bool(known[rows])

    def _model(self, data: Dataset) -> Adapter | None:
        """None if it can't be traced without knowing the data's values."""
        fixed = {
            name: each.item() if is_numbers(each) else each
            for name, each in data.items()
            if not is_numbers(each) or (self.as_settings and _is_whole_number(each))
        }
        if not all(each is None or isinstance(each, str | int) for each in fixed.values()):
            return None
        free = {name: each for name, each in data.items() if name not in fixed}
        key = (
            self.family.key,
            *sorted(fixed.items()),
            *sorted((name, each.shape, each.dtype.char) for name, each in free.items()),
        )
        with _lock:
            if key in _refused:
                return None
            try:
                form = _traced[key] = (
                    _traced.pop(key) if key in _traced else _compiled(self.family.trace(fixed, free), free)
                )
            except (ImportError, MemoryError):
                raise
            except Exception:  # A true fault shows again when the data are built in.
                if len(_refused) > _MOST_REFUSALS:
                    _refused.clear()
                _refused.add(key)
                return None
            if len(_traced) > _MOST_TRACED:
                del _traced[next(iter(_traced))]
        return form.replace(data=free)


def _compiled(model: Adapter, example: Dataset) -> Adapter:
    from tallgrass.mcmc.targets.jax import Compiled

    model.compiled = Compiled(model.replace(data=example))
    _ = model.compiled.jaxpr
    return model


def _names(model: Adapter, longer: Adapter | None, wanted: Sequence[str] | None) -> list[str]:
    """By default all the variables, but for derived ones with a value for each row."""
    known = model.variables
    if wanted is None:
        return [
            name
            for name in known
            if not longer or name in model.latent or longer.variables.get(name) == known[name]
        ]
    if unknown := [name for name in wanted if name not in known]:
        raise InputError(f'The model has no variable "{unknown[0]}". It has: {", ".join(known)}.')
    return [name for name in known if name in wanted]


def _is_whole_number(value: Any) -> bool:
    return is_numbers(value) and not value.ndim and value.dtype.kind in "bi"
