"""The steps that prepared a table, as a result keeps them."""

from typing import Any, NamedTuple

from tallgrass.data.expressions.parsing import parse_expression
from tallgrass.data.grid import Grid
from tallgrass.store.records import record


@record("data.Inputs")
class Inputs(NamedTuple):
    """The columns that a step or a fit takes: by their `names`, else on a `grid`, else by position."""

    names: list[str] | None
    width: int
    grid: Grid | None = None


@record("data.Step")
class Step(NamedTuple):
    """Of "assign", `name` is the column and `argument` its expression. Any other verb `takes` all columns.

    Of "map", they are the function's name and the function, which is never stored.
    """

    verb: str
    name: str
    argument: Any
    takes: Inputs | None = None
    # Whether the column was there before.
    replaces: bool = False
    # Of a function's code.
    digest: str = ""

    def is_like(self, other: "Step") -> bool:
        """Whether it does the same to a table of the same columns."""
        if self[:2] != other[:2] or self.digest != other.digest:
            return False
        if self.verb == "assign":
            return parse_expression(self.argument) == parse_expression(other.argument)
        return self.verb == "map" or bool(self.argument == other.argument)

    def stored(self) -> "Step":
        return self._replace(argument=None) if self.verb == "map" else self


@record("data.Recipe")
class Recipe(NamedTuple):
    """`columns` are those that a fit chose after the steps, of data that has no names of its own.

    `variable`, `na` and `decimal` are how its input was read, and `text` names the columns that held text.
    `response` has the steps of one that was given apart.
    """

    steps: tuple[Step, ...] = ()
    columns: list[str] | None = None
    variable: str | None = None
    na: tuple[str, ...] | None = None
    response: tuple[Step, ...] = ()
    decimal: str | None = None
    text: tuple[str, ...] = ()
