"""Ranks, tests and errors where a plain formula would mislead. Figures from R are of fixest 0.14.2."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linprog
from sklearn.linear_model import Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from stats.panels import assert_agrees, fixest

import tallgrass as tg
from tallgrass.stats.regression.folds import assign_folds


def panel(rows=120):
    rng = np.random.default_rng(3)
    frame = pd.DataFrame(rng.normal(size=(rows, 6)) * [1, 2, 3, 1, 9, 1], columns=list("abcdef"))
    frame["g"], frame["h"] = np.arange(rows) % 6, np.arange(rows) // 6 % 5
    frame["y"] = frame.a + rng.normal(size=rows)
    frame["cost"] = rng.gamma(4, np.exp(frame.a / 2 + frame.g / 9) / 4)
    return frame


def with_total(rows, mean=0):
    rng = np.random.default_rng(0)
    a, b = rng.normal(mean, size=(2, rows)).astype(np.float32)
    return pd.DataFrame({"a": a, "b": b, "total": a + b, "y": a - b + rng.normal(size=rows)})


@pytest.mark.parametrize("rest", ["| unit + period", "+ C(unit) + C(period)"])
def test_the_reference_that_is_named_is_the_level_left_out(rest):
    unit, period = np.divmod(np.arange(60), 6)
    frame = pd.DataFrame({"unit": unit, "period": period - 3, "treated": unit % 2})
    frame["y"] = unit + period**2 + frame.treated * (frame.period >= 0)
    fit = tg.regress(frame, f"y ~ C(period, Treatment(-1)):treated {rest}")
    coef = fit.summary().coef.filter(like="treated")
    assert [name[name.index("[") :] for name in fit.aliased] == ["[-1]:treated"]
    assert_allclose(coef.dropna(), [0, 0, 1, 1, 1], atol=1e-9)


@pytest.mark.parametrize(
    "terms",
    ["i(h, a, ref=2) + b | g", "i(h, a) | g", "i(h, ref=3) + a | g", "i(h) + a | g", "i(h, a, ref=0) + a"],
)
def test_indicators_are_pyfixests(terms):
    fit, peer = (
        tg.regress(frame := panel(), f"y ~ {terms}"),
        fixest("feols", f"y ~ {terms}", frame, vcov="iid"),
    )
    assert_agrees(fit, peer.coef(), peer.se())
    assert_allclose(fit.predict(frame), peer.predict(), atol=1e-7)


@pytest.mark.parametrize("terms", ["i(h, a, ref=9)", "i(h, a, keep=1)", "i(h, a, 1, 2)", "i()"])
def test_indicators_that_mean_nothing_are_refused(terms):
    with pytest.raises(tg.InputError, match=r"has no level|formula"):
        tg.regress(panel(), f"y ~ {terms}")


@pytest.mark.parametrize("rest", ["", "| g"])
def test_a_penalty_leaves_no_test_or_interval(rest):
    fit = tg.regress(frame := panel(), f"y ~ a {rest}", ridge=200)
    assert fit.summary()[["t", "p", "low", "high"]].isna().all(axis=None)
    assert np.isnan([fit.fvalue, fit.f_pvalue]).all()
    for refused in (lambda: fit.wald("a = 0"), lambda: fit.predict(frame, interval="confidence")):
        with pytest.raises(tg.InputError, match="A penalty biases"):
            refused()


@pytest.mark.parametrize("period", [1, 2, 10, 12])
def test_folds_are_equal_and_follow_no_order_or_period(period):
    folds = assign_folds(np.arange(12_000), 10)
    assert_array_equal(np.bincount(folds), [1200] * 10)
    for rows in (folds[:500], folds[::period]):
        assert np.bincount(rows, minlength=10).min() > 0.07 * len(rows)


def test_sorted_rows_are_cross_validated_as_a_peer_does_on_those_folds():
    frame, penalties = panel().sort_values("a"), [0.1, 10, 100]
    x, split = frame[["a", "b"]], PredefinedSplit(assign_folds(np.arange(len(frame)), 10))
    errors = [
        np.mean((cross_val_predict(Ridge(each), x, frame.y, cv=split) - frame.y) ** 2) for each in penalties
    ]
    parts = dd.from_pandas(frame.reset_index(drop=True), npartitions=7)
    assert_allclose(tg.regress(parts, "y ~ a + b", ridge=penalties).cv_errors, errors)


@pytest.mark.parametrize("formula", ["y ~ d", "y ~ d + offset(0 * a)"])
def test_a_term_that_marks_one_of_two_clusters_has_no_error(formula):
    frame = panel().assign(d=lambda each: each.g % 2)
    fit = tg.regress(frame, formula, cov="cluster", groups="d")
    assert np.isnan([*fit.stderr, *fit.pvalues, fit.fvalue, fit.wald("d = 0").pvalue]).all()
    assert "one of two clusters" in " ".join(str(fit).split())
    with pytest.raises(tg.InputError, match=r"no intervals.*one of two clusters"):
        fit.predict(frame, interval="confidence")


def test_two_way_errors_are_mended_as_in_fixest():
    fit = tg.regress(panel(), "y ~ a + b + c + d + e + f | 0", cov="cluster", groups=["g", "h"])
    assert_allclose(
        fit.stderr,
        [
            0.092526463207,
            0.102269577239,
            0.0588569338312,
            0.0393238328142,
            0.11061498268,
            0.00868763108708,
            0.0625329956584,
        ],
        rtol=1e-7,
    )
    assert "negative eigenvalues" in fit.notes[0]
    plain = tg.regress(panel(), "y ~ a + b + c + d + e + f", cov="cluster", groups=["g", "h"])
    assert np.linalg.eigvalsh(plain.cov_params())[0] > -1e-15
    assert plain.notes == fit.notes


def test_a_chessboard_says_why_it_has_no_error():
    g, h = np.divmod(np.arange(16), 4)
    frame = pd.DataFrame({"g": g, "h": h, "y": (-1.0) ** (g + h)})
    fit = tg.regress(frame, "y ~ 1", cov="cluster", groups=["g", "h"])
    assert np.isnan(fit.stderr[0])
    assert ["negative" in fit.notes[0], "No error" in fit.notes[1]] == [True, True]


@pytest.mark.parametrize(
    ("errors", "stderr", "p"),
    [
        ({}, 0.0462371113095, 2.07323258521e-17),
        ({"cov": "cluster", "groups": "g"}, 0.0406216869826, 8.85466709985e-05),
    ],
)
def test_gamma_has_fixests_errors_and_tests(errors, stderr, p):
    fit = tg.glm(panel(), "cost ~ a | g", "gamma", **errors)
    assert_allclose(fit.stderr, [stderr], rtol=1e-5)
    assert_allclose([*fit.pvalues, fit.wald("a = 0").pvalue], [p, p], rtol=1e-3)


def test_rows_that_two_effects_separate_together_are_left_out():
    frame = pd.DataFrame({"a": list("pppqqqpp"), "b": list("rrrsssss"), "x": [0, 1, 2, 0, 1, 3, 1, 2]})
    frame["y"] = [1, 2, 4, 3, 2, 6, 0, 0]
    fit = tg.glm(frame, "y ~ x | a + b", "poisson")
    peer = sm.GLM.from_formula("y ~ x + a", frame[:6], family=sm.families.Poisson()).fit(tol=1e-13)
    assert (fit.separated, fit.nobs, fit.dropped, fit.converged) == (2, 6, 0, True)
    assert_allclose([*fit.coef, fit.deviance], [peer.params.x, peer.deviance], rtol=1e-8)
    assert_allclose(fit.fitted, [*peer.fittedvalues, np.nan, np.nan], rtol=1e-8)


@pytest.mark.parametrize("seed", range(12))
def test_the_separated_rows_are_those_that_a_linear_program_finds(seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.integers(14, size=(70, 3)), columns=list("abc")).assign(x=rng.normal(size=70))
    frame["y"] = rng.poisson(3, 70) * (rng.random(70) < 0.5)
    fit = tg.glm(frame, "y ~ 1 | a + b + c", "poisson")
    while (alone := frame[["a", "b", "c"]].apply(lambda ids: ~ids.duplicated(keep=False)).any(axis=1)).any():
        frame = frame[~alone]
    # The most rows with y = 0 that some effects can lower by 1, while they raise none and move no others.
    dummies = pd.get_dummies(frame[["a", "b", "c"]].astype(str)).to_numpy(float)
    zeros, others = dummies[frame.y == 0], dummies[frame.y > 0]
    count, width = zeros.shape
    best = linprog(
        np.append(np.zeros(width), -np.ones(count)),
        np.hstack([zeros, np.eye(count)]),
        np.zeros(count),
        np.pad(others, ((0, 0), (0, count))),
        np.zeros(len(others)),
        [(None, None)] * width + [(0, 1)] * count,
    )
    assert (fit.separated, fit.converged) == (round(-best.fun), True)


@pytest.mark.parametrize(("rows", "mean"), [(50, 0), (50, 1000), (20_000, 0)])
def test_float32_columns_that_add_up_are_dependent(rows, mean):
    frame = with_total(rows, mean).assign(g=np.arange(rows) % 3, yes=lambda each: each.y > 0)
    for rest in ("", "| g"):
        fit, exact = (tg.regress(frame, f"y ~ a + b {more} {rest}") for more in ("+ total", ""))
        assert fit.aliased == tg.glm(frame, f"yes ~ a + b + total {rest}").aliased == ["total"]
        assert_allclose(fit.coef[:-1], exact.coef, rtol=1e-7)
    x = frame[["a", "b", "total"]].to_numpy()
    expected = np.linalg.lstsq(x.astype(float), frame.y, rcond=1e-6)[0]
    assert tg.lstsq(x, frame.y).rank == tg.qr(x).rank == tg.fit_gaussian(x).rank == 2
    assert_allclose(tg.lstsq(x, frame.y).coef, expected, atol=1e-3)
    assert_allclose(tg.pinv(x) @ frame.y.to_numpy(), expected, atol=1e-3)
    with pytest.raises(tg.InputError, match="total depend"):
        tg.bayes_regress(frame, "y ~ a + b + total")


def coarse_inputs(folder):
    """Tables of a, b, total and y whose floats were once coarser than those that they are read as."""
    single = with_total(60)
    half = single.astype({"a": "f2", "b": "f2"}).assign(total=lambda frame: frame.a + frame.b)
    double = single.astype(float).assign(total=lambda frame: frame.a + frame.b)
    for at, each in enumerate((single, double)):
        each.to_parquet(folder / f"{at}.parquet")
        np.save(folder / f"{at}.npy", each.to_numpy()[:, :3].astype(each.a.dtype))
    return {
        "float16": lambda: half,
        "a float16 array": lambda: half[["a", "b", "total"]].to_numpy(),
        "mixed Parquet": lambda: str(folder / "*.parquet"),
        "mixed arrays": lambda: [folder / "0.npy", folder / "1.npy"],
        "ingested": lambda: tg.ingest(single, folder / "store"),
        "filled": lambda: tg.read(single).fill(0),
        "assigned": lambda: tg.read(single).assign(a="2 * a", b="2 * b", total="2 * total"),
        "mapped": lambda: tg.read(single).map(lambda rows: 2 * rows.astype(float)),
    }


@pytest.mark.parametrize(
    "name",
    [
        "float16",
        "a float16 array",
        "mixed Parquet",
        "mixed arrays",
        "ingested",
        "filled",
        "assigned",
        "mapped",
    ],
)
def test_the_rank_follows_the_coarsest_floats_that_a_column_was_stored_as(name, tmp_path):
    table = tg.read(coarse_inputs(tmp_path)[name]()).only(range(3))
    assert tg.qr(table).rank == 2
    assert len(tg.regress(table, np.arange(table.rows) % 7).aliased) == 1
    assert np.abs(tg.pca(table, 3, whiten=True).scores.compute()[:, 2]).max() < 0.01


@pytest.mark.parametrize("function", ["center", "scale", "2 * I"])
def test_a_function_of_a_float32_column_keeps_its_rounding(function):
    terms = [
        f"I({function}({name}))" if " " in function else f"{function}({name})" for name in ("a", "b", "total")
    ]
    assert (
        tg.regress(with_total(50, 0 if " " in function else 100), f"y ~ {' + '.join(terms)}").aliased
        == terms[2:]
    )


def test_rows_of_float32_keep_their_rounding_through_an_update():
    more = with_total(80).astype(float).assign(total=lambda each: each.a + each.b)
    assert tg.regress(with_total(50), "y ~ a + b + total").update(more).aliased == ["total"]


@pytest.mark.parametrize("mean", [0, 1000])
def test_float32_rows_lie_in_the_plane_of_their_own_gaussian(mean):
    x = with_total(50, mean)[["a", "b", "total"]].to_numpy()
    fit = tg.fit_gaussian(x)
    assert_allclose(np.asarray(fit.logpdf(x)).sum(), fit.log_likelihood, rtol=1e-6)
    assert np.isfinite(np.asarray(fit.marginal([2, 0, 1]).logpdf(x[:, [2, 0, 1]]))).all()
    assert fit.logpdf(x[0] + [0, 0, 0.1]) == -np.inf


def test_powers_of_a_float32_column_stay_independent():
    year = np.arange(1990, 2020, dtype=np.float32)
    frame = pd.DataFrame({"year": year, "y": (year - 2000.0) ** 3})
    assert_allclose(tg.regress(frame, "y ~ year + I(year ** 2) + I(year ** 3)").coef[-1], 1)


@pytest.mark.parametrize(("dtype", "mean"), [(np.float32, 0), (np.float32, 100), (np.float64, 1e6)])
def test_whitening_does_not_blow_up_rounding(dtype, mean):
    a, b = np.random.default_rng(0).normal(mean, size=(2, 50)).astype(dtype)
    x = np.column_stack([a, b, a + b])
    pca = tg.pca(x, 3, whiten=True)
    assert abs(pca.transform(x[:1] + np.array([0, 0, 0.001])).compute()[0, 2]) < 0.001
    assert_allclose(np.asarray(pca.scores)[:, :2].std(axis=0, ddof=1), 1, rtol=1e-5)
    assert pca.scores.compute().dtype == pca.scores.dtype == tg.svd(x).u.compute().dtype == dtype


@pytest.mark.parametrize("terms", ["a + one", "a + C(g)", "a + share + rest"])
@pytest.mark.parametrize("offset", ["", "+ offset(0 * a)"])
@pytest.mark.parametrize("cov", ["classical", "hc1"])
def test_columns_that_add_up_to_a_constant_are_an_intercept(terms, offset, cov):
    frame = panel().assign(one=1.0, share=lambda each: each.h / 7, rest=lambda each: 1 - each.share)
    frame["y"] += 100
    fit = tg.regress(frame, f"y ~ {terms} {offset} - 1", cov=cov)
    usual = terms.removesuffix(" + one").removesuffix(" + rest")
    peer = sm.OLS.from_formula(f"y ~ {usual}", frame).fit(cov_type="HC1" if cov == "hc1" else "nonrobust")
    assert_allclose([fit.r2, fit.adjusted_r2, fit.fvalue], [peer.rsquared, peer.rsquared_adj, peer.fvalue])


def test_uniqueness_is_unknown_until_hits_has_converged():
    edges = np.random.default_rng(0).integers(30, size=(90, 2))
    with pytest.warns(tg.ConvergenceWarning):
        assert tg.hits(edges, max_iter=3).unique is None
    assert tg.hits(edges).unique is True


def test_a_combination_whose_robust_variance_is_zero_is_not_tested():
    frame = panel().assign(d=lambda each: (each.index == 7) * 1.0)
    fit = tg.regress(frame, "y ~ d", cov="hc1")
    assert fit.wald("d = 0").pvalue == pytest.approx(fit.pvalues[1])
    with pytest.raises(tg.InputError, match="robust variance of 0"):
        fit.wald("Intercept + d = 0")
