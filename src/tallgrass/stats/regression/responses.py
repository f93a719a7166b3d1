"""The result of a regression with several responses, which share its passes and its penalty."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tallgrass.blas import one_blas_thread
from tallgrass.data.block import RowMap
from tallgrass.data.dask_array import da
from tallgrass.data.read import Data, Missing
from tallgrass.display.charts import Bars, Chart
from tallgrass.display.tables import TextTable
from tallgrass.engine.results import Application, Labelled, array, hidden, if_any, origin_of, per_row, result
from tallgrass.errors import InputError, StoreError
from tallgrass.linalg.core.small import Floats
from tallgrass.stats.regression.inference import Estimates
from tallgrass.stats.regression.model import FittedModel
from tallgrass.stats.regression.result import Regression, draw_penalties

if TYPE_CHECKING:
    import pandas as pd

_SHARED = ("cov", "clusters", "absorbed", "singletons", "disconnected", "first stage")


@result("stats.Regressions")
class Regressions(Labelled):
    """`coef` and `stderr` have a column for each response, and `fits["y"]` is one's whole `Regression`.

    `cv_errors` has each of the `penalties`' error, averaged over the responses.
    """

    names: list[str]
    responses: list[str]
    coef: Floats = array("term", "response")
    stderr: Floats | None = array("term", "response")
    r2: Floats = array("response")
    nobs: int
    dropped: int
    ridge: float
    penalties: Floats | None = array("penalty")
    cv_errors: Floats | None = array("penalty")
    _model: FittedModel = hidden()
    _estimates: Estimates | None = hidden()
    converged: bool | None = None
    notes: Sequence[str] = if_any(default=())

    @classmethod
    def _of_fit(cls, responses: list[str], model: FittedModel, estimates: Estimates) -> Regressions:
        coef, stderr, notes = [], [], list[str]()
        for at, response in enumerate(responses):
            fields = estimates.find_fields(model, at)
            coef.append(fields["coef"])
            stderr.append(fields["stderr"])
            notes += [f"{response}: {note}" for note in fields["notes"]]
        shared = "names", "nobs", "dropped", "ridge", "penalties", "cv_errors", "converged"
        return cls(
            responses=responses,
            coef=np.column_stack(coef),
            stderr=np.column_stack(stderr),
            r2=estimates.figures["r2"],
            _model=model,
            _estimates=estimates,
            notes=notes,
            **{name: estimates.common[name] for name in shared},
        )

    def __getitem__(self, response: str | int) -> Regression:
        """The fit of one response, by its name or its position."""
        if self._estimates is None:
            raise StoreError("These fits were stored without their errors. Fit them again.")
        count = len(self.responses)
        if not (response in self.responses or response in range(-count, count)):
            raise InputError(
                f"There is no response {response!r}. They are: {', '.join(self.responses[:20])}."
            )
        at = self.responses.index(response) if isinstance(response, str) else response % count
        with one_blas_thread():
            fields = self._estimates.find_fields(self._model, at)
        fields["dropped"] = self.dropped
        fit = Regression(**fields, filtered=self.filtered, _grid=self._grid, _recipe=self._recipe)
        replace(origin_of(self), kept={}).attach(fit)
        fit._inherit(vars(self).get("_inherited_warnings", []), self._call)
        return fit

    def __iter__(self) -> Iterator[str]:
        return iter(self.responses)

    def __len__(self) -> int:
        return len(self.responses)

    def summary(self) -> pd.DataFrame:
        """The coefficients, with a row for each term."""
        import pandas as pd

        return pd.DataFrame(self.coef, pd.Index(self.names, name="term"), self.responses)

    def predict(self, data: Data, missing: Missing = "error") -> da.Array:
        """A row of the responses' fitted means for each row of other data, lazily."""
        return self._applied(data).lazily(missing)

    @per_row("response")
    def fitted(self) -> RowMap:
        """The fitted means of each row."""
        return RowMap(self._model.find_fitted, (len(self.responses),))

    def _applied(self, data: Data) -> Application:
        return self._model.apply(self, data)

    def _warning(self) -> str | None:
        return "\n".join(self._estimates.common["problems"] if self._estimates else ()) or None

    def _tables(self) -> list[TextTable]:
        """With what the first response's fit says of the rows, the effects and the instruments."""
        scalars, *others = super()._tables()
        own = self[0]._tables()[0].rows if self._estimates else []
        shared = [row for row in own if str(row[0]).startswith(_SHARED)]
        return [scalars._replace(rows=[*scalars.rows, *shared]), *others]

    def _whole_tables(self) -> list[TextTable]:
        tables = super()._whole_tables()
        for response in self.responses if self._estimates else ():
            scalars, *others = self[response]._whole_tables()
            tables += [scalars._replace(rows=[["response", response], *scalars.rows]), *others]
        return tables

    def _charts(self) -> list[Chart]:
        return [Bars("Explained", "R²", "response", self.responses, self.r2), *draw_penalties(self)]

    def _labels(self) -> Mapping[str, Any]:
        return {"term": self.names, "response": self.responses}
