"""Absorbed effects and instruments, against pyfixest and against indicator columns."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from stats.panels import ERRORS, assert_agrees, fixest, panel

import tallgrass as tg
from tallgrass.cli.main import main
from tallgrass.demo.tour import flights_file
from tallgrass.stats.effects import cells

FRAME = panel()


def same_as_fixest(formula, frame, errors="classical", weights=None, source=None, **options):
    ours, theirs = ERRORS[errors]
    fit = tg.regress(frame if source is None else source, formula, weights, **ours, **options)
    peer = fixest("feols", formula, frame, vcov=theirs, weights=weights)
    # R's fixest sets negative eigenvalues to 0, and pyfixest leaves them.
    if (found := np.linalg.eigh(peer._vcov)).eigenvalues[0] < 0:
        peer._vcov = found.eigenvectors * found.eigenvalues.clip(0) @ found.eigenvectors.T
        peer.get_inference()
    assert_agrees(fit, peer.coef(), peer.se())
    assert fit.nobs == peer._N == len(frame) - fit.singletons - fit.dropped
    assert_allclose(fit.summary().p[peer.coef().index], peer.pvalue(), rtol=1e-3, atol=1e-12)
    return fit, peer


@pytest.mark.parametrize("errors", ERRORS)
@pytest.mark.parametrize("effects", ["worker", "firm + worker", "worker + firm + region^year"])
@pytest.mark.parametrize("weights", [None, "w"])
def test_it_agrees_with_pyfixest(effects, errors, weights):
    fit, peer = same_as_fixest(
        f"y ~ a + b + kind | {effects}", panel(len(effects) + len(errors)), errors, weights
    )
    assert fit.singletons and fit.converged is not False and fit.convention == "fixest"
    assert_allclose([fit.r2, fit.r2_within, fit.adjusted_r2], [peer._r2, peer._r2_within, peer._adj_r2])


@pytest.mark.parametrize("graph", ["chain", "islands"])
def test_weakly_connected_and_disconnected_graphs(graph):
    frame = panel(1, 4000, 500, 80, graph)
    fit, _ = same_as_fixest("y ~ a + b | worker + firm", frame, "worker")
    dummies = smf.ols("y ~ a + b + C(worker) + C(firm)", frame).exog
    # Some are dependent, which statsmodels' own cut-off can miss.
    exact = dummies @ np.linalg.lstsq(dummies, frame.y, rcond=1e-10)[0]
    kept = ~np.isnan(fitted := fit.predict(frame).compute())
    assert_allclose(fitted[kept], exact[kept], atol=1e-7)
    assert fit.residual <= 1e-10 and (fit.iterations > 15) == (graph == "chain")
    if graph == "islands":
        assert fit.disconnected and "disconnected" in str(fit)
        with pytest.raises(tg.InputError, match="no chain of fitted rows joins"):
            fit.predict(frame.assign(worker=0)).compute()


@pytest.mark.parametrize(("rings", "weights", "stored"), [(1, None, False), (40, "w", False), (1, "w", True)])
def test_few_movers_on_long_rings_take_few_iterations(rings, weights, stored, monkeypatch):
    """The response is fitted exactly, so the answer is known."""
    rng, firms = np.random.default_rng(0), 4000 // rings
    worker, year = np.divmod(np.arange(80_000), 5)
    home, has_moved = worker // 4, (worker % 4 == 0) & (year > rng.integers(4, size=16_000)[worker])
    firm = home // firms * firms + (home + has_moved) % firms
    frame = pd.DataFrame({"worker": worker, "firm": firm, "year": year, "w": rng.uniform(0.1, 9, len(year))})
    frame["a"] = rng.normal(size=len(year)) + (premium := rng.normal(size=4000).cumsum()[firm])
    frame["y"] = 2 * frame.a + premium + rng.normal(size=16_000)[worker] + year**2
    if stored:
        monkeypatch.setattr(cells, "MOST_HELD_CODES", 0)
        monkeypatch.setattr(cells, "PART_CODES", 100_000)
    fit, again = (tg.regress(frame, "y ~ a | worker + firm + year", weights) for _ in range(2))
    assert (fit.converged, fit.disconnected) == (True, rings > 1)
    assert fit.iterations < 80
    assert_allclose(fit.coef, [2], rtol=1e-10)
    assert_allclose(fit.fitted, frame.y, atol=1e-5)
    assert fit.effects["firm"].equals(again.effects["firm"])


def test_a_missed_residual_is_said():
    with pytest.warns(tg.ConvergenceWarning, match="in 3 iterations.*Raise max_iter"):
        fit = tg.regress(panel(1, graph="chain"), "y ~ a | worker + firm", max_iter=3)
    assert fit.converged is False and fit.residual > 1e-10


def test_singletons_that_others_leave_behind_go_too():
    tail = pd.DataFrame(
        {"worker": 1000 + np.arange(21) // 2, "firm": [0, *(100 + np.arange(20) // 2)], "a": 1.0, "y": 9.0}
    )
    both = pd.concat([FRAME, tail], ignore_index=True)[list(tail)]
    fit, _ = same_as_fixest("y ~ a | worker + firm", both, "worker")
    assert fit.singletons == tg.regress(FRAME, "y ~ a | worker + firm").singletons + 21
    with pytest.raises(tg.InputError, match="is alone in a level"):
        tg.regress(tail, "y ~ a | worker + firm")


def test_effects_add_up_to_the_fitted_values(tmp_path):
    frame = FRAME.assign(firm=FRAME.firm.map("firm {}".format))
    frame.to_csv(tmp_path / "rows.csv", index=False)
    tg.regress(
        tmp_path / "rows.csv", "y ~ a + offset(2 * b) | Firm + worker + kind^year", out=tmp_path / "job"
    )
    fit = tg.load(tmp_path / "job")
    firm, worker, cell = fit.effects.values()
    parts = (
        frame.firm.map(firm),
        frame.worker.map(worker),
        cell[list(zip(frame.kind, frame.year, strict=True))].to_numpy(),
    )
    wanted = fit.coef[0] * frame.a + 2 * frame.b + sum(parts)
    for found in (fit.fitted, fit.predict(frame), frame.y - fit.residuals.compute()):
        assert_allclose(np.asarray(found), wanted, atol=1e-9)
    assert wanted.isna().sum() == fit.singletons and worker.iloc[0] == cell["p", 2000] == 0
    assert (frame.y - wanted).groupby(frame.firm).sum().abs().max() < 1e-6
    assert not fit.disconnected
    with pytest.raises(tg.InputError, match='"worker" has a level that was not fitted'):
        fit.predict(frame.assign(worker=-1)).compute()
    tg.apply(fit, frame.assign(worker=frame.worker.mask(frame.index == 0, -1)), tmp_path / "out.parquet")
    assert_allclose(
        pd.read_parquet(tmp_path / "out.parquet").prediction, wanted.mask(frame.index == 0), atol=1e-9
    )


def test_absorb_stays_areg_and_has_its_effects():
    fit, peer = tg.regress(FRAME, "y ~ a", absorb="firm"), smf.ols("y ~ 0 + C(firm) + a", FRAME).fit()
    assert_allclose(fit.effects["firm"], peer.params[:-1], atol=1e-10)
    assert "areg" in str(fit) and fit.r2_within == pytest.approx(tg.regress(FRAME, "y ~ a | firm").r2_within)


@pytest.mark.parametrize("scale", [1, 1e-150, 1e150])
def test_columns_that_the_effects_explain_are_aliased_and_others_keep_their_digits(scale):
    frame = FRAME.assign(age=FRAME.year - 1950 - FRAME.worker % 30, twice=2 * FRAME.a, one=0.1)
    frame = frame.assign(far=(1e9 + 1e3 * frame.worker + frame.b) * scale, y=frame.y * scale)
    fit = tg.regress(frame, "y ~ a + age + twice + one + far | worker + year", cov="hc1")
    plain = tg.regress(FRAME, "y ~ a + b | worker + year", cov="hc1")
    assert fit.aliased == ["age", "twice", "one"]
    assert_allclose(
        [fit.coef[[0, 4]], fit.stderr[[0, 4]]], np.array([plain.coef, plain.stderr]) * [scale, 1], 1e-6
    )


@pytest.mark.parametrize("family", [None, "poisson"])
def test_cells_in_a_scratch_store_give_the_same_fit(tmp_path, monkeypatch, family):
    def fitted(**job):
        source, options = (
            tg.read(FRAME).replanned(400),
            {"weights": "w", "cov": "cluster", "groups": "worker"} | job,
        )
        formula = "visits ~ a + b | firm + worker + year"
        return (
            tg.glm(source, formula, family, **options) if family else tg.regress(source, formula, **options)
        )

    held = fitted()
    monkeypatch.setattr(cells, "MOST_HELD_CODES", 0)
    monkeypatch.setattr(cells, "PART_CODES", 2000)
    monkeypatch.setattr("tallgrass.stats.regression.sandwich.MOST_SUMS", 500)
    stored = fitted(out=tmp_path / "job")
    assert_allclose([stored.coef, stored.stderr], [held.coef, held.stderr], rtol=1e-9)
    assert_allclose(stored.effects["worker"], held.effects["worker"], atol=1e-7)
    assert not [each for each in (tmp_path / "job").rglob("cells-*/*/*") if each.is_file()]


def test_rows_that_do_not_count_make_singletons():
    frame = FRAME.assign(w=FRAME.w.where(FRAME.index % 7 > 0, 0), a=FRAME.a.where(FRAME.index % 5 > 0))
    fit = tg.regress(frame, "y ~ a | worker + firm", "w", missing="drop", where="year > 2001", cov="hc1")
    peer = fixest(
        "feols",
        "y ~ a | worker + firm",
        frame.dropna().query("w > 0 and year > 2001"),
        weights="w",
        vcov="hetero",
    )
    assert_agrees(fit, peer.coef(), peer.se())
    assert (
        fit.nobs + fit.singletons + fit.dropped + fit.filtered == len(frame)
        and fit.filtered == (frame.year <= 2001).sum()
    )


def test_the_flights():
    frame = pd.read_csv(flights_file()).dropna(subset=["arr_delay", "tailnum"], ignore_index=True)
    formula = "arr_delay ~ dep_delay + air_time | tailnum + dest + origin^month"
    fit = tg.regress(frame, formula, cov="cluster", groups="tailnum")
    peer = fixest("feols", formula, frame, vcov={"CRV1": "tailnum"})
    assert_agrees(fit, peer.coef(), peer.se())
    assert fit.effects["origin^month"].index[0] == ("EWR", 1)


def test_petersens_data(reference_data):
    frame = pd.read_csv(reference_data / "petersen/petersen.csv")
    same_as_fixest("y ~ x | firm + year", frame, "two ways")
    fit, peer = (
        tg.regress(frame, "y ~ x | firm", cov="cluster", groups="firm"),
        fixest("feols", "y ~ x | firm", frame, vcov={"CRV1": "firm"}),
    )
    assert_agrees(fit, peer.coef(), peer.se())


@pytest.mark.parametrize("errors", ["classical", "hc1", "worker"])
@pytest.mark.parametrize(
    ("formula", "weights"),
    [
        ("y ~ a | x ~ z1 + z2", None),
        ("y ~ a + kind | worker + year | x ~ z1 + z2", "w"),
        ("y ~ 1 | firm | x ~ z1", None),
    ],
)
def test_two_stage_least_squares_agrees_with_pyfixest(formula, weights, errors):
    fit, peer = same_as_fixest(formula, FRAME, errors, weights)
    peer.first_stage()
    assert fit.first_stage_f == pytest.approx(peer._f_stat_1st_stage, rel=1e-5)
    assert_allclose(fit.predict(FRAME.drop(columns=["z1", "z2", "x"]).assign(x=FRAME.x)), fit.fitted)


def test_several_endogenous_regressors_agree_with_statsmodels():
    from statsmodels.sandbox.regression.gmm import IV2SLS

    frame = FRAME.assign(Intercept=1.0, square=FRAME.x**2, z3=FRAME.z1**2, noise=FRAME.t)
    fit = tg.regress(frame, "y ~ a | x + square ~ z1 + z2 + I(z1 ** 2)")
    peer = IV2SLS(frame.y, frame[fit.names], frame[["Intercept", "a", "z1", "z2", "z3"]]).fit()
    assert_agrees(fit, peer.params, peer.bse)
    stage = smf.ols("square ~ a + z1 + z2 + z3", frame).fit()
    assert fit.first_stage_f["square"] == pytest.approx(stage.f_test("z1 = 0, z2 = 0, z3 = 0").fvalue)
    assert "which is weak" in str(tg.regress(frame, "y ~ a | x ~ noise"))


@pytest.mark.parametrize(
    ("formula", "options", "said"),
    [
        ("y ~ a | firm | year", {}, "can't be read"),
        ("y ~ a |", {}, "can't be read"),
        ("y ~ a | firm[b]", {}, "can't be absorbed"),
        ("y ~ a | log(firm)", {}, "can't be absorbed"),
        ("y ~ a | frim", {}, 'Did you mean "firm"'),
        ("y ~ a | firm", {"absorb": "year"}, "not both"),
        ("y ~ a | firm", {"cov": "hc3"}, "needs leverages"),
        ("y ~ a | x + b ~ z1", {}, "1 independent instruments for 2"),
        ("y ~ a | firm | x ~ region", {}, "0 independent instruments for 1"),
        ("y ~ a + x | x ~ z1", {}, "two parts"),
        ("y ~ a:offset(b)", {}, "can't be crossed"),
    ],
)
def test_mistakes_are_named(formula, options, said):
    with pytest.raises(tg.InputError, match=said):
        tg.regress(FRAME, formula, **options)


def test_a_bar_inside_brackets_and_a_dot_beside_one():
    fit = tg.regress(
        FRAME[["y", "a", "b", "firm", "z1", "x"]], "y ~ . + I((a > 0) | (b > 0)) | firm | x ~ z1"
    )
    assert fit.names == ["a", "b", "I((a > 0) | (b > 0))", "x"]
    assert tg.regress(FRAME, "y ~ 1 | firm + year").names == []
    with pytest.raises(tg.InputError, match="Only regress and glm"):
        tg.bayes_regress(FRAME, "y ~ a | firm")


def test_the_command(tmp_path, capsys):
    FRAME.to_parquet(tmp_path / "rows.parquet")
    assert main(["regress", str(tmp_path / "rows.parquet"), "y ~ a | firm + year | x ~ z1", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["converged"] and found["first_stage_f"]["x"] > 100 and abs(found["coef"][1] - 1) < 0.15


@pytest.mark.parametrize(
    ("formula", "controls", "instruments"),
    [
        ("y ~ 0 + kind:side | x ~ C(region)", "0 + kind:side", "C(region)"),
        ("y ~ a:kind | x ~ a + z1", "a:kind", "z1"),
        ("y ~ kind:side | x ~ kind + z1", "kind:side", "z1"),
        ("y ~ 0 + a | x ~ kind", "0 + a", "kind"),
    ],
)
def test_an_instrument_takes_no_column_from_a_control(formula, controls, instruments):
    frame = FRAME.assign(side=np.where(FRAME.b > 0, "left", "right"))
    predicted = smf.ols(f"x ~ {controls} + {instruments}", frame).fit().fittedvalues
    wanted = smf.ols(f"y ~ {controls} + x", frame.assign(x=predicted)).fit().params["x"]
    assert tg.regress(frame, formula).summary().coef["x"] == pytest.approx(wanted, rel=1e-8)


def test_dates_and_categories_of_numbers_label_their_effects():
    frame = FRAME.assign(day=pd.to_datetime(FRAME.year, format="%Y"), firm=pd.Categorical(FRAME.firm + 5))
    effects = tg.regress(frame, "y ~ a | day + firm").effects
    assert effects["firm"].index[0] == 5 and effects["firm"][5] == 0
    assert effects["day"]["2003-01-01"] == pytest.approx(
        tg.regress(FRAME, "y ~ a | year + firm").effects["year"][2003]
    )
