"""A result is declared once. Its JSON, its tables and its stored form follow from that."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

import numpy as np

from tallgrass.display.charts import Chart
from tallgrass.display.tables import TextTable, render, render_html
from tallgrass.errors import ConvergenceWarning, StoreError
from tallgrass.store.records import Json, plain, record
from tallgrass.store.saving import save_alone

R = TypeVar("R", bound="Result")

_MOST_PRINTED_COLUMNS = 8


def array(*dims: str, shown: bool = True) -> Any:
    """Declare an array field by its dimensions. A value with fewer axes takes the first of them.

    Within a result, dimensions of one name have one size.
    """
    return dataclasses.field(metadata={"dims": dims, "shown": shown})


def hidden(default: Any = dataclasses.MISSING) -> Any:
    """Declare a field that is stored, but neither printed nor part of `to_dict()`."""
    return dataclasses.field(default=default, metadata={"hidden": True})


def if_any(*, default: Any, kw_only: bool = True) -> Any:
    """Declare a field that is printed, and part of `to_dict()`, only where it is not 0 or False."""
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"if any": True})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(array, hidden, if_any))
def result(name: str) -> Callable[[type[R]], type[R]]:
    """Make a subclass of `Result` a frozen dataclass that is stored under this name."""
    return lambda cls: record(name)(dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls))


class Result:
    """What every operation returns. The methods with an underscore are for subclasses to override."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    # The Zarr group of the array fields; the root if empty.
    _group: ClassVar[str] = ""

    def to_dict(self) -> dict[str, Json]:
        """The small fields, ready for JSON. Values that are not finite become None."""
        return {field.name: plain(getattr(self, field.name)) for field in self._public_fields()}

    def __repr__(self) -> str:
        return render(type(self).__name__, self._tables(), self._full_warning())

    def _repr_html_(self) -> str:
        return render_html(type(self).__name__, self._tables(), self._full_warning())

    def plot(self) -> Any:
        """A Matplotlib figure. Of per-row fields and of draws, it reads only a sample."""
        from tallgrass.display.figures import figure_of

        return figure_of(self._charts(), self._full_warning())

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Store it in a folder of its own, without its input and its per-row fields. `load` opens it."""
        save_alone(self, path, overwrite, vars(self).get("_inherited_warnings", []), self._call)

    def _charts(self) -> list[Chart]:
        return []

    def _columns(self) -> Mapping[str, Any]:
        """What `export` writes, beside per-row fields: by default, the arrays along the first dimension."""
        arrays = {
            field.name: (field.metadata["dims"][0], value)
            for field in self._public_fields()
            if "dims" in field.metadata and np.ndim(value := getattr(self, field.name))
        }
        along = next((dim for dim, _ in arrays.values()), "")
        labels = {along: np.array(self._labels()[along])} if along in self._labels() else {}
        return labels | {
            name: value
            for name, (dim, value) in arrays.items()
            if dim == along and name not in ("names", "states")
        }

    def _warning(self) -> str | None:
        """Why the result should not be trusted and what to try, or None."""
        return None

    def _inherit(self, found: Sequence[str], call: Mapping[str, str]) -> None:
        """Note the warnings of the results that this one was computed from, and the call in words."""
        vars(self).update(_inherited_warnings=list(found), _described_call=dict(call))

    @property
    def _call(self) -> dict[str, str]:
        return dict(vars(self).get("_described_call", {}))

    def _full_warning(self) -> str | None:
        return "\n".join(filter(None, [self._warning(), *vars(self).get("_inherited_warnings", ())])) or None

    def _deliver(self) -> Any:
        """What a public function returns, with the warning at the line that called it."""
        if warning := self._full_warning():
            warnings.warn(warning, ConvergenceWarning, stacklevel=3)
        return self._value()

    def _verdict(self) -> str:
        """How far the result can be trusted, for a list of jobs."""
        if warning := self._full_warning():
            return f"not converged. {warning}"
        fields = vars(self)
        if isinstance(fields.get("rank"), int | np.integer):
            return f"rank {fields['rank']:,}"
        return "converged" if fields.get("converged") is True else ""

    def _labels(self) -> Mapping[str, Any]:
        """Names for the positions along a dimension, by dimension."""
        columns = getattr(self, "columns", None)
        return {"column": columns} if columns else {}

    def _value(self) -> Any:
        """What the caller gets, where the interface returns something else than the result."""
        return self

    @classmethod
    def _unfinished(cls, location: str, arguments: Mapping[str, Json], arrays: Mapping[str, Any]) -> Self:
        """The part of a job that can be read before it ends, given its finished segments."""
        raise StoreError(f"The job in {location} has not finished. Run the same command again to resume it.")

    def _tables(self) -> list[TextTable]:
        """The scalars, then one table for each dimension that has arrays along it."""
        scalars: list[list[object]] = []
        along: dict[str, dict[str, Any]] = {}
        for field in self._public_fields():
            value = getattr(self, field.name)
            if isinstance(value, bool | int | float | str | np.generic):
                scalars.append([field.name, value])
            elif isinstance(value, np.ndarray) and field.metadata.get("shown"):
                columns = self._printed_columns(field.name, value, field.metadata["dims"])
                if columns:
                    along.setdefault(field.metadata["dims"][0], {}).update(columns)
                else:
                    scalars.append([field.name, value[()] if value.ndim == 0 else f"array {value.shape}"])
        tables = [TextTable(None, scalars)]
        for dim, columns in along.items():
            labels = self._labels().get(dim, range(len(next(iter(columns.values())))))
            tables.append(TextTable([dim, *columns], list(zip(labels, *columns.values(), strict=True))))
        return tables

    def _whole_tables(self) -> list[TextTable]:
        """For a report: the printed ones with all their rows, and then the arrays that those leave out."""
        left_out = {
            field.name: (field.metadata["dims"], value)
            for field in self._public_fields()
            if "dims" in field.metadata and isinstance(value := getattr(self, field.name), np.ndarray)
            if value.ndim
            and not (
                field.metadata["shown"] and self._printed_columns(field.name, value, field.metadata["dims"])
            )
        }
        scalars, *others = self._tables()
        tables = [
            scalars._replace(rows=[row for row in scalars.rows if not _is_placeholder(row, left_out)]),
            *others,
        ]
        along: dict[tuple[str, int], dict[str, Any]] = {}
        for name, (dims, value) in left_out.items():
            if value.ndim == 1:
                along.setdefault((dims[0], len(value)), {})[name] = value
            else:
                tables.append(self._tabulate_matrix(name, dims, value))
        for (dim, size), columns in along.items():
            rows = zip(self._label_positions(dim, size), *columns.values(), strict=True)
            tables.append(TextTable.of_many([dim, *columns], rows, size))
        return [each._replace(whole=True) for each in tables]

    def _tabulate_matrix(self, name: str, dims: tuple[str, ...], value: Any) -> TextTable:
        """With its longer side downwards. The cells of a field are one side."""
        matrix = value.reshape(-1, 1) if len(dims) == 1 else value.reshape(len(value), -1)
        down, across = dims[0], dims[1] if dims[1:] else ""
        if matrix.shape[1] > len(matrix):
            matrix, down, across = matrix.T, across, down
        header = [down, *(f"{across} {each}" for each in self._label_positions(across, matrix.shape[1]))]
        rows = (
            [label, *row] for label, row in zip(self._label_positions(down, len(matrix)), matrix, strict=True)
        )
        return TextTable.of_many(header, rows, len(matrix))._replace(title=name)

    def _label_positions(self, dim: str, size: int) -> Any:
        labels = self._labels().get(dim, ())
        return labels if len(labels) == size else range(size)

    def _printed_columns(self, name: str, value: Any, dims: tuple[str, ...]) -> dict[str, Any]:
        if value.ndim == 1:
            return {name: value}
        if value.ndim == 2 and value.shape[1] <= _MOST_PRINTED_COLUMNS:
            labels = self._labels().get(dims[1], range(value.shape[1]))
            return {f"{name}[{label}]": column for label, column in zip(labels, value.T, strict=True)}
        return {}

    def _public_fields(self) -> list[dataclasses.Field[Any]]:
        shown = [field for field in dataclasses.fields(self) if not field.metadata.get("hidden")]
        rare = [field for field in shown if field.metadata.get("if any")]
        return [
            *(field for field in shown if field not in rare),
            *(field for field in rare if getattr(self, field.name)),
        ]


def _is_placeholder(row: Sequence[object], arrays: Mapping[str, object]) -> bool:
    return row[0] in arrays and isinstance(row[1], str)
