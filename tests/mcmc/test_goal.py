"""`ess=`, what a warm-up costs, and its reuse."""

import os
import time

import numpy as np
import pytest
from mcmc import targets
from numpy.testing import assert_array_equal

import tallgrass as tg
from tallgrass.demo import schools

pytestmark = [pytest.mark.filterwarnings("ignore::tallgrass.ConvergenceWarning")]


def counting(model):
    calls = []

    def grad(*values):
        calls.append(len(values[0]))
        return model.grad(*values)

    return tg.Model(model.logp, model.params, grad), calls


@pytest.mark.parametrize("ess", [100, 1000, 20_000])
def test_a_run_stops_soon_after_its_goal(ess):
    samples = tg.sample(schools.model, ess=ess)
    assert samples.converged
    reached = min(samples.ess_bulk.min(), 2 * samples.ess_tail.min())
    assert ess <= reached < 2.5 * max(ess, 400)
    tau = samples.summary().loc["tau"]
    assert abs(tau["mean"] - targets.schools_by_quadrature()["tau"]) < 4 * tau["mcse_mean"]


@pytest.mark.slow
def test_a_larger_goal_carries_the_same_chains_on_to_the_bits_of_a_fresh_run(two_workers, tmp_path):
    first = tg.sample(schools.model, ess=500, out=tmp_path / "job")
    chunk = tmp_path / "job/posterior/mu/c/0/0"
    before = chunk.stat().st_ino
    longer = tg.sample(schools.model, ess=5000, out=tmp_path / "job", client=two_workers)
    assert (longer.chains, chunk.stat().st_ino) == (first.chains, before)
    assert longer.to_dict() == tg.sample(schools.model, first.chains, ess=5000).to_dict()
    assert_array_equal(longer["z"], tg.sample(schools.model, longer.chains, longer.draws)["z"])
    assert tg.Job(tmp_path / "job").verify() == []


@pytest.mark.slow
def test_a_goal_beyond_max_draws_fails_with_advice_that_works(tmp_path):
    short = tg.sample(schools.model, ess=1000, max_draws=60, out=tmp_path / "job")
    assert (short.converged, short.draws) == (False, 60)
    assert "raise max_draws" in short.problems[-1]
    longer = tg.sample(schools.model, ess=1000, max_draws=6000, out=tmp_path / "job")
    assert longer.converged
    assert_array_equal(longer["mu"][:, :60], short["mu"])


@pytest.mark.slow
def test_a_goal_out_of_reach_is_given_up_early_with_its_cause_and_a_cure():
    model = targets.two_modes(20, 0.2)
    stuck = tg.sample(model, ess=1000)
    assert not stuck.converged
    assert stuck.draws < 3000
    assert "2 modes" in stuck.problems[0]
    assert "unlikely to help" in stuck.problems[-1]
    cured = tg.sample(model, ess=1000, kernel="tempering", init=stuck)
    weight, error = cured.expect(lambda draws: draws["x"][..., 0] > 0)
    assert cured.converged
    assert abs(weight - 0.2) < 4 * error


def test_one_chain_is_told_of_the_mode_that_it_cannot_see():
    assert "2 modes" in tg.sample(targets.two_modes(20, 0.5), 1, 2000).problems[0]


def test_four_chains_cost_four_chains_and_every_gradient_is_counted():
    model, calls = counting(targets.correlated_normal(20, 100)[0])
    samples = tg.sample(model, 4, 200)
    assert max(calls) <= 8
    assert sum(calls) <= samples.gradients < 1.1 * sum(calls) < 12_000


@pytest.mark.slow
def test_earlier_samples_spare_most_of_the_warm_up(tmp_path):
    def warm_up(samples):
        return samples.gradients - int(samples.to_datatree()["sample_stats"]["n_steps"].sum())

    model = targets.correlated_normal(30, 1e4)[0]
    first = tg.sample(model, ess=400, out=tmp_path / "job")
    afresh = tg.sample(model, ess=400, target_accept=0.97, seed=1)
    again = tg.sample(model, ess=400, init=tg.load(tmp_path / "job"), target_accept=0.97, seed=1)
    assert again.converged
    assert warm_up(again) < warm_up(afresh) / 2
    assert again.to_datatree()["sample_stats"]["acceptance_rate"].mean() > 0.93
    with pytest.raises(tg.InputError, match="30 unknowns"):
        tg.sample(schools.model, ess=400, init=first)


def test_a_black_box_is_called_by_the_workers_from_the_first_step(two_workers, tmp_path):
    log = tmp_path / "calls"

    def logp(x):
        with log.open("a") as file:
            file.write(f"{os.getpid()}\n")
        time.sleep(2e-4)
        return -((x - [1, 2]) ** 2).sum() / 2

    samples = tg.sample(tg.Model(logp, 2, vectorized=False), ess=200, client=two_workers)
    assert samples.converged
    assert (np.abs(samples.mean - [1, 2]) < 4 * samples.mcse_mean).all()
    callers = log.read_text().split()
    assert callers.count(str(os.getpid())) == 2
    assert len(set(callers[2:1000])) == 2
    assert samples.gradients == pytest.approx(len(callers), abs=1)


@pytest.mark.slow
def test_only_the_named_variables_are_stored_but_the_others_still_count():
    samples = tg.sample(schools.model, ess=400, var_names=["tau"])
    assert (samples.converged, list(samples.names), "z" in samples) == (True, ["tau"], False)
    apart = targets.two_modes(20, 0.001, 1)
    model = tg.Model(lambda a, b: apart.logp(b) - a**2 / 2, {"a": tg.real(), "b": tg.real(1)})
    assert not tg.sample(model, ess=400, var_names=["a"]).converged


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ess": 100, "draws": 10}, "not both"),
        ({"max_draws": 10}, "give draws"),
        ({"ess": 0}, "ess must be"),
        ({"ess": float("nan")}, "ess must be"),
        ({"target_accept": 95}, "between 0 and 1"),
        ({"var_names": ["Mu"]}, "some of mu, tau, z"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(tg.InputError, match=message):
        tg.sample(schools.model, **options)
