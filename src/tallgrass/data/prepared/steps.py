"""The steps that prepare a table, and what a result keeps of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from tallgrass.data.expressions.parsing import parse_expression
from tallgrass.data.grid import Grid
from tallgrass.data.source import Runs, Source
from tallgrass.store.records import Json, record

if TYPE_CHECKING:
    from tallgrass.data.table import Table

# (name of the step, table, leaf, merge) -> the merged value
Fold = Callable[[str, "Table", Callable[[Any], Any], Callable[[Any, Any], Any]], Any]
# In place of the digest of a function that its user vouches for.
AS_FITTED = "as fitted"


@record("data.Inputs")
class Inputs(NamedTuple):
    """The columns that a step or a fit takes: by their `names`, else on a `grid`, else by position."""

    names: list[str] | None
    width: int
    grid: Grid | None = None


@record("data.Step")
class Step(NamedTuple):
    """Of "assign", `name` is the column and `argument` its expression. Any other verb `takes` all columns.

    Of "map", they are the function's name and the function, which is never stored. Of "normalize", they are
    "l2" or nothing, and the total. Of "fill", the argument is a number or "mean".
    """

    verb: str
    name: str
    argument: Any
    takes: Inputs | None = None
    # Whether the column was there before.
    replaces: bool = False
    # Of a function's code.
    digest: str = ""
    # What "fill" has learnt.
    means: Any = None

    def is_like(self, other: Step) -> bool:
        """Whether it does the same to a table of the same columns."""
        if self[:2] != other[:2] or self.digest != other.digest:
            return False
        if self.verb == "assign":
            return parse_expression(self.argument) == parse_expression(other.argument)
        return self.verb == "map" or bool(self.argument == other.argument)

    def stored(self) -> Step:
        return self._replace(argument=None) if self.verb == "map" else self


@record("data.Recipe")
class Recipe(NamedTuple):
    """`columns` are those that a fit chose after the steps, of data that has no names of its own.

    `variable`, `na` and `decimal` are how its input was read, and `text` names the columns that held text.
    `response` has the steps of one that was given apart, and `verbatim` is as a table's.
    """

    steps: tuple[Step, ...] = ()
    columns: list[str] | None = None
    variable: str | None = None
    na: tuple[str, ...] | None = None
    response: tuple[Step, ...] = ()
    decimal: str | None = None
    text: tuple[str, ...] = ()
    verbatim: bool = False


class DerivedSource(Source):
    """One whose rows a step computes from those of its `inputs`. It is `pending` until it has learnt."""

    step: Step
    inputs: Table
    pending = False

    @property
    def rows(self) -> int:  # type: ignore[override]
        return self.inputs.rows

    def over(self, inputs: Table) -> DerivedSource:
        """The same, of other sources."""
        raise NotImplementedError

    def describe(self) -> Json:
        """What it does to its inputs."""
        raise NotImplementedError

    def find_live_runs(self) -> Runs | None:
        """Of a filter: those in which a row may pass."""
        return None

    def learn(self, fold: Fold) -> DerivedSource:
        return self

    def outline(self) -> DerivedSource:
        """For planning, without learning."""
        return self
