"""Padding never reaches a posterior, whatever the model does with its rows."""

import logging

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pymc as pm
import pytest
from mcmc.families import counts, errors, exact_counts

import tallgrass as tg
from tallgrass.mcmc.each import binding
from tallgrass.mcmc.each.fitting import make_fitter

RNG = np.random.default_rng(0)
COUNTS = [{"y": RNG.poisson(rate, rows)} for rate, rows in [(1, 3), (50, 9), (4, 16), (4, 13)]]


def can_pad(model, **data):
    return make_fitter(model, 400, None, "auto", None, None, 0).can_pad([data])


@pytest.mark.slow
def test_a_numpyro_model_without_a_mask_shares_its_code():
    before = set(binding._traced)
    fits = tg.sample_each(counts, COUNTS)
    assert np.abs(errors(fits, [[exact_counts(**each).mean()] for each in COUNTS])).max() < 3.5
    assert fits.padded.tolist() == [True, True, False, True] and fits.converged.all()
    assert fits.names.tolist() == ["rate", "wait"]
    np.testing.assert_allclose(fits[1]["wait"], 1 / fits[1]["rate"])
    # One length, and those of its controls: 2, 8 and 32. The three others are only traced, to be compared.
    assert len(set(binding._traced) - before) == 7


# The first and the last rows are alike, and the median is neither the least nor the greatest.
@pytest.mark.parametrize(
    ("term", "is_safe"),
    [
        (lambda y, mask: jnp.sum(y * mask), True),
        (lambda y, mask: jnp.mean(y, where=mask), True),
        (lambda y, mask: jnp.sum(y * mask) / len(y), False),
        (lambda y, mask: jnp.sum(y), False),
        (lambda y, mask: jnp.mean(y), False),
        (lambda y, mask: jnp.median(y), False),
        (lambda y, mask: y[-1], False),
        (lambda y, mask: jnp.sum(y * mask) + (len(y) < 10), False),
        (lambda y, mask: jnp.sum(mask * y[::-1]), False),
    ],
)
@pytest.mark.slow
def test_a_mask_is_checked(term, is_safe):
    model = tg.Model.from_jax(lambda x, y, mask: -((x - term(y, mask)) ** 2) / 2, {"x": tg.real()})
    assert can_pad(model, y=[1.0, 0.0, 1.0, 5.0, 1.0]) is is_safe


@pytest.mark.slow
def test_a_leak_that_only_the_greatest_values_show_is_caught_at_the_draws():
    def logp(x, y, mask):
        return -((x - jnp.median(y)) ** 2) * 50

    fits = tg.sample_each(tg.Model.from_jax(logp, {"x": tg.real()}), [{"y": [0.0] * 4 + [9.0] * 3}])
    assert not fits.padded[0] and abs(fits.mean[0, 0]) < 0.05


@pytest.mark.slow
def test_sizes_that_are_compiled_apart_are_announced(caplog, monkeypatch):
    def centred(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(0, 1)), 1), obs=y - y.mean() + 1)

    monkeypatch.setattr("tallgrass.mcmc.each.sample_each._MANY_SIZES", 2)
    with caplog.at_level(logging.WARNING, "tallgrass"):
        fits = tg.sample_each(centred, [{"y": RNG.normal(size=rows)} for rows in (3, 7, 3)])
    assert "each of the 2 sizes is compiled" in caplog.text and not fits.padded.any()
    assert np.abs(errors(fits, [[3 / 4], [7 / 8], [3 / 4]])).max() < 3.5


@pytest.mark.slow
def test_unknowns_for_each_row_and_plates_of_a_given_size(tmp_path):
    def effects(rows, y, label="own"):
        with numpyro.plate("row", rows):
            numpyro.sample("y", dist.Normal(numpyro.sample(label, dist.Normal(0, 1)), 1), obs=y)

    given = [{"rows": len(y), "y": np.array(y)} for y in ([2.0, 4.0], [6.0, 0.0, -6.0])]
    tg.sample_each(effects, given[:1], out=tmp_path / "job")
    fits = tg.sample_each(effects, given, out=tmp_path / "job")
    np.testing.assert_allclose(fits.summary()["mean"], [1, 2, 3, 0, -3], atol=0.12)
    assert fits[0]["own"].shape == (8, 100, 2) and np.isfinite(fits[0]["own"]).all()
    stored = fits.to_datatree()["posterior/own"]
    assert stored.dims[-1] == "row" and np.isnan(stored[0, ..., 2]).all()


