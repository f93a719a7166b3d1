"""The one route of `regress` and `glm`: the passes that a fit takes, and what it finds."""

from functools import partial, reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tallgrass.data.source import Batch
from tallgrass.data.table import Table
from tallgrass.engine.plan import Cost
from tallgrass.engine.run import Run
from tallgrass.errors import InputError
from tallgrass.linalg.core import refine as refinement
from tallgrass.linalg.core.conjugate_gradients import Tolerance
from tallgrass.linalg.core.newton_cg import estimate_newton_cost
from tallgrass.linalg.core.small import Floats, column_norms, dense, nonzero
from tallgrass.linalg.core.summarize import find_summary_memory
from tallgrass.stats.formula.design import INTERCEPT
from tallgrass.stats.formula.parts import ENDOGENOUS, RESPONSE, Parts
from tallgrass.stats.formula.terms import OFFSET
from tallgrass.stats.regression import inference
from tallgrass.stats.regression.families import FAMILIES
from tallgrass.stats.regression.groups import GroupSums
from tallgrass.stats.regression.inference import Estimates
from tallgrass.stats.regression.irls import IRLS, Totals
from tallgrass.stats.regression.iterative import fit_iteratively
from tallgrass.stats.regression.linear_fit import LinearFit, choose_factor, cross_validate
from tallgrass.stats.regression.model import FittedModel, collect_effects
from tallgrass.stats.regression.observations import Observations, find_design
from tallgrass.stats.regression.problem import Problem, Sums, merge_sums, sum_folds, sum_rows
from tallgrass.stats.regression.projection import Demeaned, project_out
from tallgrass.stats.regression.roles import Roles
from tallgrass.stats.regression.sandwich import LEVERAGE_POWERS, Scores, find_meats, small_sample_factor
from tallgrass.stats.regression.stages import Stages, solve_stages
from tallgrass.stats.regression.update import add_earlier

if TYPE_CHECKING:
    from tallgrass.stats.effects.levels import LevelCounts, Separation

# How the absorbed levels are counted.
_AREG, _FIXEST = "areg: every level counts", "fixest"


class _Solution(NamedTuple):
    """`fit` has the coefficients, and `values` the levels' effects.

    The errors follow from the `stages` of the last least-squares `problem`, whose residuals have the
    `residual_norms`. `fields` are those of the result that the method itself knows.
    """

    problem: Problem
    levels: "LevelCounts | None"
    projection: Demeaned
    stages: Stages
    residual_norms: Floats
    fit: LinearFit
    values: Floats | None
    fields: dict[str, Any]


