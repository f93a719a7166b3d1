"""Stan programs, wherever a model works."""

import json
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from parts.processes import kill_group
from parts.program import environment
from scipy import stats

import tallgrass as tg
from tallgrass.cli.main import main

stanli = pytest.importorskip("stanli")
pytestmark = pytest.mark.usefixtures("one_thread")

MEAN = """
data { int<lower=0> N; vector[N] y; }  // { no block }
parameters { real mu; }
transformed parameters { matrix[2, 3] grid = [[1, 2, 3], [4, 5, 6]] + mu; }
model { mu ~ std_normal(); y ~ normal(mu, 1); }
generated quantities {
  real again = normal_rng(mu, 1);
  vector[N] log_lik;
  for (n in 1:N) log_lik[n] = normal_lpdf(y[n] | mu, 1);
}
"""
DATA = {"N": 3, "y": [1.0, 2.5, 0.5]}


def of_model(statements, data=None):
    return tg.Model.from_stan(
        f"data {{ vector[2] y; }} parameters {{ real x; }} model {{ {statements} }}", data
    )


@pytest.mark.slow
def test_the_reference_programs_match_their_references(reference_data):
    folders = sorted((reference_data / "posteriordb").glob("*/model.stan"))
    assert len(folders) == 15
    for program in folders:
        samples = tg.sample(tg.Model.from_stan(program, program.with_name("data.json")), ess=1000)
        assert samples.converged, program
        table = samples.summary()
        for name, known in json.loads(program.with_name("reference.json").read_text())["parameters"].items():
            base, _, index = name.rstrip("]").partition("[")
            own = table.loc[f"{base}[{int(index) - 1}]" if index else base]
            assert abs(own["mean"] - known["mean"]) < 4 * np.hypot(own["mcse_mean"], known["mcse_mean"]), name
            assert_allclose(own["sd"], known["sd"], rtol=0.15)


def test_results_have_stans_shapes_and_seeded_generated_quantities(tmp_path):
    model = tg.Model.from_stan(MEAN, DATA)
    samples = tg.sample(model, chains=8, draws=300, log_likelihood=True)
    mu, again = np.asarray(samples["mu"]), np.asarray(samples["again"])
    assert abs(samples.mean[0] - 1) < 4 * samples.mcse_mean[0]
    assert_allclose(samples["grid"], mu[..., None, None] + [[1, 2, 3], [4, 5, 6]])
    assert stats.kstest((again - mu).ravel(), "norm").pvalue > 1e-3
    assert len(np.unique(again)) == again.size > len(np.unique(mu))
    terms = stats.norm.logpdf(DATA["y"], mu[..., None])
    assert_allclose(samples.to_datatree()["log_likelihood"]["log_lik"], terms)
    tg.sample(model, chains=8, draws=130, out=tmp_path / "job")
    assert_array_equal(tg.sample(model, chains=8, draws=300, out=tmp_path / "job")["again"], again)


