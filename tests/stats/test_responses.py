"""Several responses, `absorb` as a spelling of an effect, and connected sets: all by the one route."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from sklearn.linear_model import Ridge
from stats.panels import ERRORS, assert_agrees, fixest, panel

import tallgrass as tg
from tallgrass.stats.effects import cells

RESPONSES = ["y", "spent", "visits"]


@pytest.mark.parametrize("errors", ERRORS)
@pytest.mark.parametrize("model", ["a + kind", "a + b | worker + firm", "a | firm + year | x ~ z1 + z2"])
def test_each_response_has_the_fit_that_it_would_have_alone(model, errors):
    frame, (options, vcov) = panel(), ERRORS[errors]
    fits = tg.regress(frame, f"y + spent + visits ~ {model}", weights="w", **options)
    assert list(fits) == RESPONSES
    for at, name in enumerate(RESPONSES):
        fit, alone = fits[name], tg.regress(frame, f"{name} ~ {model}", weights="w", **options)
        pd.testing.assert_frame_equal(fit.summary(), alone.summary(), rtol=1e-6)
        for field in ("r2", "fvalue", "aic", "df_resid", "nobs", "singletons", "r2_within", "first_stage_f"):
            assert_allclose(getattr(fit, field) or 0, getattr(alone, field) or 0, 1e-7)
        assert_array_equal([fits.coef[:, at], fits.stderr[:, at]], [fit.coef, fit.stderr])
        assert_allclose(fit.residuals, alone.residuals, atol=1e-7)
        assert_allclose(fits.fitted[:, at], alone.fitted, atol=1e-7)
        for effect, values in alone.effects.items():
            pd.testing.assert_series_equal(fit.effects[effect], values, atol=1e-6)
    if model.count("|") == 1:
        peer = fixest("feols", f"visits ~ {model}", frame, weights="w", vcov=vcov)
        assert_agrees(fits[-1], peer.coef(), peer.se())


def test_several_responses_predict_save_and_share_an_offset(tmp_path):
    frame = panel()
    fits = tg.regress(frame, "y + spent ~ a + offset(b)", absorb="firm", cov="hc3", out=tmp_path / "job")
    fits.save(tmp_path / "saved")
    new, loaded = frame[["a", "b", "firm"]][:20], tg.load(tmp_path / "saved")
    for at, name in enumerate(["y", "spent"]):
        alone = tg.regress(frame, f"I({name} - b) ~ a + C(firm)", cov="hc3")
        assert_allclose(loaded[name].summary(), alone.summary().loc[["a"]], rtol=1e-7)
        assert_allclose(loaded.predict(new)[:, at], alone.predict(new) + new.b.to_numpy())
        assert_allclose(
            loaded[name].predict(new, interval="prediction")[:, 0], loaded.predict(new)[:, at], rtol=1e-12
        )
        assert_allclose(fits[name].leverage, alone.leverage)
    with pytest.raises(tg.InputError, match="y, spent"):
        fits["visits"]
    with pytest.raises(tg.InputError, match=r"several responses .* needs the old rows"):
        fits["y"].update(frame)


def test_the_columns_of_an_array_are_responses_too():
    x, y = np.hsplit(np.random.default_rng(0).normal(size=(50, 7)), [4])
    fits = tg.regress(x, y)
    assert_allclose(fits.coef, np.linalg.lstsq(np.column_stack([np.ones(50), x]), y)[0])
    assert_allclose(fits[1].stderr, tg.regress(x, y[:, 1]).stderr)
    assert_allclose(fits[1].predict(x[:3]), fits.predict(x[:3])[:, 1])
    assert_allclose(tg.regress(sparse.csr_array(x), y, ridge=3).coef[1:], Ridge(3).fit(x, y).coef_.T)


def test_a_saved_fit_keeps_its_absorbed_effects_through_an_update(tmp_path):
    frame = panel().assign(firm=lambda frame: "firm " + frame.firm.astype(str)).sort_values("firm")
    tg.regress(frame[:1000], "y ~ a", absorb="firm").save(tmp_path / "first")
    tg.load(tmp_path / "first").update(frame[1000:]).save(tmp_path / "all")
    for name, rows in (("first", 1000), ("all", None)):
        indicators = tg.regress(frame[:rows], "y ~ firm + a - 1").summary().coef
        effects = tg.load(tmp_path / name).effects["firm"]
        assert_allclose(effects, indicators["firm[" + effects.index + "]"])
        assert len(effects) == len(indicators) - 1


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_connected_sets_are_the_components_of_the_graph_of_workers_and_firms(seed, is_stored, monkeypatch):
    if is_stored:
        monkeypatch.setattr(cells, "MOST_HELD_CODES", 0)
        monkeypatch.setattr(cells, "PART_CODES", 1000)
    rng = np.random.default_rng(seed)
    worker = np.repeat(np.arange(900), 4)
    firm = np.where(rng.random(3600) < 0.06, rng.integers(300, size=3600), worker % 300)
    frame = pd.DataFrame({"worker": worker, "firm": firm, "year": np.arange(3600) % 4})
    frame[["x", "y"]] = rng.normal(size=(3600, 2))
    labels = connected_components(
        sparse.coo_array((np.ones(3600), (worker, 900 + firm)), (1200, 1200)), False
    )[1]
    for effects in ("firm + worker", "worker + year + firm"):
        fit = tg.regress(frame, f"y ~ x | {effects}")
        found = np.append(fit.connected_sets["worker"], fit.connected_sets["firm"])
        assert fit.disconnected
        assert len({*zip(found, labels, strict=True)}) == len({*labels}) == len({*found})
        assert (np.diff(np.bincount(found[worker])) <= 0).all()
    assert not fit.connected_sets["year"].any()
    assert not tg.regress(frame, "y ~ x | firm").connected_sets["firm"].any()
