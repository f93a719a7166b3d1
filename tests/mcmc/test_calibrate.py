"""Simulation-based calibration: of wrong models, and of our own kernels."""

import jax.numpy as jnp
import numpy as np
import pytest
from mcmc.families import normal_logp, simulate_normal
from mcmc.test_each import MODEL, compiled_once, fitted  # noqa: F401

import tallgrass as tg
from tallgrass.mcmc.each.calibration import judge_ranks


def with_fault(**fault):
    def simulate(rng):
        truth, data = simulate_normal(rng)
        return truth, data | {"shape": 4.0, "shift": 0.0, "power": 1.0} | fault

    return simulate


@pytest.mark.parametrize(("count", "scalars"), [(50, 1), (1000, 1), (400, 6)])
def test_uniform_ranks_fail_one_time_in_a_hundred(count, scalars):
    rng, names = np.random.default_rng(count), list("abcdef"[:scalars])
    alarms = sum(
        bool(judge_ranks(names, rng.integers(100, size=(count, scalars)), 99)[1]) for _ in range(8000)
    )
    assert 55 <= alarms <= 105


@pytest.mark.parametrize("kernel", ["auto", "hmc", "metropolis", "slice"])
@pytest.mark.slow
def test_each_kernel_is_calibrated(kernel):
    check = tg.calibrate(MODEL, simulate_normal, 600 if kernel in ("auto", "hmc") else 100, kernel=kernel)
    assert check.passed and not check.problems and check.not_converged <= 0.02 * check.simulations
    assert (
        check.ranks.columns.tolist() == ["mean", "variance"] and check.ranks.max().max() <= check.draws == 99
    )
    assert check.contraction[0] > 0.9


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ({"shape": 8.0}, "variance is biased: it lies below"),
        ({"shift": -0.12}, "mean is biased: it lies above"),
        ({"power": 3.0}, "mean is too narrow"),
        ({"power": 0.3}, "mean is too wide"),
    ],
)
@pytest.mark.slow
def test_a_wrong_prior_or_likelihood_is_named(fault, said):
    with pytest.warns(tg.ConvergenceWarning, match=said):
        check = tg.calibrate(MODEL, with_fault(**fault), 300)
    assert not check.passed
    assert len(check.plot().axes) == 2


@pytest.mark.slow
def test_a_missing_jacobian_is_found():
    def logp(mean, log_variance, y, mask):
        return normal_logp(mean, jnp.exp(log_variance), y, mask)

    def simulate(rng):
        truth, data = simulate_normal(rng)
        return {"mean": truth["mean"], "log_variance": np.log(truth["variance"])}, data

    with pytest.warns(tg.ConvergenceWarning, match="log_variance is biased: it lies below"):
        tg.calibrate(tg.Model.from_jax(logp, {"mean": tg.real(), "log_variance": tg.real()}), simulate, 400)


def test_more_simulations_add_to_the_stored_ones(tmp_path, fitted):  # noqa: F811
    first = tg.calibrate(MODEL, simulate_normal, 30, out=tmp_path / "job")
    fitted.clear()
    more = tg.calibrate(MODEL, simulate_normal, 50, out=tmp_path / "job")
    assert sorted(fitted) == list(range(30, 50)) and more.ranks[:30].equals(first.ranks)


@pytest.mark.parametrize(
    ("simulate", "said"),
    [
        (lambda rng: {"y": [1.0]}, "must return two dicts"),
        (lambda rng: ({"mu": 1.0}, {"y": [1.0]}), 'no variable "mu"'),
        (lambda rng: ({"mean": [1.0, 2.0]}, {"y": [1.0]}), r"of shape \(\)"),
        (lambda rng: ({"mean": 1.0}, {"z": [1.0]}), 'takes no "z"'),
    ],
)
def test_mistakes_in_simulate_are_named(simulate, said):
    with pytest.raises(tg.InputError, match=said):
        tg.calibrate(MODEL, simulate, 20)
