"""A PyMC model means here what it means to PyMC."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import tallgrass as tg
from tallgrass.mcmc.model import adapt
from tallgrass.mcmc.targets.base import make_target

pm = pytest.importorskip("pymc")
pytensor = pytest.importorskip("pytensor")
pt = pytest.importorskip("pytensor.tensor")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

Y = np.array([1.2, 0.4, 2.5, 0.3])


def free(name="x", **options):
    return pm.Normal(name, 0.5, 1, **options)


def recursion():
    path = pytensor.scan(
        lambda y, last, x: y - x * last, pt.as_tensor(Y), pt.zeros(()), free(), return_updates=False
    )
    pm.Potential("fit", -(path**2).sum())


def with_data():
    pm.Normal("y", free() * pm.Data("a", Y) + pytensor.shared(2.0), observed=pm.Data("b", Y[::-1]))


# In the first rows the parameters leave their support.
MODELS = {
    "a probability": lambda: pm.Bernoulli("y", free(), observed=np.ones(10)),
    "a scale": lambda: pm.Normal("y", 0, free(), observed=Y),
    "a rate": lambda: pm.Poisson("y", free(), observed=[0, 0, 3]),
    "shapes": lambda: pm.Gamma("y", free(), free("z"), observed=Y),
    "weights": lambda: pm.Categorical("y", pt.stack([(x := free()), 1 - x]), observed=[0, 1, 1]),
    "a bound": lambda: pm.Uniform("y", 0, 2 + free(), observed=Y),
    "a covariance": lambda: pm.MvNormal("y", [0, 0], pt.eye(2) + free() * (1 - pt.eye(2)), observed=Y[:2]),
    "no transform": lambda: pm.Exponential("x", 1, default_transform=None),
    "a mixture": lambda: pm.NormalMixture("y", pm.Dirichlet("w", [1, 2]), [0, 2], sigma=free(), observed=Y),
    "censored": lambda: pm.Censored("y", pm.Normal.dist(0, free()), 0.3, None, observed=Y),
    "truncated": lambda: pm.Truncated("y", pm.Normal.dist(free(), 1), 0, 3, observed=Y),
    "nested bounds": lambda: pm.Uniform("b", 0, pm.Uniform("a", 1, 2)),
    "ordered": lambda: free(shape=3, transform=pm.distributions.transforms.ordered, initval=[0, 1, 2]),
    "zero sum": lambda: pm.ZeroSumNormal("x", pm.HalfNormal("s"), shape=3),
    "a Cholesky factor": lambda: pm.LKJCholeskyCov("c", n=2, eta=2, sd_dist=pm.Exponential.dist(1)),
    "a walk": lambda: pm.GaussianRandomWalk("x", sigma=free("s"), init_dist=pm.Normal.dist(), steps=3),
    "missing values": lambda: pm.Normal("y", free(), 1, observed=np.append(Y, np.nan)),
    "zero inflated": lambda: pm.ZeroInflatedPoisson("y", free(), pm.HalfNormal("m"), observed=[0, 2]),
    "ordinal": lambda: pm.OrderedLogistic("y", free(), [0.0, 1.0], observed=[0, 2, 1]),
    "a recursion": recursion,
    "data": with_data,
}


@pytest.mark.parametrize("name", MODELS)
def test_the_density_is_pymcs_own_inside_and_outside_the_support(name):
    with pm.Model() as theirs:
        MODELS[name]()
    model = tg.Model.from_pymc(theirs)
    program, logp = adapt(model), theirs.compile_logp(mode=pytensor.compile.mode.Mode("py", "stabilize"))
    shapes = getattr(program, "_plain", program).shapes
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()])
    points = np.random.default_rng(0).normal(0.4, 1.2, (program.size, 24))
    with np.errstate(all="ignore"):
        expected = [
            logp(
                {
                    key: part.reshape(shapes[key])
                    for key, part in zip(shapes, np.split(point, ends), strict=False)
                }
            )
            for point in points.T
        ]
        found = make_target(program, 24).logp(points)
    assert np.isfinite(expected).any()
    assert_allclose(found, expected, rtol=1e-7)


def assert_mean(samples, exact):
    assert samples.converged, samples.problems
    assert abs(samples.mean[0] - exact) < 4 * samples.mcse_mean[0]


def mean_under(density, low, high):
    return integrate.quad(lambda x: x * density(x), low, high)[0] / integrate.quad(density, low, high)[0]


def test_a_probability_with_a_normal_prior_stays_a_probability():
    with pm.Model() as model:
        pm.Bernoulli("y", pm.Normal("p", 0.5, 0.5), observed=np.ones(10))
    assert_mean(tg.sample(model, ess=1000), mean_under(lambda p: stats.norm.pdf(p, 0.5, 0.5) * p**10, 0, 1))


def test_initial_values_and_a_truncated_normal():
    with pm.Model() as model:
        pm.Truncated("x", pm.Normal.dist(pm.Normal("m", 0, 1e-3, initval=0), 1), 1, None, initval=2)
    samples = tg.sample(model, ess=400)
    assert abs(samples.mean[1] - stats.truncnorm.mean(1, np.inf)) < 4 * samples.mcse_mean[1]


def test_a_branch_that_is_not_taken_does_not_spoil_the_gradient():
    with pm.Model() as model:
        x = pm.Normal("x")
        pm.Potential("tilt", pt.switch(x > 0, x * pt.sqrt(x) / 2, 0))
    exact = mean_under(lambda x: stats.norm.pdf(x) * np.exp(max(x, 0) ** 1.5 / 2), -9, 12)
    assert_mean(tg.sample(model, ess=400), exact)


def boxed(centre):
    class Box(pt.Op):
        itypes, otypes = [pt.dscalar], [pt.dscalar]

        def perform(self, node, inputs, outputs):
            outputs[0][0] = np.array(-((inputs[0] - centre) ** 2) / 2)

    with pm.Model() as model:
        x = pm.Normal("x")
        pm.Potential("box", Box()(x))
        pm.Deterministic("twice", 2 * x)
    return model


def test_a_black_box_op_is_sampled_on_a_cluster_and_known_by_its_code(two_workers, tmp_path):
    samples = tg.sample(boxed(3.0), ess=400, out=tmp_path / "job", client=two_workers)
    assert samples.kernel == "metropolis"
    assert_mean(samples, 1.5)
    assert_allclose(samples["twice"], 2 * samples["x"])
    assert tg.sample(boxed(3.0), ess=400).to_dict() == samples.to_dict()
    assert tg.sample(boxed(3.0), ess=400, out=tmp_path / "job").to_dict() == samples.to_dict()
    with pytest.raises(tg.StoreError, match="model has changed"):
        tg.sample(boxed(4.0), ess=400, out=tmp_path / "job")


def test_the_callers_precision_in_jax_is_kept():
    script = """
import jax, pymc, tallgrass
with pymc.Model() as model:
    pymc.Normal("x", 1e9, 1e-3, shape=2)
assert 5e-4 < tallgrass.sample(model, ess=200).sd[0] < 2e-3
assert jax.numpy.ones(1).dtype == "float32"
"""
    subprocess.run([sys.executable, "-c", script], check=True)
