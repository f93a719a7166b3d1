import numpy as np
import pytest
from mcmc import targets
from numpy.testing import assert_allclose, assert_array_equal

import tallgrass as tg
from tallgrass.engine.steps import in_task

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.mark.parametrize("gradient", [True, False])
def test_tempering_weighs_two_far_modes(gradient):
    model = targets.two_modes(20, 0.2, gradient=gradient)
    samples = tg.sample(model, chains=128, draws=100, kernel="tempering")
    weight, error = samples.expect(lambda draws: draws["x"][..., 0] > 0)
    assert samples.converged
    assert abs(weight - 0.2) < 4 * error < 0.06
    assert samples.round_trips > 2 * 128


@pytest.mark.slow
def test_slice_sampling_of_a_black_box_with_a_boundary():
    model = tg.Model(lambda x: -x[0] if x[0] > 0 else -np.inf, 1, vectorized=False)
    samples = tg.sample(model, chains=64, draws=150, kernel="slice")
    assert samples.converged
    assert abs(samples.mean[0] - 1) < 4 * samples.mcse_mean[0]


@pytest.mark.slow
def test_a_thousand_dimensions_get_a_metric_of_low_rank():
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.standard_normal((1000, 4)))[0]
    sds, scales, calls = np.array([30, 10, 0.1, 0.03]), np.geomspace(0.1, 10, 1000), []

    def grad(x):
        calls.append(len(x))
        x = x / scales
        return -(x + (x @ axes * (sds**-2 - 1)) @ axes.T) / scales

    model = tg.Model(lambda x: (x * grad(x)).sum(axis=1) / 2, 1000, grad)
    samples = tg.sample(model, chains=128, draws=120)
    assert samples.converged
    assert_allclose((samples["x"].compute() / scales @ axes).std(axis=(0, 1)), sds, rtol=0.06)
    # A diagonal metric would need a thousand gradients for each draw.
    assert sum(calls) / 128 < 10_000


@pytest.mark.slow
def test_intervals_of_two_standard_errors_cover_the_truth():
    model, _ = targets.correlated_normal(8, 100)
    runs = [tg.sample(model, chains=64, draws=60, seed=seed) for seed in range(12)]
    for found, error in (("mean", "mcse_mean"), ("q50", "mcse_q50")):
        scores = np.concatenate([getattr(run, found) / getattr(run, error) for run in runs])
        assert 0.75 < scores.std() < 1.25


@pytest.mark.slow
def test_a_slow_segment_resumes_from_its_in_task_checkpoint_after_the_density_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(in_task, "SAVE_AFTER_SECONDS", 0)
    calls, limit = [], [np.inf]

    def logp(x):
        calls.append(1)
        if len(calls) > limit[0]:
            raise ZeroDivisionError("the user's own mistake")
        return -(x**2).sum(axis=1) / 2

    model = tg.Model(logp, 2, lambda x: -x)
    whole = tg.sample(model, chains=64, draws=250)
    limit[0] = 2 * len(calls) - 20
    with pytest.raises(ZeroDivisionError):
        tg.sample(model, chains=64, draws=250, out=tmp_path / "job", version="1")
    so_far = tg.load(tmp_path / "job")
    assert (so_far.draws, so_far.converged) == (125, False)
    assert_array_equal(so_far["x"], whole["x"][:, :125])

    calls.clear()
    limit[0] = 60
    assert_array_equal(
        tg.sample(model, chains=64, draws=250, out=tmp_path / "job", version="1")["x"], whole["x"]
    )


def test_asking_for_a_gpu_without_one_is_explained():
    jax = pytest.importorskip("jax")
    with pytest.raises(tg.InputError, match="Only JAX"):
        tg.sample(targets.normal([0], 1), device="cuda")
    if jax.default_backend() == "cpu":
        with pytest.raises(tg.InputError, match="needs an NVIDIA GPU"):
            tg.sample(tg.Model.from_jax(lambda x: -x @ x, 1), device="cuda")
