import itertools
import json

import ising
import numpy as np
import pytest
import vertex_covers
from numpy.testing import assert_array_equal

import tallgrass as tg
from tallgrass.cli.main import main

pytestmark = pytest.mark.usefixtures("one_thread")


def exact(energy, sites, beta, levels=2):
    states = np.array(list(itertools.product(range(levels), repeat=sites)))
    states = states[np.isfinite(energy(states))]
    weights = np.exp(-beta * energy(states))
    return weights @ np.column_stack([states, energy(states)]) / weights.sum()


def potts(x):
    return -(x[:, 1:] == x[:, :-1]).sum(axis=1) + 0.3 * x[:, 0]


@pytest.mark.parametrize(
    ("energy", "sites", "levels", "beta"),
    [
        (ising.energy, 16, 2, 0.25),
        (vertex_covers.size_if_cover, 10, 2, 0.0),
        (vertex_covers.size_if_cover, 10, 2, 1.0),
        (potts, 5, 3, 0.8),
    ],
)
def test_gibbs_agrees_with_enumeration(energy, sites, levels, beta):
    samples = tg.gibbs(energy, sites, levels, beta, chains=128, draws=250)
    assert samples.converged
    assert (np.abs(samples.mean - exact(energy, sites, beta, levels)) < 4.5 * samples.mcse_mean).all()
    assert np.isfinite(samples["energy"].compute()).all()


@pytest.mark.filterwarnings("ignore::tallgrass.ConvergenceWarning")
def test_a_cold_magnet_is_not_converged():
    samples = tg.gibbs(lambda x: -((2 * x - 1).sum(axis=1) ** 2), 4, beta=3, chains=64, draws=50)
    assert "Lower beta" in samples.problems[0]


def init(rng, n):
    return {"a": rng.normal(size=n) * 5, "b": np.zeros(n, int)}


def conditionals(state, rng, rho=0.6):
    state["b"] = rho * state["a"] + 0.8 * rng.normal(size=len(state["a"]))
    state["a"][:] = rho * state["b"] + 0.8 * rng.normal(size=len(state["a"]))
    return state


def test_own_conditionals_are_right_and_extend_to_the_same_bits(two_workers, tmp_path):
    whole = tg.run_chains(conditionals, init, 200, 300, warmup=20)
    product, error = whole.expect(lambda draws: draws["a"] * draws["b"])
    assert whole.converged
    assert abs(product - 0.6) < 4 * error
    assert_array_equal(whole.rhat, whole.split_rhat)
    for draws in (130, 300):
        stored = tg.run_chains(conditionals, init, 200, draws, 20, out=tmp_path / "job", client=two_workers)
    assert_array_equal(stored["b"], whole["b"])
    for draws in (300, 400):
        with pytest.raises(tg.StoreError, match="kernel has changed"):
            tg.run_chains(
                lambda *given: conditionals(*given, 0.5), init, 200, draws, 20, out=tmp_path / "job"
            )


def test_a_kernel_that_hardly_moves_is_not_converged():
    with pytest.warns(tg.ConvergenceWarning, match="R-hat"):
        tg.run_chains(
            lambda state, rng: state | {"a": state["a"] + 0.01 * rng.normal(size=len(state["a"]))},
            init,
            64,
            50,
        )


def test_a_frozen_chain_is_named():
    def step(state, rng):
        return {"a": np.where(np.arange(len(state["a"])) == 3, 0, rng.normal(size=len(state["a"])))}

    with pytest.warns(tg.ConvergenceWarning, match="Chain 3 never moved"):
        tg.run_chains(step, lambda rng, n: {"a": np.zeros(n)}, 64, 100)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda out: tg.run_chains(lambda state, rng: None, init, 4, 9, out=out),
            "must return the new state",
        ),
        (lambda out: tg.run_chains(conditionals, lambda rng, n: {"a": 0.0}, 4, 9, out=out), "first axis"),
        (lambda out: tg.gibbs(lambda x: x.sum(), 3, out=out), "axis=1"),
        (lambda out: tg.gibbs(lambda x: np.full(len(x), np.inf), 3, out=out), "allowed one as init"),
        (lambda out: tg.gibbs(potts, 3, init=[0, 1, 2], out=out), "from 0 to 1"),
    ],
)
def test_a_faulty_kernel_is_refused_before_a_folder_is_made(call, message, tmp_path):
    with pytest.raises(tg.InputError, match=message):
        call(tmp_path / "job")
    assert not (tmp_path / "job").exists()


def test_the_command_takes_an_energy_from_a_file(capsys):
    options = ["--sites", "16", "--beta", "0.1", "--chains", "64", "--draws", "100", "--json"]
    assert main(["gibbs", ising.__file__, *options]) == 0
    assert json.loads(capsys.readouterr().out)["names"][-1] == "energy"
