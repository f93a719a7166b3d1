"""A NumPyro model means here what it means to NumPyro's own samplers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tallgrass as tg
from tallgrass.mcmc.model import adapt
from tallgrass.mcmc.targets.base import make_target

numpyro = pytest.importorskip("numpyro")
jax = pytest.importorskip("jax")
laws, sample, handlers = numpyro.distributions, numpyro.sample, numpyro.handlers
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

Y = np.array([1.2, 0.4, 2.5, 0.3])


def free():
    return sample("x", laws.Normal(0.5, 1))


def masked_and_scaled():
    x = free()
    with numpyro.plate("rows", 4), handlers.mask(mask=Y > 1), handlers.scale(scale=3.0):
        sample("y", laws.Normal(x), obs=Y)


def recursion():
    from numpyro.contrib.control_flow import scan

    x = free()
    scan(lambda last, y: (sample("y", laws.Normal(x * last), obs=y), None), 0.0, Y)


def decentred():
    with handlers.reparam(config={"z": numpyro.infer.reparam.LocScaleReparam(0)}):
        sample("z", laws.Normal(free(), sample("s", laws.HalfNormal())))


# In the first rows the parameters leave their support.
MODELS = {
    "a probability": lambda: sample("y", laws.Bernoulli(free()), obs=np.ones(10)),
    "a scale": lambda: sample("y", laws.Normal(0, free()), obs=Y),
    "a bound": lambda: sample("y", laws.Uniform(0, 2.5 + free()), obs=jax.numpy.asarray(Y)),
    "nested bounds": lambda: sample("b", laws.Uniform(0, sample("a", laws.Uniform(1, 2)))),
    "truncated": lambda: sample("t", laws.TruncatedNormal(free(), 1, low=0)),
    "a simplex": lambda: sample("y", laws.Categorical(sample("w", laws.Dirichlet(Y))), obs=np.arange(3)),
    "a Cholesky factor": lambda: sample("c", laws.LKJCholesky(3, 2.0)),
    "improper": lambda: numpyro.factor(
        "f", -sample("s", laws.ImproperUniform(laws.constraints.positive, (), ()))
    ),
    "zero sum": lambda: sample("z", laws.ZeroSumNormal(1.0, (3,))),
    "masked and scaled": masked_and_scaled,
    "a recursion": recursion,
    "decentred": decentred,
}


@pytest.mark.parametrize("name", MODELS)
def test_the_density_is_the_one_that_nuts_gets(name):
    model = tg.Model.from_numpyro(MODELS[name])
    program = adapt(model)
    points = np.random.default_rng(0).normal(0.4, 1.2, (program.size, 24))
    initialize_model, inside = (
        numpyro.infer.util.initialize_model,
        numpyro.infer.init_to_value(values={"x": 0.5}),
    )
    with jax.enable_x64(True):
        start, potential, *_ = initialize_model(jax.random.key(0), MODELS[name], init_strategy=inside)
        ends = np.cumsum([np.size(start.z[key]) for key in program.latent])

        def theirs(point):
            parts = zip(program.latent, jax.numpy.split(point, ends), strict=False)
            return -potential({key: part.reshape(np.shape(start.z[key])) for key, part in parts})

        expected = np.asarray(jax.jit(jax.vmap(theirs))(points.T))
    assert np.isfinite(expected).any()
    assert_allclose(make_target(program, 24).logp(points), expected, rtol=1e-9)