def test_the_job_is_known_by_the_program_its_includes_and_its_data(tmp_path):
    def sample():
        model = tg.Model.from_stan(tmp_path / "model.stan", tmp_path / "data.json")
        return tg.sample(model, ess=100, out=tmp_path / "job").mean

    files = {
        "model.stan": "data { real y; } parameters { real x; } model {\n#include prior.stan\n"
        "y ~ normal(x, 1); }",
        "prior.stan": "x ~ normal(0, 1);",
        "data.json": '{"y": 1}',
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    first = sample()
    for name, text in files.items():
        (tmp_path / name).write_text(text.replace("1", "2"))
        with pytest.raises(tg.StoreError, match="model has changed"):
            sample()
        (tmp_path / name).write_text(f"\n{text}\n")
        assert_array_equal(sample(), first)


@pytest.mark.slow
def test_killed_on_a_cluster_of_processes_it_resumes_to_the_same_bits(reference_data, tmp_path):
    program, data = (reference_data / "posteriordb/arK-arK" / name for name in ("model.stan", "data.json"))
    words = ["sample", program, "--data", data, "--chains", 8, "--draws", 1500, "--workers", 2]
    line = ["tallgrass", *map(str, words), "--out", str(out := tmp_path / "job")]
    with subprocess.Popen(line, env=environment(tmp_path), start_new_session=True) as process:
        while len(list(out.glob("posterior/alpha/c/*/*"))) < 6:
            assert process.poll() is None
            time.sleep(0.05)
        kill_group(process.pid)
    assert 0 < tg.load(out).draws < 1500
    subprocess.run(line, env=environment(tmp_path), check=True)
    whole = tg.sample(tg.Model.from_stan(program, data), chains=8, draws=1500)
    assert_array_equal(tg.load(out)["beta"], whole["beta"])


def test_a_rejection_is_a_point_of_no_density():
    samples = tg.sample(
        of_model('if (x < 0) reject("out of range: ", x); x ~ std_normal();', {"y": [0, 0]}), ess=500
    )
    assert (samples.converged, samples.nan_rejections) == (True, 0)
    assert abs(samples.mean[0] - (2 / np.pi) ** 0.5) < 4 * samples.mcse_mean[0]


@pytest.mark.parametrize(
    "statement",
    [
        "1 ~ normal(0, x);",
        "1 ~ categorical([x, 1]');",
        "[1, 1] ~ multi_normal([0, 0], [[1, x], [0, 1]]);",
        "target += sum(inverse_spd([[x, 0], [0, 1]]));",
        "target += tgamma(x) + bessel_second_kind(1, 2 + x);",
        "target += ode_rk45_tol(grow, [1]', 0, {10}, 1e-6, 1e-6, 50, -x)[1, 1];",
        "target += ode_bdf(grow, [1]', 0, {10}, -x)[1, 1];",
        "target += solve_powell(rootless, [1]', x)[1];",
        "require(x);",
    ],
)
def test_domain_errors_and_an_included_reject_are_points_of_no_density(statement, tmp_path):
    (tmp_path / "own.stan").write_text(
        """vector grow(real t, vector y, real a) { return a * y .* y; }
        vector rootless(vector y, real a) { return y .* y + a * a; }
        void require(real x) { if (x < 0) reject(x, " is low; see a//b"); }"""
    )
    (program := tmp_path / "model.stan").write_text(
        f"functions {{\n#include own.stan\n}} parameters {{ real x; }} model {{ {statement} }}"
    )
    from tallgrass.mcmc.adapters.stan import Program, StanAdapter

    assert StanAdapter(Program.read(program), None).logp(np.array([-1.0])) == -np.inf


@pytest.mark.parametrize(
    ("statements", "y", "message"),
    [
        ("\nx ~ norml(0, 1);", [0, 0], r"(?s)does not compile.*line 2.*norml"),
        ("y ~ normal(x, 1);", [0, 0, 0], r"can't take its data.*name=y.*declared=\(2\)"),
        ("y ~ normal(x, 1);", [0, np.nan], r"no density at any start.*is nan"),
        ("y ~ normal(x, 1);", ["a", "b"], "string values"),
        ("y ~ normal(x, 1);", {1, 2}, "must hold numbers"),
        ("y[x > 0 ? 3 : 1] ~ normal(x, 1);", [0, 0], "out of range"),
        ("y ~ normal(x + 1 %/% (x > 0), 1);", [0, 0], "denominator is 0"),
        ("y ~ normal(rep_vector(x, 3), 1);", [0, 0], "same size"),
        ("} generated quantities { real<lower=0> z = x - 99;", [0, 0], "z is -"),
        ("x ~ std_normal(); } generated quantities { tuple(real, int) t = (x, 1);", [0, 0], "can't compute"),
    ],
)
def test_a_mistake_is_named_in_stans_words(statements, y, message):
    with pytest.raises(tg.InputError, match=message):
        tg.sample(of_model(statements, {"y": y}), ess=50)


def test_a_library_with_bridgestans_interface_is_loaded():
    """stanli's own is one, and takes its program among the data."""
    direct = stanli.bridgestan_model(stan_code=MEAN, data=DATA)
    if not sys.platform.startswith("linux"):
        pytest.skip("its name ends in .so on Linux")
    found, expected = (
        tg.sample(tg.Model.from_stan(*each), ess=100)
        for each in [(direct.lib_path, json.loads(direct.data)), (MEAN, DATA)]
    )
    assert_array_equal(found["again"], expected["again"])


def test_groups_of_a_table_need_no_sizes(tmp_path):
    (program := tmp_path / "mean.stan").write_text(MEAN)
    frame = pd.DataFrame({"kind": list("aabbbbb"), "y": [1, 2, 0, 0.5, 1, 0, 0.25], "note": "text"})
    fits = tg.sample_each(program, frame, by="kind", loo=True)
    assert fits.converged.all()
    assert (np.abs(fits.mean[:, 0] - [3 / 3, 1.75 / 6]) < 4 * fits.mcse_mean[:, 0]).all()
    alone = tg.loo(fits["b"], tg.Model.from_stan(program, {"N": 5, "y": frame.y[2:]}))
    assert_allclose(fits.loo.loc["b", ["elpd", "se", "p"]], [alone.elpd, alone.se, alone.p], rtol=0.01)


@pytest.mark.slow
def test_calibration_tells_a_right_program_from_a_wrong_one():
    def simulate(rng):
        return {"mu": (mu := rng.normal())}, {"y": rng.normal(mu, 1, 3)}

    assert tg.calibrate(MEAN, simulate, 40).passed
    with pytest.warns(tg.ConvergenceWarning, match="too narrow"):
        tg.calibrate(MEAN.replace("y ~ normal(mu, 1)", "y ~ normal(mu, 0.2)"), simulate, 40)


def test_the_commands_take_a_program_and_its_data(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mean.stan").write_text(MEAN)
    (tmp_path / "data.json").write_text(json.dumps(DATA))
    given = ["mean.stan", "--data", "data.json", "--json"]
    assert main(["sample", *given, "--chains", "8", "--draws", "200", "--out", "fit"]) == 0
    assert json.loads(capsys.readouterr().out)["names"][:2] == ["mu", "grid[0, 0]"]
    assert main(["loo", "fit", *given, "--workers", "1"]) == 0
    assert len(json.loads(capsys.readouterr().out)["pointwise"]) == 3
    assert main(["sample", "mean.stan"]) == 2
    assert "can't take its data" in capsys.readouterr().err


def test_a_simulated_log_lik_has_other_random_numbers_at_each_draw():
    program = """
    data { vector[20] y; }
    parameters { real m; vector[0] unused; }
    model { m ~ normal(0, 3); y ~ normal(m, sqrt(2)); }
    generated quantities {
      vector[20] log_lik;
      real noise = normal_rng(0, 0.3);
      for (n in 1:20) log_lik[n] = normal_lpdf(y[n] | m, sqrt(2)) + noise;
    }
    """
    y = np.random.default_rng(0).normal(0, 1.4, 20)
    model = tg.Model.from_stan(program, {"y": y})
    variance = 1 / (1 / 9 + 19 / 2)
    exact = stats.norm.logpdf(y, variance * (y.sum() - y) / 2, np.sqrt(2 + variance)).sum()
    # A harmonic mean of lognormal noise loses half its variance.
    assert_allclose(tg.loo(tg.sample(model, ess=2000), model).elpd, exact - 20 * 0.045, atol=0.5)


def test_init_may_leave_out_a_unit_vector_but_not_mistake_a_shape():
    program = "parameters { vector[2] m; unit_vector[2] u; } model { m ~ std_normal(); }"
    assert np.abs(tg.sample(program, ess=400, init={"m": [1, 2]}).summary()["mean"]).max() < 0.25
    with pytest.raises(tg.InputError, match=r"shape \(2,\)"):
        tg.sample(program, init={"m": 1})
