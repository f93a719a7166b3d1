"""The result of a mixed model, and its values for each row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import special

from tallgrass.arguments import check_alpha
from tallgrass.data.block import RowMap
from tallgrass.data.dask_array import da
from tallgrass.data.read import Data, Missing
from tallgrass.data.source import Batch
from tallgrass.display.charts import Bars, Chart, Points, label
from tallgrass.display.tables import TextTable
from tallgrass.engine.results import (
    Application,
    Json,
    Labelled,
    array,
    hidden,
    if_any,
    per_row,
    plain,
    record,
    result,
    spread,
)
from tallgrass.linalg.core.small import Floats, dense
from tallgrass.stats.mixed.formula import RandomTerms
from tallgrass.stats.mixed.inference import Satterthwaite, VarianceComponents, list_pairs
from tallgrass.stats.regression.groups import hash_ids
from tallgrass.stats.regression.ids import check_ids_of
from tallgrass.stats.regression.linear_fit import LinearFit
from tallgrass.stats.regression.model import Effect
from tallgrass.stats.regression.result import draw_residuals
from tallgrass.stats.regression.wald import WaldTest, wald_test

if TYPE_CHECKING:
    import pandas as pd

_MOST_DRAWN_LEVELS, _MOST_DRAWN_TERMS = 1000, 6


@record("stats.MixedModel")
class MixedModel(NamedTuple):
    """Each of the `effects` has its levels' values for each term."""

    layout: RandomTerms
    fit: LinearFit
    effects: list[Effect]

    def predict(self, is_new: bool, batch: Batch) -> Floats:
        """The ids follow the predictors and, unless the rows are new, the response."""
        layout, design, batch = self.layout, self.layout.observations.design, np.asarray(dense(batch), float)
        matrix, first = design.matrix(batch, response=False), design.inputs if is_new else design.table_width
        means = self.fit.predict(matrix[:, layout.fixed.columns]) + matrix[:, layout.offsets].sum(axis=1)
        for effect, blocks in zip(self.effects, layout.blocks, strict=True):
            places = effect.levels.places(hash_ids(batch[:, first : (first := first + len(effect.columns))]))
            z = np.hstack([each.take(matrix) for each in blocks])
            means += np.where(places < 0, 0, np.einsum("ij,ij->i", z, effect.levels.sums[places]))
        return np.asarray(means)

    def find_residuals(self, batch: Batch) -> Floats:
        return self.layout.observations.read(batch)[0][:, -1] - self.predict(False, batch)


