"""A fit with effects, instruments, an offset or a link: its steps, and its statistics."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tallgrass.data.table import Table
from tallgrass.engine.plan import Cost
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core.small import Floats, column_norms, nonzero, norm
from tallgrass.linalg.core.summarize import summary_cost
from tallgrass.stats.formula.design import INTERCEPT
from tallgrass.stats.formula.parts import ENDOGENOUS, RESPONSE, Parts
from tallgrass.stats.formula.terms import OFFSET
from tallgrass.stats.regression import inference
from tallgrass.stats.regression.families import FAMILIES
from tallgrass.stats.regression.linear_fit import LinearFit, factor_of
from tallgrass.stats.regression.observations import Observations, design_of
from tallgrass.stats.regression.predictor import Predictor, effects_of
from tallgrass.stats.regression.projection import Problem, Projected, added_up, projected
from tallgrass.stats.regression.roles import Roles
from tallgrass.stats.regression.sandwich import LEVERAGE_POWERS, meat_of, small_sample_factor
from tallgrass.stats.regression.scoring import Scoring, Totals
from tallgrass.stats.regression.stages import Stages, StageScores, in_one_stage, staged

if TYPE_CHECKING:
    from tallgrass.stats.effects.levels import Found, Separation


class _Solution(NamedTuple):
    """The errors follow from the `stages` of the last least-squares `problem`, whose residuals have the norms
    `units`. `fit` has the coefficients, and `values` the levels' effects, which have no finite value if some
    change of them is `separating`."""

    problem: Problem
    projection: Projected
    stages: Stages
    units: Floats
    fit: LinearFit
    values: Floats | None
    slack: Floats | None
    iterations: int
    problems: list[str]
    separating: Floats | None = None


class Estimator(NamedTuple):
    """Without a `family` it is least squares. `absorb` names an effect that is not in the `parts`, or is
    empty."""

    roles: Roles
    parts: Parts
    absorb: str | None
    family: str | None
    ridge: float
    cov: str
    tol: float
    max_iter: int

    @property
    def effects(self) -> list[list[str]]:
        return self.parts.effects if self.absorb is None else [[self.absorb]]

    def check(self) -> None:
        has_instruments = ENDOGENOUS in self.parts.kinds
        if RESPONSE in self.parts.kinds:
            raise InputError(
                "With effects, instruments, an offset or a family, there can be only one response."
            )
        if has_instruments and (self.family or self.ridge or self.absorb is not None):
            raise InputError("Instruments are for regress, without ridge. Put any effects between the bars.")
        if self.cov in LEVERAGE_POWERS and (self.effects or has_instruments):
            raise InputError(
                f'cov="{self.cov}" needs leverages, which effects and instruments lack. Use "hc1".'
            )

    def cost(self, table: Table) -> Cost:
        """As if the main effect had a level for every ten rows, up to a million."""
        count, further = len(self.effects), (self.cov != "classical") + bool(self.effects)
        cost, levels = summary_cost(table), 8 * min(table.rows // 10, 10**6) * table.width * bool(count)
        cells, rounds = min(table.rows * count, 1 << 25) * 14 * (count > 1), (2, 8) if self.family else (0, 2)
        return cost.more(further + rounds[0], further + rounds[1])._replace(
            memory=cost.memory + 4 * levels,
            held=3 * levels + cells,
            stored=cost.stored + 2 * levels,
            row=8,
            libraries=130_000_000 * bool(count),
            files=6 * count,
        )

    @np.errstate(all="ignore")
    def fields(self, run: Run, table: Table) -> dict[str, Any]:
        """Those of the result."""
        design, kinds = self.parts.coded(design_of(run, table, self.roles))
        observations = Observations(self.roles, design, None)
        offsets, columns = (
            [at for at, kind in enumerate(kinds) if (kind == OFFSET) == want] for want in (True, False)
        )
        if not (columns or self.roles.intercept):
            raise InputError("The model has neither predictors nor an intercept, so there is nothing to fit.")
        aliasing = observations.find_cutoff_factors(table)[[*columns, -1]], design.find_sort_keys()[columns]
        problem = Problem(observations, offsets, None, self.tol, self.max_iter, *aliasing)
        problem, levels = self._with_levels(run, table, problem)
        names = list(map(design.names().__getitem__, columns))
        if self.family is None:
            found = self._least_squares(run, table, problem, [kinds[at] for at in columns], names)
        else:
            found, levels = self._without_separated(run, table, problem, names, levels)
        absorbed = self._count_absorbed(levels)
        by_levels = None if not levels or levels.clusters is None else levels.order.index(levels.clusters)
        fields, covariance = self._statistics(run, table, found, absorbed, names, by_levels)
        effects = effects_of(self.effects, levels, found.values, found.slack) if levels else []
        regressors, residual = [columns[at] for at in found.stages.regressors], found.projection.residual
        left_out = {"singletons": levels.singletons, "separated": levels.separated} if levels else {}
        missed = (
            f"The effects reached a residual of {residual:.1e}, and not {self.tol:g}, in {self.max_iter:,} "
            "iterations: few rows join their levels. Raise max_iter."
        )
        problems = found.problems + [missed] * (not residual <= self.tol)
        iterates = bool(self.family or self.effects[1:])
        return (
            fields
            | left_out
            | {
                "dropped": table.rows - fields["nobs"] - sum(left_out.values()),
                "absorbed": sum(int(each.sum()) for each in levels.kept) if levels else None,
                "convention": inference.FIXEST if self.parts.has_bar else inference.AREG if levels else None,
                "disconnected": any(each.is_disconnected for each in effects),
                "residual": residual if self.effects[1:] else None,
                "iterations": found.iterations if iterates else None,
                "converged": not problems if iterates else None,
                "problems": problems,
                "cov": self.cov,
                "ridge": self.ridge,
                "penalties": None,
                "cv_errors": None,
                "refined": False,
                "model": Predictor(
                    observations,
                    kinds,
                    regressors,
                    found.fit,
                    covariance,
                    float(found.units[0]),
                    effects,
                    self.family,
                ),
            }
        )

    @property
    def _intercept(self) -> bool:
        return self.roles.intercept and not self.effects

    def _count_absorbed(self, levels: "Found | None") -> tuple[int, int]:
        return levels.parameters(self.parts.has_bar) if levels else (0, 0)

    def _with_levels(
        self, run: Run, table: Table, problem: Problem, separated: "Separation | None" = None
    ) -> tuple[Problem, "Found | None"]:
        if not self.effects:
            return problem, None
        from tallgrass.stats.effects.levels import find_levels, id_columns

        ids, ends = (
            id_columns(problem.observations, self.effects),
            FAMILIES[self.family].ends if self.family else 0,
        )
        levels = find_levels(run, table, problem.observations, ids, self.parts.has_bar, ends, separated)
        return problem._replace(coding=levels.coding(ids, separated)), levels

    def _least_squares(
        self, run: Run, table: Table, problem: Problem, kinds: list[str], names: list[str]
    ) -> _Solution:
        found = run.once(
            "project", lambda: projected(run, table, problem, added_up(run, table, problem), True)
        )
        norms = np.maximum(found.norms, problem.cutoff_factors * found.sums.summary.norms())
        stages = staged(found.within, self._intercept, norms, problem.sort_keys, kinds, names, self.ridge)
        units = nonzero(column_norms(factor_of(found.within, self._intercept) @ stages.misfits))
        values = None if found.means is None else found.means @ stages.misfits[:, 0]
        problem = problem._replace(means=found.means)
        return _Solution(problem, found, stages, units, stages.fit, values, found.slack, found.iterations, [])

    def _without_separated(
        self, run: Run, table: Table, problem: Problem, names: list[str], levels: "Found | None"
    ) -> tuple[_Solution, "Found | None"]:
        """Fits again without the rows that the effects together predict perfectly, until there are none."""
        while True:
            found = self._most_likely(run, table, problem, names, self._count_absorbed(levels)[0])
            if found.separating is None:
                return found, levels
            from tallgrass.stats.effects.levels import Separation

            assert levels is not None and problem.coding is not None
            problem, fewer = self._with_levels(
                run, table, problem, Separation(problem.coding, found.separating)
            )
            if fewer is None or fewer.separated == levels.separated:
                return found, levels
            levels = fewer

    def _most_likely(
        self, run: Run, table: Table, problem: Problem, names: list[str], absorbed: int
    ) -> _Solution:
        assert self.family is not None
        scoring = Scoring(run, table, problem, self.family, self._intercept, self.ridge).begun()
        problems = scoring.problems(climb := scoring.climbed(), names)
        freedom = climb.found.projection.sums.rows - absorbed - self._intercept - len(climb.found.fit.kept)
        problem, last = scoring.with_information(climb, freedom)
        fit, values = scoring.coefficients(climb, last.fit)
        return _Solution(
            problem,
            last.projection,
            in_one_stage(last.fit),
            np.ones(1),
            fit,
            values,
            last.slack,
            climb.rounds,
            problems,
            climb.found.find_separation(),
        )

    def _statistics(
        self,
        run: Run,
        table: Table,
        found: _Solution,
        absorbed: tuple[int, int],
        names: list[str],
        by_levels: int | None,
    ) -> tuple[dict[str, Any], Floats]:
        """Also gives the covariance, in squares of the first of the units. The clusters may be an effect's
        levels."""
        fit, stages, rows, first = found.fit, found.stages, found.projection.sums.rows, int(self._intercept)
        shrinkage, used, taken = inference.shrinkage_of(fit, self.ridge)
        freedom = np.float64(rows - absorbed[0] - taken)
        within, is_centred = found.projection.within, self._spans_constant(found)
        figures, variance = self._of_response(found, freedom, is_centred)
        # Each first stage has its own residuals and degrees of freedom.
        sizes = [len(shrinkage), *[len(stages.strengths)] * stages.strengths.shape[1]]
        freedoms = freedom - np.append(0, [stages.first_rank - len(shrinkage)] * (len(sizes) - 1))
        covariances, clusters = (
            [variance * shrinkage, *map(np.divide, map(np.eye, sizes[1:]), freedoms[1:])],
            list[int](),
        )
        notes = None
        if self.cov != "classical":
            scores = StageScores(
                found.problem,
                (within.origin, within.offset),
                stages,
                found.units,
                LEVERAGE_POWERS.get(self.cov, 0.0),
            )
            meat, clusters = (
                meat_of(run, table, scores, self.roles.clusterings, self.parts.has_bar)
                if by_levels is None
                else scores.meat_by_levels(run, table, by_levels)
            )
            spans = map(slice, np.cumsum([0, *sizes]), np.cumsum(sizes))
            freedoms = freedoms + absorbed[0] - absorbed[1]
            factors = [small_sample_factor(self.cov, rows, own) if own > 0 else np.nan for own in freedoms]
            covariances = [meat[span, span] * factor for span, factor in zip(spans, factors, strict=True)]
            covariances[0], notes = inference.repair_covariance(covariances[0], variance, fit)
        unit, covariance = found.units[0], covariances[0]
        tested = inference.find_test_freedom(self.family, self.ridge, clusters, freedom)
        means = within.mean[stages.regressors] if is_centred and not (first or self.effects) else None
        fvalue, constraints = inference.f_of_slopes(fit, covariance, unit, means)
        shown = [INTERCEPT] * first + [names[at] for at in stages.regressors]
        strengths = map(inference.f_statistic, (stages.strengths / found.units[1:]).T, covariances[1:])
        return {
            **inference.term_fields(shown, inference.coefficients(fit), fit, covariance, unit, tested, notes),
            **figures,
            **inference.criteria(figures["log_likelihood"], used + absorbed[0], rows),
            "nobs": rows,
            "rank": len(shrinkage) + absorbed[0],
            "df_resid": float(freedom),
            "fvalue": np.nan if self.ridge else fvalue,
            "f_pvalue": inference.f_pvalue(fvalue, constraints, tested),
            "clusters": clusters,
            "_first_stages": {
                name: each[0] if each[1] == len(stages.strengths) else np.nan
                for name, each in zip(shown[len(shown) + 1 - len(sizes) :], strengths, strict=True)
            },
        }, covariance

    def _spans_constant(self, found: _Solution) -> bool:
        if self.effects or found.problem.observations.design.spans_constant:
            return True
        within = found.projection.within
        norms = within.norms() * found.problem.cutoff_factors
        return inference.spans_constant(within, norms, found.stages.regressors)

    def _of_response(self, found: _Solution, freedom: float, centred: bool) -> tuple[dict[str, Any], float]:
        """How well it is fitted, and the classical variance, in squares of the first of the units."""
        sums, within = found.projection.sums, found.projection.within
        if self.family is None:
            unexplained = norm(factor_of(within, self._intercept) @ found.stages.misfits[:, 0])
            total = norm(factor_of(sums.summary, centred)[:, -1])
            figures = inference.gaussian_fields(
                unexplained, total, sums.rows, sums.log_weights, freedom, centred
            )
            figures |= {"log_likelihood": np.nan} if found.stages.strengths.size else {}
            figures |= (
                {"r2_within": float(1 - (unexplained / within.norms()[-1]) ** 2)} if self.effects else {}
            )
            return figures, (figures["residual_sd"] / found.units[0]) ** 2
        family, totals = FAMILIES[self.family], Totals(*sums.totals)
        dispersion = (totals.pearson / freedom if freedom > 0 else np.nan) if family.has_dispersion else 1.0
        mean = np.array([totals.response / totals.weight])
        deviance = float(2 * (totals.greatest - totals.height))
        null = 2 * (totals.greatest - totals.weight * family.at(mean, family.link(mean))[0][0])
        null = np.nan if found.problem.offsets else null
        figures = {
            "r2": float(1 - deviance / null),
            "adjusted_r2": float(1 - deviance / null * (sums.rows - 1) / freedom),
            "residual_sd": float(np.sqrt(totals.pearson / freedom)),
            "log_likelihood": float(totals.height / dispersion + totals.rest),
            "deviance": deviance,
            "dispersion": float(dispersion),
        }
        correction = (sums.rows - 1) / freedom if self.parts.has_bar else 1
        return figures | {"family": self.family}, dispersion * correction
