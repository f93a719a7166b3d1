"""A conjugate model, written in NumPyro and in PyMC."""

import arviz as az
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import tallgrass as tg

pytestmark = pytest.mark.usefixtures("one_thread")

Y = np.array([1.2, -0.4, 2.5, 0.3])
SCHOOLS = ["North", "South", "Öst", "West/2"]


def in_numpyro():
    numpyro = pytest.importorskip("numpyro")

    def model(y):
        numpyro.sample("shares", numpyro.distributions.Dirichlet(np.array([1.0, 2.0, 5.0])))
        with numpyro.plate("school", 4):
            effect = numpyro.sample("effect", numpyro.distributions.Normal(0, 1))
            numpyro.deterministic("twice", 2 * effect)
            numpyro.sample("y", numpyro.distributions.Normal(effect, 1), obs=y)

    return tg.Model.from_numpyro(model, y=Y)


def in_pymc():
    pm = pytest.importorskip("pymc")
    with pm.Model(coords={"school": SCHOOLS}) as model:
        pm.Dirichlet("shares", np.array([1.0, 2.0, 5.0]))
        effect = pm.Normal("effect", 0, pm.Data("sd", 1.0), dims="school")
        pm.Deterministic("twice", 2 * effect, dims="school")
        pm.Normal("y", effect, 1, observed=Y, dims="school")
    return tg.Model.from_pymc(model)


@pytest.mark.parametrize("make", [in_numpyro, pytest.param(in_pymc, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_the_whole_workflow_ends_in_arviz(make, one_worker, tmp_path):
    model, out = make(), tmp_path / "job"
    options = {"chains": 128, "draws": 100, "init": {"shares": [0.2, 0.3, 0.5]}, "out": out}
    first = tg.sample(model, **options, client=one_worker)
    assert first.converged
    assert (np.abs(first.mean - [1 / 8, 2 / 8, 5 / 8, *Y / 2, *Y]) < 4.5 * first.mcse_mean).all()
    effect = first["effect"].compute()

    samples = tg.sample(model, **options, predictive=1024, log_likelihood=1024)
    assert_array_equal(samples["effect"], effect)
    tree = xarray.open_datatree(out, engine="zarr", consolidated=False).load()
    assert tree["posterior"]["twice"].dims == ("chain", "draw", "school")
    if make is in_pymc:
        assert list(tree["posterior"]["school"].values) == SCHOOLS
    assert_allclose(tree["log_likelihood"]["y"], stats.norm.logpdf(Y, effect[:, :8]))
    noise = tree["posterior_predictive"]["y"].values - effect[:, :8]
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-3
    assert_array_equal(tree["observed_data"]["y"], Y)
    assert set(samples.to_datatree().children) == set(tree.children) - {"summary"}

    # Only the draws that have a log likelihood, unless all are asked for.
    mean_of_first = sum(each.values[:, :8].sum() for each in tree["posterior"].values()) / 1024
    assert samples.to_datatree(all_draws=True)["posterior"].sizes["draw"] == 100

    pytest.importorskip("matplotlib").use("agg")
    is_old = az.__version__.startswith("0.")  # It takes no DataTree as it is.
    for data in (
        az.from_datatree(samples.to_datatree()) if is_old else samples.to_datatree(),
        samples.to_arviz(),
    ):
        assert_allclose(az.summary(data, round_to="none")["mean"].sum(), mean_of_first)
        loo = az.loo(data)
        elpd = loo.elpd_loo if is_old else loo.elpd
        assert elpd == pytest.approx(stats.norm.logpdf(Y, 0, 2**0.5).sum(), abs=1)
        assert az.plot_energy(data) is not None
    assert np.min(az.bfmi(tree["sample_stats"]["energy"].values)) > 0.2
    assert {"step_size", "acceptance_rate", "n_steps"} < set(tree["sample_stats"])


@pytest.mark.slow
def test_a_pymc_model_is_taken_as_it_is_and_labelled_by_its_coordinates(tmp_path):
    pm = pytest.importorskip("pymc")
    with pm.Model(coords={"school": SCHOOLS}) as model:
        pm.Normal("a", Y, 1, dims="school")
        pm.HalfNormal("s")
    tg.sample(model, ess=400, out=tmp_path / "job")
    samples = tg.load(tmp_path / "job")
    labels = [f"a[{school}]" for school in SCHOOLS]
    assert list(samples.summary(["s", "a"], coords=True).index) == ["s", *labels]
    assert list(samples.summary("a").index) == ["a[0]", "a[1]", "a[2]", "a[3]"]
    assert all(label in repr(samples) for label in labels)
    assert_array_equal(samples["a[South]"], samples["a"][..., 1])


def test_a_subsample_is_refused():
    numpyro = pytest.importorskip("numpyro")

    def model(size):
        mu = numpyro.sample("mu", numpyro.distributions.Normal())
        with numpyro.plate("rows", 4, subsample_size=size) as rows:
            numpyro.sample("y", numpyro.distributions.Normal(mu), obs=Y[rows])

    tg.Model.from_numpyro(model, 4)
    with pytest.raises(tg.InputError, match="subsample of 2 of its 4"):
        tg.Model.from_numpyro(model, 2)
