"""No run may be both wrong and converged."""

import re

import hard_targets
import numpy as np
import pytest
from mcmc import targets

import tallgrass as tg
from tallgrass.demo import schools

pytestmark = [
    pytest.mark.filterwarnings("ignore::tallgrass.ConvergenceWarning"),
    pytest.mark.usefixtures("one_thread"),
]


def assert_right(samples, name, exact):
    row = samples.summary().loc[name]
    assert samples.converged, samples.problems
    assert abs(row["mean"] - exact) < 4.5 * row["mcse_mean"] < row["sd"] / 4


def assert_right_or_told_the_cure(samples, name, exact):
    """Giving up is allowed only with advice that works, so each test also follows the advice."""
    if samples.converged:
        assert_right(samples, name, exact)
    else:
        assert any("non-centred form" in problem for problem in samples.problems), samples.problems


@pytest.mark.parametrize("gradient", [True, False])
def test_two_far_modes_of_unequal_weight(gradient):
    with pytest.warns(tg.ConvergenceWarning, match="2 modes"):
        samples = tg.sample(targets.two_modes(20, 0.2, gradient=gradient), chains=128, draws=50)
    assert not samples.converged


@pytest.mark.parametrize("gradient", [True, False])
@pytest.mark.slow
def test_neals_funnel(gradient):
    centred = tg.sample(targets.funnel(gradient=gradient), chains=128, draws=100)
    assert_right_or_told_the_cure(centred, "v", 0)
    non_centred = targets.normal(0, [3] + [1] * 9, gradient)
    assert_right(tg.sample(non_centred, chains=128, draws=100 if gradient else 1000), "x[0]", 0)


@pytest.mark.slow
def test_centred_eight_schools():
    exact = targets.schools_by_quadrature()["tau"]
    assert_right_or_told_the_cure(tg.sample(targets.centred_schools(), chains=128, draws=100), "tau", exact)
    assert_right(tg.sample(schools.model, chains=128, draws=200), "tau", exact)


def test_an_improper_posterior_is_not_converged():
    model = tg.Model(lambda x: -(x[:, 0] ** 2) / 2, 2, lambda x: x * [-1, 0])
    samples = tg.sample(model, chains=128, draws=50)
    assert not samples.converged
    assert "proper" in " ".join(samples.problems)


def test_a_nan_density_is_rejected_and_counted():
    model = tg.Model(lambda x: np.where(x[:, 0] > 2, np.nan, -(x[:, 0] ** 2) / 2), 1, lambda x: -x)
    samples = tg.sample(model, chains=128, draws=100)
    assert samples["x"].max().compute() <= 2
    assert samples.nan_rejections > 0
    assert float(re.search(r"NaN .* in chain \d+, at x = \[(.*?)\]", samples.problems[0])[1]) > 2


def test_a_nan_that_spoils_the_gradient_too_is_not_blamed_on_a_funnel():
    jnp = pytest.importorskip("jax.numpy")
    model = tg.Model.from_jax(lambda a, b: jnp.sqrt(a) - a**2 - b**2, {"a": tg.real(), "b": tg.real()})
    problem = tg.sample(model, 8, 200).problems[0]
    assert re.search(r"NaN.* chain \d, at a = -", problem), problem


@pytest.mark.slow
def test_the_limit_on_rhat_allows_for_the_number_of_quantities():
    runs = [tg.sample(targets.normal(np.zeros(100), 1), 64, 50, seed=seed) for seed in range(5)]
    assert all(run.converged for run in runs)
    assert max(run.rhat.max() for run in runs) > 1.01


@pytest.mark.slow
@pytest.mark.parametrize("name", hard_targets.TARGETS)
def test_no_hard_target_is_wrong_and_converged_in_any_unit(name):
    pytest.importorskip("jax")
    target, easy = hard_targets.TARGETS[name], ("centred schools, precise", "Student t of 3", "near modes")
    for unit in hard_targets.UNITS:
        found = hard_targets.outcome(target, target.model(unit), unit, seed=0)
        assert found == "right" or (found == "flagged" and name not in easy), unit


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_hierarchy_has_one_answer_and_cost_in_any_unit(seed):
    pytest.importorskip("jax")
    costs = []
    for unit in hard_targets.UNITS:
        target = hard_targets.intercepts(seed, unit)
        samples = tg.sample(target.model(1), ess=1000)
        assert samples.converged
        assert target.errors_off(samples, 1) < 4
        costs.append(samples.gradients)
    assert max(costs) < 2 * min(costs)


def raising(x):
    raise ZeroDivisionError("the user's own mistake")


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (tg.Model(raising, 2), ZeroDivisionError, "own mistake"),
        (tg.Model(lambda x: -(x**2).sum(), 2), tg.InputError, r"shape \(\)"),
        (tg.Model(lambda x: -(x**2), 2), tg.InputError, "axis=-1"),
        (tg.Model(lambda x: -(x**2).sum(axis=1), 2, lambda x: -x), tg.InputError, r'wrong for "x\[0\]"'),
        (tg.Model(lambda x: -((x - x.mean()) ** 2).sum(axis=1), 2), tg.InputError, "mix chains"),
        (tg.Model(lambda x: np.full(len(x), np.nan), 2), tg.InputError, "every start"),
    ],
)
def test_a_faulty_model_is_refused_before_a_folder_is_made(model, error, message, tmp_path):
    with pytest.raises(error, match=message):
        tg.sample(model, out=tmp_path / "job")
    assert not (tmp_path / "job").exists()
