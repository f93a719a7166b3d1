"""Bambi models, against Bambi's own account of the same draws."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import tallgrass as tg

bambi = pytest.importorskip("bambi")
pytestmark = [pytest.mark.usefixtures("one_thread"), pytest.mark.slow]

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {"x": RNG.normal(50, 2, 240), "kind": RNG.choice(list("abc"), 240), "site": np.arange(240) % 8}
).assign(y=lambda frame: 246 + frame.x + frame.site / 4 + RNG.normal(size=240))


def test_the_intercept_is_that_of_the_predictors_as_they_are():
    model = bambi.Model("y ~ x", FRAME)
    samples = tg.sample(model, ess=1000, predictive=200, init={"Intercept": 246, "x": 1})
    fit, table = stats.linregress(FRAME.x, FRAME.y), samples.summary()
    assert sorted(table.index) == ["Intercept", "sigma", "x"]
    expected = np.array([[fit.intercept, fit.intercept_stderr], [fit.slope, fit.stderr]])
    assert (np.abs(table.loc[["Intercept", "x"], ["mean", "sd"]] - expected) < 0.15 * expected[:, 1:]).all(
        axis=None
    )
    assert_allclose(samples.to_datatree()["posterior_predictive"]["y"].mean(), FRAME.y.mean(), atol=0.05)
    new = pd.DataFrame({"x": [40.0, 60.0]})
    predicted = model.predict(samples.to_arviz(), data=new, inplace=False).posterior["mu"]
    assert_allclose(predicted.mean(("chain", "draw")), fit.intercept + fit.slope * new.x, atol=0.06)
    centred = tg.sample(model.backend.model, ess=200, var_names=["Intercept"])
    assert_allclose(centred.mean, FRAME.y.mean(), atol=0.05)


@pytest.mark.filterwarnings("ignore::tallgrass.ConvergenceWarning")
@pytest.mark.parametrize(
    ("formula", "family"), [("y ~ x + kind + (kind | site)", "gaussian"), ("kind ~ x + y", "categorical")]
)
def test_the_variables_and_their_likelihood_are_bambis_own(formula, family):
    model = bambi.Model(formula, FRAME, family=family)
    samples = tg.sample(model, chains=4, draws=30, log_likelihood=True)
    ours = samples.to_arviz()
    options = {
        "progressbar": False,
        "compute_convergence_checks": False,
        "compile_kwargs": {"mode": "FAST_COMPILE"},
    }
    theirs = model.fit(draws=2, tune=0, chains=1, init="adapt_diag", max_treedepth=1, **options).posterior
    assert {name: each.dims for name, each in ours.posterior.items()} == {
        name: each.dims for name, each in theirs.items()
    }
    response = formula.split()[0]
    own = ours.log_likelihood[response].values
    assert_allclose(
        own, model.compute_log_likelihood(ours, inplace=False).log_likelihood[response], rtol=1e-8
    )
    assert np.isfinite(tg.loo(samples, model).elpd)