@result("stats.Mixed")
class Mixed(Labelled):
    """A linear mixed model. Each fixed effect is tested on its own `df`, which are Satterthwaite's.

    `sigma` is the deviation of the noise, and `levels` counts those of each grouping. A fit is `singular` if
    a variance is 0 or a correlation is ±1, and its `notes` say which. With `reml`, the `log_likelihood` is
    the restricted one. An iterative fit has so many `probes`, and a standard error for that.
    """

    names: list[str]
    coef: Floats = array("term")
    stderr: Floats = array("term")
    df: Floats = array("term")
    tvalues: Floats = array("term")
    pvalues: Floats = array("term")
    sigma: float
    nobs: int
    dropped: int
    levels: dict[str, int]
    reml: bool
    log_likelihood: float
    aic: float
    bic: float
    aliased: list[str]
    singular: bool
    method: str
    iterations: int
    converged: bool
    model: MixedModel = hidden()
    _components: list[VarianceComponents] = hidden()
    _errors: Satterthwaite = hidden()
    probes: int = if_any(default=0)
    log_likelihood_error: float = if_any(default=0.0)
    notes: Sequence[str] = if_any(default=())
    problems: Sequence[str] = if_any(default=())

    @cached_property
    def sd(self) -> dict[str, pd.Series]:
        """For each grouping, the standard deviation of each term."""
        import pandas as pd

        return {
            name: pd.Series(np.sqrt(np.diag(each.covariance)), terms, name=name)
            for name, terms, each in self._groupings
        }

    @cached_property
    def correlations(self) -> dict[str, pd.DataFrame]:
        """For each grouping, those of its terms. A term with no variance has NaN."""
        import pandas as pd

        return {
            name: pd.DataFrame(each.find_correlations(), terms, terms)
            for name, terms, each in self._groupings
        }

    @cached_property
    def effects(self) -> dict[str, pd.DataFrame]:
        """For each grouping, the conditional mean of each level's effects."""
        return {
            name: effect.label_frame(terms)
            for (name, terms, _), effect in zip(self._groupings, self.model.effects, strict=True)
        }

    def summary(self, alpha: float = 0.05) -> pd.DataFrame:
        """A row for each fixed effect: coef, stderr, df, t, p, and the bounds at confidence 1 - alpha."""
        import pandas as pd

        return pd.DataFrame(self._list_terms(alpha), pd.Index(self.names, name="term"))

    def components(self, alpha: float = 0.05) -> pd.DataFrame:
        """A row for each deviation or correlation: its estimate, and its bounds at confidence 1 - alpha.

        Then follow the variance or covariance, its standard error, and the error that the probes add to it.
        """
        import pandas as pd

        header, *rows = self._list_components(alpha)
        return pd.DataFrame(rows, columns=header).set_index(header[:2])

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """Each fixed effect's lower and upper bound, at confidence 1 - alpha."""
        margin = -special.stdtrit(self.df, check_alpha(alpha) / 2) * self.stderr
        return np.column_stack([self.coef - margin, self.coef + margin])

    def cov_params(self) -> Floats:
        """The covariance of the fixed effects."""
        loadings = self._errors.loadings + 0 * self.stderr[:, None]
        return loadings @ self._errors.covariance @ loadings.T

    def wald(self, constraints: str) -> WaldTest:
        """Test linear constraints together, such as "a = b, c = 0", by F."""
        covariance, find_df = self.cov_params(), self._errors.find_joint_df
        return wald_test(constraints, self.names, self.coef, covariance, find_df, 0 * covariance)

    def predict(self, data: Data, missing: Missing = "error") -> da.Array:
        """The mean of each row of other data given its levels' effects, lazily. A new level has none."""
        return self._applied(data).lazily(missing)

    @per_row()
    def fitted(self) -> RowMap:
        """The mean of each row, given its levels' effects."""
        return RowMap(partial(self.model.predict, False))

    @per_row()
    def residuals(self) -> RowMap:
        """The response minus that mean."""
        return RowMap(self.model.find_residuals)

    def to_dict(self) -> dict[str, Json]:
        header, *rows = self._list_components(0.05)
        return super().to_dict() | {
            "components": plain([dict(zip(header, row, strict=True)) for row in rows])
        }

    @property
    def _groupings(self) -> list[tuple[str, list[str], VarianceComponents]]:
        layout = self.model.layout
        return [(name, layout.name_terms(at), self._components[at]) for at, name in enumerate(layout.names)]

    def _list_terms(self, alpha: float) -> dict[str, Floats]:
        columns = self.coef, self.stderr, self.df, self.tvalues, self.pvalues, *self.conf_int(alpha).T
        return dict(zip(("coef", "stderr", "df", "t", "p", "low", "high"), columns, strict=True))

    def _list_components(self, alpha: float) -> list[list[Any]]:
        """With a header."""
        rows: list[list[Any]] = [
            ["group", "term", "estimate", "low", "high", "variance", "stderr", "probe_error"]
        ]
        sizes = [[len(each.columns) + each.intercept for each in own] for own in self.model.layout.blocks]
        groupings = [*self._groupings, ("Residual", [""], self._components[-1])]
        for (name, terms, each), own in zip(groupings, [*sizes, [1]], strict=True):
            estimates = each.find_correlations()
            np.fill_diagonal(estimates, np.sqrt(np.diag(each.covariance)))
            figures = estimates, *each.find_bounds(check_alpha(alpha)), *each[:3]
            for one, other in list_pairs(own):
                term = terms[one] if one == other else f"cor({terms[one]}, {terms[other]})"
                rows.append([name, term, *(float(figure[one, other]) for figure in figures)])
        return rows

    def _applied(self, data: Data) -> Application:
        model, ids = self.model, [name for each in self.model.effects for name in each.columns]
        found = model.layout.observations.apply(self, data, RowMap(partial(model.predict, True)), ids)
        return check_ids_of(found, model.effects)

    def _warning(self) -> str | None:
        return "\n".join(self.problems) or None

    def _labels(self) -> Mapping[str, Any]:
        return {"term": self.names}

    def _tables(self) -> list[TextTable]:
        scalars: list[Any] = [*super()._tables()[0].rows, *(["note", each] for each in self.notes)]
        scalars += [[f"levels of {name}", count] for name, count in self.levels.items()]
        terms = self._list_terms(0.05)
        header, *rows = (row if self.probes else row[:-1] for row in self._list_components(0.05))
        return [
            TextTable(None, scalars),
            TextTable(["term", *terms], list(zip(self.names, *terms.values(), strict=True))),
            TextTable(header, rows),
        ]

    def _charts(self) -> list[Chart]:
        first = int(self.model.layout.fixed.intercept and len(self.names) > 1)
        terms = self.names[first:], self.coef[first:], self.conf_int()[first:]
        effects = [
            _draw_effects(f"{label(term)} by {label(name)}", values)
            for (name, own, _), effect in zip(self._groupings, self.model.effects, strict=True)
            for term, values in zip(own, effect.levels.sums.T, strict=True)
        ]
        fixed = [Bars("Fixed effects, with 95% intervals", "", "", *terms)] if self.names else []
        return [*fixed, *effects[:_MOST_DRAWN_TERMS], *draw_residuals(self)]


def _draw_effects(title: str, values: Floats) -> Chart:
    ranks = spread(len(values), _MOST_DRAWN_LEVELS)
    points = np.column_stack([special.ndtri((ranks + 0.5) / len(values)), np.sort(values)[ranks]])
    return Points(title, "normal quantile", "effect", points)
