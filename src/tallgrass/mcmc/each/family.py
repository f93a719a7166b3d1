"""A model that takes data, in any of the forms that a user may give."""

import copy
import inspect
import sys
import uuid
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np

from tallgrass.errors import InputError
from tallgrass.mcmc.model import Model, require_package
from tallgrass.mcmc.space import Space

Dataset = Mapping[str, Any]
MASK = "mask"


class Family:
    """It `takes` these entries of a data set, or if that is None any, and `needs` some of them.

    One that `masks_itself` can be told of padding although it has no mask of its own. One that
    `has_twin` runs on other code when it is `alone`. `key` names its compiled code,
    which a worker keeps across the copies that it receives.
    """

    masks_itself, is_traced, has_twin, has_grad, scalars = False, True, False, True, 0

    def __init__(self, takes: list[str] | None, needs: list[str], has_mask: bool) -> None:
        self.takes, self.needs, self.has_mask, self.key = takes, needs, has_mask, uuid.uuid4().hex

    def traced(self, fixed: Dataset, shapes: Dataset) -> Model:
        """With the `fixed` entries built in. Its density takes others of these shapes as keywords."""
        raise NotImplementedError

    def alone(self, data: Dataset) -> Model:
        """With all the entries built in."""
        raise NotImplementedError

    def identity(self) -> object:
        raise NotImplementedError

    def takes_entry(self, name: str) -> bool:
        return self.takes is None or name in self.takes or (self.has_mask and name == MASK)

    def left_unset(self, names: Collection[str]) -> list[str]:
        """Those that would keep the values that the model was built with, and must not."""
        return []

    def built_in(self, names: Collection[str]) -> list[str]:
        """Those that seem to have a value for each row, and keep their own beside these."""
        return []

    def checked(self, data: Dataset) -> Dataset:
        if unknown := [name for name in data if not self.takes_entry(name)]:
            raise InputError(
                f'The model takes no "{unknown[0]}". It takes: {", ".join(self.takes or ()) or "nothing"}.'
            )
        if lacking := [name for name in self.needs if name not in data] or self.left_unset(data):
            raise InputError(f'The data set has no "{lacking[0]}", which the model needs.')
        return data


def family_of(model: Any) -> Family:
    if "pymc" in sys.modules and isinstance(model, sys.modules["pymc"].Model):
        return _Pymc(model)
    if isinstance(model, Model):
        if model._program is not None:
            raise InputError(
                "This model has its data built in. Pass the NumPyro function or the PyMC model itself."
            )
        return _Density(model)
    if not callable(model):
        raise InputError(
            "model must be a NumPyro function, a PyMC model or a tg.Model whose logp takes the data as "
            f"keywords, not a {type(model).__name__}."
        )
    return _Numpyro(model)


class _Numpyro(Family):
    masks_itself = True

    def __init__(self, function: Callable[..., Any]) -> None:
        require_package("numpyro", "A NumPyro model")
        super().__init__(*_keywords(function, 0))
        self._function = function

    def traced(self, fixed: Dataset, shapes: Dataset) -> Model:
        from tallgrass.mcmc.programs.numpyro import NumpyroProgram

        return Model._of_program(NumpyroProgram(self._function, (), dict(fixed), shapes))

    def alone(self, data: Dataset) -> Model:
        return self.traced(data, {})

    def identity(self) -> object:
        return self._function


class _Density(Family):
    def __init__(self, model: Model) -> None:
        super().__init__(*_keywords(model.logp, len(model.params)))
        self._model, self.is_traced = model, model._jax_key is not None
        self.has_grad, self.scalars = model._has_grad, Space(model.params).size

    def traced(self, fixed: Dataset, shapes: Dataset) -> Model:
        return Model.from_jax(partial(self._model.logp, **fixed), self._model.params)

    def alone(self, data: Dataset) -> Model:
        if self.is_traced:
            return self.traced(data, {})
        model = copy.copy(self._model)
        model.logp, model.grad = partial(model.logp, **data), model.grad and partial(model.grad, **data)
        return model

    def identity(self) -> object:
        return self._model._identity(), repr(self._model._description())


class _Pymc(Family):
    masks_itself = has_twin = True

    def __init__(self, model: Any) -> None:
        require_package("pymc", "A PyMC model")
        from tallgrass.mcmc.programs.pymc import data_of, observed_data, with_data

        self._model = with_data(model, {})
        self._types = {name: each.dtype for name, each in data_of(model).items()}
        self._rows = {name: len(each) for name, each in data_of(model).items() if each.ndim}
        self._observed = observed_data(model)
        if not self._types:
            raise InputError("The PyMC model has no pm.Data for the data sets to set. Declare its data so.")
        super().__init__([name for name in self._types if name != MASK], [], MASK in self._types)

    def traced(self, fixed: Dataset, shapes: Dataset) -> Model:
        from tallgrass.mcmc.programs.pymc import PymcProgram, data_of, with_data
        from tallgrass.mcmc.programs.pymc_in_jax import PymcInJax

        # The model's own values stand in, so that nothing depends on which data set came first.
        own = {
            name: np.resize(each, shapes[name].shape)
            for name, each in data_of(self._model).items()
            if name in shapes
        }
        return Model._of_program(
            PymcInJax(PymcProgram(with_data(self._model, {**fixed, **own}), own), shapes)
        )

    def alone(self, data: Dataset) -> Model:
        from tallgrass.mcmc.programs.pymc import PymcProgram, with_data

        return Model._of_program(PymcProgram(with_data(self._model, data)).completed())

    def identity(self) -> object:
        from tallgrass.mcmc.programs.pymc import PymcProgram

        return PymcProgram(self._model).functions()

    def left_unset(self, names: Collection[str]) -> list[str]:
        """A design may be shared by all. What is observed may not, unless something else that is, is set."""
        return [] if set(self._observed) & set(names) else self._observed

    def built_in(self, names: Collection[str]) -> list[str]:
        rows = {self._rows[name] for name in names if name in self._rows}
        return [name for name, count in self._rows.items() if count in rows and name not in (*names, MASK)]

    def checked(self, data: Dataset) -> Dataset:
        typed = {
            name: np.asarray(each).astype(self._types[name]) for name, each in super().checked(data).items()
        }
        for name, each in typed.items():
            if each.dtype.kind != "f" and not np.array_equal(each, data[name]):
                raise InputError(
                    f'"{name}" has values that its pm.Data of {each.dtype} can\'t hold. Give that floats.'
                )
        return typed


def _keywords(function: Callable[..., Any], skipped: int) -> tuple[list[str] | None, list[str], bool]:
    """Those after the first few positional parameters."""
    parameters = list(inspect.signature(function).parameters.values())
    named = [
        each
        for at, each in enumerate(parameters)
        if each.kind is each.KEYWORD_ONLY or (each.kind is each.POSITIONAL_OR_KEYWORD and at >= skipped)
    ]
    data = [each for each in named if each.name != MASK]
    is_open = any(each.kind is each.VAR_KEYWORD for each in parameters)
    needs = [each.name for each in data if each.default is each.empty]
    return None if is_open else [each.name for each in data], needs, len(data) < len(named)
