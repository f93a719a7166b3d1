"""The installed program: each operation with its defaults alone, and the main jobs through a kill."""

import json
import os
import shlex
import signal
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from parts.processes import kill_group, running
from parts.program import environment

import tallgrass as tg
from tallgrass.demo import schools
from tallgrass.demo.tour import FORMULA, MEASURES, flights_file
from tallgrass.registry import OPERATIONS

CODE = """
import numpy as np
import tallgrass as tg

model = tg.Model(lambda x: -(x**2).sum(axis=1) / 2, 2, lambda x: -x)

def step(state, rng):
    return {"x": state["x"] / 2 + rng.normal(size=state["x"].shape)}

def init(rng, count):
    return {"x": rng.normal(size=count)}

def energy(x):
    return x.sum(axis=1)
"""
FAMILY = """
import tallgrass as tg

model = tg.Model.from_jax(lambda x, y: -(x[0] ** 2 + ((x - y) ** 2).sum()) / 2, 1)

def simulate(rng):
    mean = rng.normal()
    return {"x": [mean]}, {"y": rng.normal(mean, 1, 2)}

datasets = [{"y": [1.0, 2.0]}, {"y": [0.5, 0.0]}]
"""
STAN = "parameters { real x; } model { x ~ std_normal(); } generated quantities { real log_lik = x / 9; }"
# The arguments that have no default, and a word of what is printed.
REQUIRED = {
    "ingest": ("table.csv --out store", "rows"),
    "describe": ("table.csv", "mean"),
    "apply": ("model rows.npy scores.csv", "scores.csv"),
    "lstsq": ("rows.npy y.npy", "coef"),
    "qr": ("rows.npy", "rank"),
    "pinv": ("rows.npy", "rank"),
    "svd": ("rows.npy", "frobenius_error"),
    "pca": ("rows.npy", "explained_variance"),
    "project": ("wide.npy -k 400", "distortion"),
    "power": ("square.npy", "values"),
    "regress": ("table.csv 'y ~ a + b'", "Intercept"),
    "glm": ("table.csv 'won ~ a + b'", "Intercept"),
    "mixed": ("table.csv 'y ~ a + (1 | won)'", "Residual"),
    "lasso": ("table.csv 'y ~ a + b'", "penalty"),
    "scan": ("rows.npy y.npy", "pvalues"),
    "bayes-regress": ("table.csv 'y ~ a + b'", "Intercept"),
    "fit-gaussian": ("rows.npy", "mean"),
    "ppca": ("rows.npy -k 1", "noise"),
    "factor-analysis": ("rows.npy -k 1", "noise"),
    "mixture": ("rows.npy -k 1", "weight"),
    "pagerank": ("edges.txt", "node"),
    "hits": ("edges.txt", "node"),
    "communities": ("edges.txt", "modularity"),
    "markov": ("square.npy", "stationary"),
    "sample": ("code.py", "rhat"),
    "sample-each": ("family.py family.py", "converged"),
    "calibrate": ("family.py family.py", "simulations"),
    "loo": ("fit mean.stan", "elpd"),
    "run-chains": ("code.py code.py --chains 8 --draws 400", "rhat"),
    "gibbs": ("code.py --sites 2", "rhat"),
    "sample-glm": ("table.csv 'won ~ a'", "rhat"),
}


def test_every_operations_command_is_listed():
    assert REQUIRED.keys() == {entry.command for entry in OPERATIONS.values()} - {None}


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(command, marks=[pytest.mark.slow] * (".py" in words))
        for command, (words, _) in REQUIRED.items()
    ],
)
def test_a_command_runs_with_its_defaults(command, shell):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(200, 4)) + rng.normal(size=(200, 1))
    square = rng.random((5, 5)) + 1
    for name, values in {"rows": rows, "y": rows[:, 0] ** 2, "wide": rng.normal(size=(3, 3000))}.items():
        np.save(name, values)
    np.save("square", square / square.sum(axis=1, keepdims=True))
    np.savetxt("edges.txt", rng.integers(12, size=(60, 2)), "%d")
    frame = pd.DataFrame(rows[:, :3], columns=["a", "b", "y"])
    frame.assign(won=1 * (rows[:, 3] > 0)).to_csv("table.csv", index=False)
    Path("code.py").write_text(CODE)
    Path("family.py").write_text(FAMILY)
    tg.pca(rows, 2).save("model")
    if command == "loo":
        Path("mean.stan").write_text(STAN)
        tg.sample("mean.stan", ess=400, out="fit")
    words, expected = REQUIRED[command]
    assert expected in shell(f"tallgrass {command} {words}")


def stored_bytes(folder):
    """The result's scalars, and every other file that a reader opens."""
    files = {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
    found = {str(name): path.read_bytes() for name, path in files.items() if name.parts[0] != "_work"}
    return found | {"zarr.json": json.loads(found["zarr.json"])["attributes"]["tallgrass_job"]["result"]}


def kill_at_work(line, out, checkpoints):
    """Once it has stored so many checkpoints. It runs in short slices, so that it can't end unseen."""
    with running(shlex.split(line), Path("log"), env=environment(Path.cwd())) as process:
        while sum(path.is_file() for path in out.glob("_work/steps/**/*")) < checkpoints:
            assert process.poll() is None, Path("log").read_text()
            os.kill(process.pid, signal.SIGCONT)
            time.sleep(0.02)
            os.kill(process.pid, signal.SIGSTOP)
        kill_group(process.pid)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "checkpoints"),
    [
        (f"tallgrass regress flights.csv.zip '{FORMULA}' --missing drop --keep residuals", 2),
        (f"tallgrass pca flights.csv.zip --columns {','.join(MEASURES)} --missing drop --keep scores", 2),
        ("tallgrass sample model.py:model --ess 1000", 8),
    ],
    ids=["regress", "pca", "sample"],
)
def test_a_killed_command_resumes_to_the_same_bytes(line, checkpoints, shell, tmp_path):
    Path("flights.csv.zip").symlink_to(flights_file())
    Path("model.py").write_text(Path(schools.__file__).read_text())
    printed = shell(f"{line} --out runs/undisturbed")

    kill_at_work(f"{line} --out runs/normal", tmp_path / "runs/normal", checkpoints)
    assert "interrupted" in shell("tallgrass status runs/normal")
    assert shell(f"{line} --out runs/normal") == printed
    assert stored_bytes(tmp_path / "runs/normal") == stored_bytes(tmp_path / "runs/undisturbed")
