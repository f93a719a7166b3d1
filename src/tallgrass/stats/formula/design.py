"""A formula with what it has learnt from the data, as a function from a table's rows to the predictors."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tallgrass.data.expressions.parsing import parse_factor
from tallgrass.data.expressions.tree import Node
from tallgrass.engine.results import record
from tallgrass.errors import InputError
from tallgrass.linalg.core.small import Floats
from tallgrass.stats.formula.terms import Formula, is_indicators

INTERCEPT = "Intercept"


@record("stats.Levels")
class Levels(NamedTuple):
    """The first is the reference. A level's key is its value, or the code of its text."""

    labels: list[str]
    keys: Floats

    def places(self, values: Floats, factor: str) -> Any:
        order = np.argsort(self.keys)
        places = order[np.searchsorted(self.keys[order], values).clip(max=len(order) - 1)]
        if (self.keys[places] != values).any():
            raise InputError(
                f"{factor} has a level that the model was not fitted on. Leave out those rows, or fit again. "
                f"It knows: {', '.join(self.labels[:20])}{', ...' * (len(order) > 20)}."
            )
        return places


@record("stats.Design")
class Design(NamedTuple):
    """A table begins with the `inputs` columns that the predictors need, and then those of the response.

    `columns` names the inputs, if they have names. Without a `formula`, they are the predictors as they are.
    Each of the `blocks` is a product of factors, with whether each leaves out its reference level.
    """

    columns: list[str] | None
    inputs: int
    intercept: bool
    formula: Formula | None
    blocks: list[list[tuple[str, bool]]]
    levels: dict[str, Levels]
    moments: dict[str, tuple[float, float]]

    @property
    def width(self) -> int:
        return self.inputs if self.formula is None else sum(map(self.block_width, self.blocks))

    @property
    def table_width(self) -> int:
        return self.inputs + (1 if self.formula is None else len(self.formula.response_columns))

    @property
    def spans_constant(self) -> bool:
        whole = (
            all(label in self.levels and not reduced for label, reduced in block) for block in self.blocks
        )
        return self.intercept or any(whole)

    def find_cutoff_factors(self, of_inputs: Floats) -> Floats:
        """That of each predictor. Rounding hides no dependence between several functions of one input."""
        if self.formula is None:
            return of_inputs[: self.inputs]
        nodes = {label: self.node(label) for block in self.blocks for label, _ in block}
        uses = Counter(name for node in nodes.values() for name in set(node.columns()))

        def find_factor(node: Node) -> float:
            own = [of_inputs[self.position(name)] for name in node.columns() if uses[name] == 1]
            if node.kind == "category" or (factor := max(own, default=1.0)) == 1:
                return 1.0
            # A centred column keeps the rounding that went with its mean.
            mean, deviation = self.moments[node.value] if node.kind in ("center", "scale") else (0, 1)
            return float(factor * np.hypot(1, mean / (deviation or np.inf)))

        by_block = [max(find_factor(nodes[label]) for label, _ in block) for block in self.blocks]
        return np.repeat(by_block, list(map(self.block_width, self.blocks)))

    def find_sort_keys(self) -> Any:
        """Of predictors that depend on each other, the one with the highest key is aliased.

        That is their order, except that in each term a reference level that the formula names comes last.
        """
        if self.formula is None:
            return np.arange(self.inputs)
        sort_keys = [np.zeros(0)]
        for at, block in enumerate(self.blocks):
            is_reference = np.zeros(1, bool)
            for label, reduced in (factor for factor in block if factor[0] in self.levels):
                node, places = self.node(label), np.arange(reduced, len(self.levels[label].labels))
                is_named = node.kind == "category" and node.value is not None
                is_reference = np.logical_or.outer(is_named & (places == 0), is_reference).ravel()
            sort_keys.append(2 * at + is_reference)
        return np.concatenate(sort_keys)

    def names(self) -> list[str]:
        """Of the predictors, without the intercept."""
        if self.formula is None:
            return self.columns or [f"x{position}" for position in range(self.inputs)]

        def labelled(label: str, reduced: bool) -> list[str]:
            if label not in self.levels:
                return [label]
            if is_indicators(label):
                return [
                    f"{self.node(label).columns()[0]}::{each}" for each in self.levels[label].labels[reduced:]
                ]
            return [f"{label}[{'T.' * reduced}{level}]" for level in self.levels[label].labels[reduced:]]

        return [
            ":".join(reversed(names))
            for block in self.blocks
            for names in itertools.product(*(labelled(*factor) for factor in reversed(block)))
        ]

    def matrix(self, batch: Floats, response: bool) -> Floats:
        """The predictors of these rows, and if wanted the response after them."""
        if self.formula is None:
            return batch[:, : self.inputs + response]
        matrix, start = np.zeros((self.width + response, len(batch))), 0
        values: dict[str, Any] = {
            label: self.factor(label, batch) for block in self.blocks for label, _ in block
        }
        values |= {
            label: self.levels[label].places(values[label], label) for label in values.keys() & self.levels
        }
        for block in self.blocks:
            product = math.prod(values[label] for label, _ in block if label not in self.levels)
            place: Any = 0
            present: Any = True
            stride = 1
            for label, reduced in block:
                if label in self.levels:
                    place, present = (
                        place + stride * (values[label] - reduced),
                        present & (values[label] >= reduced),
                    )
                    stride *= len(self.levels[label].labels) - reduced
            if not np.ndim(place):
                matrix[start] = product
            elif stride:
                matrix[start + place * present, np.arange(len(batch))] = product * present
            start += stride
        if response:
            matrix[-1] = self.factor(self.formula.response, batch)
        return matrix.T

    def only(self, kept: Sequence[bool]) -> "Design":
        """For new rows: these of its columns, in whole blocks, from the inputs that they need."""
        if all(kept):
            return self
        if self.formula is None:
            columns = list(itertools.compress(self.names(), kept))
            return self._replace(columns=self.columns and columns, inputs=len(columns))
        starts = itertools.accumulate(map(self.block_width, self.blocks), initial=0)
        blocks = [block for block, start in zip(self.blocks, starts, strict=False) if kept[start]]
        columns = list(
            {name: None for block in blocks for label, _ in block for name in self.node(label).columns()}
        )
        return self._replace(columns=columns, inputs=len(columns), blocks=blocks)

    def usable(self, batch: Floats) -> Any:
        """The rows whose predictors are finite, and whose levels were fitted."""
        usable = np.ones(len(batch), bool)
        for label in {label for block in self.blocks for label, _ in block}:
            with np.errstate(all="ignore"):
                values = self.node(label).evaluate(partial(self._column, batch), self.moments)
            usable &= (
                np.isin(values, self.levels[label].keys) if label in self.levels else np.isfinite(values)
            )
        return usable

    def node(self, label: str) -> Node:
        assert self.formula is not None
        return parse_factor(self.formula.expressions[label])

    def factor(self, label: str, batch: Floats, node: Node | None = None) -> Floats:
        """The values of a factor, or of a `node` in it."""
        node, column = node or self.node(label), partial(self._column, batch)
        with np.errstate(all="ignore"):
            values: Floats = node.evaluate(column, self.moments)
        if node.kind != "column" and not np.isfinite(values).all():
            row = np.argmin(np.isfinite(values))
            where = ", ".join(f"{name} = {column(name)[row]:g}" for name in dict.fromkeys(node.columns()))
            raise InputError(
                f"{label} is not finite where {where}. Change the formula, or leave out such rows."
            )
        return values

    def position(self, name: str) -> int:
        assert self.formula is not None and self.columns is not None
        if name in self.columns:
            return self.columns.index(name)
        return self.inputs + self.formula.response_columns.index(name)

    def _column(self, batch: Floats, name: str) -> Floats:
        return batch[:, self.position(name)]

    def block_width(self, block: list[tuple[str, bool]]) -> int:
        return math.prod(len(self.levels[label].labels) - cut for label, cut in block if label in self.levels)


def plain_design(columns: list[str] | None, inputs: int, intercept: bool) -> Design:
    return Design(columns, inputs, intercept, None, [], {}, {})