@pytest.mark.slow
def test_a_model_that_needs_its_datas_values_and_one_that_observes_nothing():
    def positive_counts(y=None):
        kept = None if y is None else y[y > 0]
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(0, 1)), 1), obs=kept)

    with pytest.warns(tg.ConvergenceWarning, match="observes nothing"):
        fits = tg.sample_each(positive_counts, [{"y": np.array([-5.0, 3.0, 6.0])}, {}])
    assert abs(fits.mean[0, 0] - 3) < 0.1 and fits.converged.tolist() == [True, False]


@pytest.mark.slow
def test_entries_that_are_not_rows_and_matrices_of_rows():
    def model(X, y, scales):
        numpyro.sample("y", dist.Normal(X @ numpyro.sample("b", dist.Normal(0, scales)), 1), obs=y)

    assert can_pad(model, X=RNG.normal(size=(2, 3)), y=np.zeros(2), scales=np.ones(3))
    assert not can_pad(model, X=RNG.normal(size=(3, 3)), y=np.zeros(3), scales=np.ones(3))


def pymc_counts(placeholder):
    with pm.Model(coords={"row": list("abcd"), "side": ["left", "right"]}) as model:
        rate = pm.Gamma("rate", 2, 1)
        pm.Normal("spare", dims="side")
        pm.Poisson("seen", rate, observed=pm.Data("y", placeholder, dims="row"), dims="row")
    return model


@pytest.mark.slow
def test_a_pymc_model_is_padded_and_left_as_it_was(tmp_path):
    model = pymc_counts(np.ones(4, int))
    fits = tg.sample_each(model, COUNTS, out=tmp_path / "job")
    assert np.abs(errors(fits, [[exact_counts(**each).mean()] for each in COUNTS])).max() < 3.5
    assert fits.padded.tolist() == [True, True, False, True]
    assert fits[0].summary(coords=True).index.tolist() == ["rate", "spare[left]", "spare[right]"]
    assert model["y"].get_value().tolist() == [1] * 4 and model.coords["row"] == tuple("abcd")
    assert (
        tg.sample_each(pymc_counts(np.ones(4, int)), COUNTS, out=tmp_path / "job")
        .summary()
        .equals(fits.summary())
    )
    with pytest.raises(tg.InputError, match="can't hold"):
        tg.sample_each(model, [{"y": [0.5]}])
    with pytest.raises(tg.InputError, match='Data set 1 has no "y"'):
        tg.sample_each(model, [COUNTS[0], {}])


def test_a_pymc_model_with_an_operation_that_jax_lacks():
    import pytensor.tensor as pt
    from pytensor.compile import ops

    @getattr(ops, "wrap_py", ops.as_op)([pt.dscalar], [pt.dscalar])
    def same(value):
        return np.array(value)

    with pm.Model() as model:
        pm.Normal("seen", same(pm.Normal("mean")), observed=pm.Data("y", np.zeros(2)))
    fits = tg.sample_each(model, [{"y": [3.0, 4.0, 5.0]}], ess=100)
    assert abs(fits.mean[0, 0] - 3) < 4 * fits.mcse_mean[0, 0]


@pytest.mark.slow
def test_an_index_out_of_range_fails_its_own_fit_and_a_gap_leaves_the_others_whole():
    model = tg.Model.from_jax(lambda x, at, y: -((x[at] - y) ** 2).sum() - (x**2).sum(), 2)
    frame = pd.DataFrame({"unit": list("aabbcc"), "at": pd.array([0, 1, 1, 2, 0, None], "Int64"), "y": 4.0})
    with pytest.warns(tg.ConvergenceWarning, match="2 of 3"):
        fits = tg.sample_each(model, frame, by="unit")
    assert "index 2 is out of bounds" in fits.problems["b"][0]
    np.testing.assert_allclose(fits["a"].mean, 2, atol=0.1)


def test_a_pymc_predictor_without_a_column_is_refused():
    with pm.Model() as model:
        pm.Normal("seen", pm.Normal("b") * pm.Data("x", np.ones(2)), observed=pm.Data("y", np.zeros(2)))
    with pytest.raises(tg.InputError, match=r'has no "x", so that pm\.Data'):
        each = tg.sample_each._operation
        each.plan(each.bind(model, pd.DataFrame({"unit": 1, "dose": [1.0, 2.0], "y": 1.0}), by="unit"))