class Estimator(NamedTuple):
    """Without a `family` it is least squares. Several `ridge` penalties are chosen among.

    `absorb` and `weights` are the names of those columns, and are empty where they came as data. A fit that
    `iterates` makes no factor, and so takes any width.
    """

    roles: Roles
    parts: Parts
    absorb: str | None
    weights: str | None
    ridge: list[float]
    family: str | None = None
    cov: str = "classical"
    folds: int = 0
    refine: bool | None = False
    tolerance: Tolerance = Tolerance(0.0, 0)
    iterates: bool = False

    @property
    def effects(self) -> list[list[str]]:
        return self.parts.effects if self.absorb is None else [[self.absorb]]

    def check(self) -> None:
        has_instruments = ENDOGENOUS in self.parts.kinds
        if self.iterates and (self.effects or has_instruments or self.cov != "classical" or self.refine):
            raise InputError(
                "The iterative method, which wide data takes, has no effects, instruments, errors or refine. "
                "Leave them out, or use fewer columns."
            )
        if self.iterates and self.ridge[1:]:
            raise InputError("The iterative method, which wide data takes, fits one penalty. Give ridge one.")
        if self.family and RESPONSE in self.parts.kinds:
            raise InputError("With a family, there can be only one response. Fit each by itself.")
        if self.family and self.ridge[1:]:
            raise InputError("Cross-validation is for least squares. Give ridge one penalty.")
        if has_instruments and (self.family or any(self.ridge) or self.ridge[1:] or self.absorb is not None):
            raise InputError("Instruments are for regress, without ridge. Put any effects between the bars.")
        if self.cov in LEVERAGE_POWERS and (has_instruments or (self.effects and not self._keeps_means)):
            raise InputError(
                f'cov="{self.cov}" needs leverages, which effects and instruments lack. Use "hc1".'
            )
        if self.refine and (any(self.ridge) or not self._can_refine):
            raise InputError(
                "refine is for least squares without ridge, effects or instruments. Leave it out."
            )

    def estimate_cost(self, table: Table) -> Cost:
        """As if no category had more than two levels, and the main effect one for every ten rows."""
        if self.iterates:
            return estimate_newton_cost(table, 1 + self.parts.kinds.count(RESPONSE), self.tolerance.max_iter)
        count, cost = (
            len(self.effects),
            refinement.estimate_refined_cost(table, self._can_refine and self.refine),
        )
        further = (self.cov != "classical") + bool(count) + bool(count and self.ridge[1:])
        fewest, most = (2, 8) if self.family else (0, bool(self.roles.formula) + bool(count))
        levels = 8 * min(table.rows // 10, 10**6) * table.width * bool(count)
        cells = min(table.rows * count, 1 << 25) * 14 * (count > 1)
        return cost.more(further + fewest, further + most)._replace(
            memory=cost.memory + 4 * levels,
            held=3 * levels + cells,
            stored=cost.stored + 2 * levels,
            row=8 * (1 + self.parts.kinds.count(RESPONSE)),
            libraries=130_000_000 * bool(count),
            files=7 * count,
        )

    @np.errstate(all="ignore")
    def fit(
        self, run: Run, table: Table, earlier: FittedModel | None = None
    ) -> tuple[FittedModel, Estimates]:
        """Of all the responses. The rows of an `earlier` fit are counted in."""
        design = find_design(run, table, self.roles, earlier and earlier.observations.design)
        design, kinds = self.parts.order_columns(design)
        observations = Observations(self.roles, design)
        if set(kinds) <= {OFFSET, RESPONSE} and not self.roles.intercept:
            raise InputError("The model has neither predictors nor an intercept, so there is nothing to fit.")
        if self.iterates:
            return fit_iteratively(
                run, table, observations, kinds, self.family, self.ridge[0], self.tolerance
            )
        if self.effects:  # Their solution is stored whole, and can't be carried on.
            run.depend_on(self.tolerance)
        offsets = [at for at, kind in enumerate(kinds) if kind == OFFSET]
        columns, names = [at for at, kind in enumerate(kinds) if kind != OFFSET], design.names()
        if any(self.ridge):
            run.require_memory(find_summary_memory(table, len(columns) + 1, is_square=True))
        cutoff_factors = observations.find_cutoff_factors(table)[[*columns, -1]]
        responses, sort_keys = 1 + kinds.count(RESPONSE), design.find_sort_keys()[columns]
        problem = Problem(observations, offsets, responses, cutoff_factors, sort_keys)
        names, own_kinds = [names[at] for at in columns], [*(kinds[at] for at in columns), RESPONSE]
        if self.family is None:
            found = self._solve_least_squares(run, table, problem, own_kinds, names, earlier)
        else:
            found = self._maximize_likelihood(run, table, problem, names)
        model = self._make_model(found, kinds, [columns[at] for at in found.stages.regressors])
        shown = [INTERCEPT] * self._has_intercept + [names[at] for at in found.stages.regressors]
        estimates = self._infer(run, table, found, shown)
        rows = table.rows + (earlier.sums.rows if earlier and earlier.sums else 0)
        return model, estimates._replace(common=estimates.common | self._describe(found, model, rows))

    @property
    def _has_intercept(self) -> bool:
        return self.roles.intercept and not self.effects

    @property
    def _can_refine(self) -> bool:
        return not (self.family or self.effects or ENDOGENOUS in self.parts.kinds)

    @property
    def _keeps_means(self) -> bool:
        """Leverages and `update` need them, but they are as many as the levels times the columns."""
        return self.absorb is not None and self.family is None

    def _count_absorbed(self, levels: "LevelCounts | None") -> tuple[int, int]:
        return levels.count_parameters(self.parts.has_bar) if levels else (0, 0)

    def _code_levels(
        self, run: Run, table: Table, problem: Problem, separated: "Separation | None" = None
    ) -> tuple[Problem, "LevelCounts | None"]:
        if not self.effects:
            return problem, None
        from tallgrass.stats.effects.levels import find_id_columns, find_levels

        ids = find_id_columns(problem.observations, self.effects)
        ends = FAMILIES[self.family].ends if self.family else 0
        levels = find_levels(run, table, problem.observations, ids, self.parts.has_bar, ends, separated)
        return problem._replace(coding=levels.make_coding(ids, separated)), levels

    def _solve_least_squares(
        self,
        run: Run,
        table: Table,
        problem: Problem,
        kinds: list[str],
        names: list[str],
        earlier: FittedModel | None,
    ) -> _Solution:
        problem, levels = self._code_levels(run, table, problem)
        found, errors = self._project(run, table, problem)
        if earlier is not None:
            problem, found, levels = add_earlier(earlier, problem, found, levels)
        ridge = self.ridge[0 if errors is None else int(np.argmin(errors))]
        norms = np.maximum(found.norms, problem.cutoff_factors * found.sums.summary.norms())
        stages = solve_stages(
            found.within, self._has_intercept, norms, problem.sort_keys, kinds, names, ridge
        )
        r = choose_factor(found.within, self._has_intercept)
        residual_norms = column_norms(r @ stages.to_residuals)
        is_refined = (self._can_refine and not ridge) and refinement.should_refine(
            self.refine, table, r[:, stages.fit.kept], problem.responses
        )
        fit = stages.fit
        if is_refined:
            fit, residual_norms = _refine(run, table, problem, fit, residual_norms, column_norms(r))
            stages = Stages.of_fit(fit)
        values = None if found.means is None else found.means @ stages.to_residuals[:, : problem.responses]
        fields: dict[str, Any] = {"ridge": ridge, "refined": is_refined, "iterations": found.iterations}
        if errors is not None:
            fields |= {"penalties": np.array(self.ridge), "cv_errors": errors}
        problem = problem._replace(means=found.means)
        return _Solution(problem, levels, found, stages, residual_norms, fit, values, fields)

    def _project(self, run: Run, table: Table, problem: Problem) -> tuple[Demeaned, Floats | None]:
        """With each penalty's cross-validated error, if there are several."""

        def project(sums: Sums | None = None) -> Demeaned:
            return project_out(run, table, problem, sums or sum_rows(run, table, problem), self.tolerance)

        # The sums of the levels are large, and are not kept.
        found = run.once("project", project) if self.effects else None
        if not self.ridge[1:]:
            return found or project(), None
        folds = sum_folds(run, table, problem._replace(means=found and found.means), self.folds)
        found = found or project(reduce(merge_sums, folds))
        summaries = [each.summary for each in folds]
        return found, cross_validate(summaries, self._has_intercept, np.array(self.ridge), problem.responses)

    def _maximize_likelihood(self, run: Run, table: Table, problem: Problem, names: list[str]) -> _Solution:
        """It fits again without any rows that the effects together predict perfectly."""
        assert self.family is not None
        problem, levels = self._code_levels(run, table, problem)
        while True:
            irls = IRLS(run, table, problem, self.family, self._has_intercept, self.ridge[0], self.tolerance)
            irls = irls.initialize()
            problems = irls.find_problems(state := irls.iterate(), names)
            if (direction := state.found.find_separation()) is None:
                break
            from tallgrass.stats.effects.levels import Separation

            assert levels is not None and problem.coding is not None
            smaller, fewer = self._code_levels(run, table, problem, Separation(problem.coding, direction))
            if fewer is None or fewer.separated == levels.separated:
                break
            problem, levels = smaller, fewer
        df = state.found.projection.sums.rows - self._count_absorbed(levels)[0] - state.found.fit.rank
        problem, last = irls.find_information(state, df)
        fit, values = irls.find_coefficients(state, last.fit)
        projection = last.projection._replace(connections=last.connections)
        fields = {"ridge": self.ridge[0], "iterations": state.iterations, "problems": problems}
        return _Solution(
            problem, levels, projection, Stages.of_fit(last.fit), np.ones(1), fit, values, fields
        )

    def _make_model(self, found: _Solution, kinds: list[str], regressors: list[int]) -> FittedModel:
        """The covariance is each response's own."""
        projection, levels, effects, means, sums = found.projection, found.levels, [], None, None
        if levels is not None:
            assert found.values is not None and projection.connections is not None
            effects = collect_effects(self.effects, levels, found.values, projection.connections)
        if levels is not None and self._keeps_means:
            assert projection.level_weights is not None and projection.means is not None
            means = GroupSums(
                levels.tallies[0].keys, np.column_stack([projection.level_weights, projection.means])
            )
        if self.parts.is_plain and self.family is None:
            sums = Sums(projection.within, projection.sums.rows, projection.sums.log_weights)
        return FittedModel(
            found.problem.observations,
            kinds,
            regressors,
            found.fit,
            np.zeros((0, 0)),
            1.0,
            effects,
            self.family,
            means=means,
            sums=sums,
            weights=self.weights or None,
            cutoff_factors=found.problem.cutoff_factors[found.stages.regressors],
        )

    def _describe(self, found: _Solution, model: FittedModel, rows_read: int) -> dict[str, Any]:
        """The fields that tell how the fit was made, and which rows it left out."""
        levels, residual, (tol, max_iter) = found.levels, found.projection.residual, self.tolerance
        fields: dict[str, Any] = {"penalties": None, "cv_errors": None, "refined": False, "problems": []}
        fields |= found.fields
        if not residual <= tol:
            missed = (
                f"The effects reached a residual of {residual:.1e}, and not {tol:g}, in {max_iter:,} "
                "iterations: few rows join their levels. Raise max_iter."
            )
            fields["problems"] = [*fields["problems"], missed]
        left_out = {"singletons": levels.singletons, "separated": levels.separated} if levels else {}
        iterates = bool(self.family or self.effects[1:])
        return (
            fields
            | left_out
            | {
                "dropped": rows_read - found.projection.sums.rows - sum(left_out.values()),
                "absorbed": sum(int(each.sum()) for each in levels.kept) if levels else None,
                "convention": _FIXEST if self.parts.has_bar else _AREG if levels else None,
                "disconnected": any(each.is_disconnected for each in model.effects),
                "residual": residual if self.effects[1:] else None,
                "iterations": fields["iterations"] if iterates else None,
                "converged": not fields["problems"] if iterates else None,
            }
        )

    def _infer(self, run: Run, table: Table, found: _Solution, names: list[str]) -> Estimates:
        stages, projection, count = found.stages, found.projection, found.problem.responses
        rows, units = projection.sums.rows, nonzero(found.residual_norms)
        absorbed, absorbed_if_clustered = self._count_absorbed(found.levels)
        _, used, taken = inference.find_shrinkage(found.fit, found.fields["ridge"])
        df, is_centred = np.float64(rows - absorbed - taken), self._spans_constant(found)
        figures, variances = self._measure_fit(found, df, is_centred)
        # Each first stage has its own residuals and degrees of freedom.
        first_df, first_sizes = df + found.fit.rank - stages.first_rank, stages.sizes[count:]
        first_covariances: list[Floats] = [np.eye(size) / first_df for size in first_sizes]
        robust, clusters = None, list[int]()
        if self.cov != "classical":
            scores = Scores.of_fit(found.problem, projection, stages, units, self.cov)
            effect = found.levels.find_clustered_effect() if found.levels and count == 1 else None
            meats, clusters = find_meats(run, table, scores, self.parts.has_bar, effect)
            factor, first_factor = (
                small_sample_factor(self.cov, rows, each + absorbed - absorbed_if_clustered)
                for each in (df, first_df)
            )
            robust, first_covariances = (
                factor * np.array(meats[:count]),
                [first_factor * each for each in meats[count:]],
            )
        strengths = map(inference.f_statistic, (stages.strengths / units[count:]).T, first_covariances)
        first_stages = zip(names[len(names) - len(first_sizes) :], strengths, strict=True)
        common = {
            "names": names,
            "nobs": rows,
            "rank": found.fit.rank + absorbed,
            "df_resid": float(df),
            "cov": self.cov,
            "clusters": clusters,
            "_first_stages": {
                name: value if tested == len(stages.strengths) else np.nan
                for name, (value, tested) in first_stages
            },
        }
        figures |= inference.find_criteria(figures["log_likelihood"], used + absorbed, rows)
        has_level = self._has_intercept or self.effects
        means = projection.within.mean[stages.regressors] if is_centred and not has_level else None
        return Estimates(common, figures, units[:count], variances, robust, means)

    def _spans_constant(self, found: _Solution) -> bool:
        if self.effects or found.problem.observations.design.spans_constant:
            return True
        within = found.projection.within
        norms = within.norms() * found.problem.cutoff_factors
        return inference.spans_constant(within, norms, found.stages.regressors)

    def _measure_fit(self, found: _Solution, df: float, is_centred: bool) -> tuple[dict[str, Floats], Floats]:
        """For each response: how well it is fitted, and the noise's variance in squares of its unit."""
        sums, count = found.projection.sums, found.problem.responses
        if self.family is not None:
            own, dispersion = Totals(*sums.totals).measure_fit(
                self.family, sums.rows, df, bool(found.problem.offsets)
            )
            correction = (sums.rows - 1) / df if self.parts.has_bar else 1
            return {name: np.array([each]) for name, each in own.items()}, np.array([dispersion * correction])
        unexplained = found.residual_norms[:count]
        total = column_norms(choose_factor(sums.summary, is_centred)[:, -count:])
        figures = inference.measure_gaussian_fit(
            unexplained, total, sums.rows, sums.log_weights, df, is_centred
        )
        if found.stages.strengths.size:
            figures["log_likelihood"] = np.full(count, np.nan)
        if self.effects:
            figures["r2_within"] = 1 - (unexplained / found.projection.within.norms()[-count:]) ** 2
        return figures, (figures["residual_sd"] / nonzero(unexplained)) ** 2


def _refine(
    run: Run, table: Table, problem: Problem, fit: LinearFit, residual_norms: Floats, norms: Floats
) -> tuple[LinearFit, Floats]:
    """The fit and its residuals' norms, to the last digits. `norms` are those of the columns."""
    first, width = len(fit.level), len(fit.slopes)
    coef, residual_norms = fit.coefficients.copy(), residual_norms.copy()
    for at in range(problem.responses):
        read = partial(_read_for_refining, problem, first, [*range(width), width + at])
        better = refinement.refine(run, table, read, coef[:, at], fit.find_correction)
        coef[:, at] = better.coef[0]
        # A sum of squares can overflow or underflow where its root does not.
        if np.isfinite(better.rss) and 1e-140 < norms[width + at] < 1e140:
            residual_norms[at] = better.rss**0.5
    return fit._replace(slopes=coef[first:], intercepts=coef[:first]), residual_norms


def _read_for_refining(
    problem: Problem, intercepts: int, columns: list[int], batch: Batch
) -> tuple[Floats, Floats | None]:
    if (rows := problem.read(np.array(dense(batch), np.float64))) is None:
        return np.zeros((1, intercepts + len(columns))), None
    return np.hstack([np.ones((len(rows.values), intercepts)), rows.values[:, columns]]), rows.weights
