import inspect
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import tallgrass as tg
from tallgrass.cli import where
from tallgrass.cli.main import COMMANDS, main

A = np.random.default_rng(0).standard_normal((300, 4)) * [5, 3, 2, 1]
FRAME = pd.DataFrame(A, columns=["a", "b", "c", "y"])

MODEL = """
import numpy as np
import tallgrass as tg
from constants import CENTRE

print("a model may print")
model = tg.Model(lambda x: -0.5 * ((x - CENTRE) ** 2).sum(axis=1), 2, grad=lambda x: CENTRE - x)
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("A.npy", A)
    np.save("b.npy", A @ [1, 2, 3, 4])
    holed = FRAME.copy()
    holed.loc[7, "y"] = np.nan
    holed.assign(label="text").to_csv("holed.csv", index=False)


@pytest.fixture
def answer(capsys):
    def answer(*words, status=0):
        assert main([*words, "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return answer


def test_lstsq_prints_json_alone(answer):
    np.testing.assert_allclose(answer("lstsq", "A.npy", "b.npy")["coef"], [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("qr A.npy", lambda: tg.qr("A.npy")),
        ("svd A.npy -k 2 --method randomized --seed 3", lambda: tg.svd("A.npy", 2, "randomized", seed=3)),
        ("pca A.npy -k 0.8 --scale", lambda: tg.pca("A.npy", 0.8, scale=True)),
        ("pca A.npy A.npy -k 1", lambda: tg.pca(["A.npy", "A.npy"], 1)),
        ("pca holed.csv --columns a,b c", lambda: tg.pca(tg.read("holed.csv", ["a", "b", "c"]))),
        ("project A.npy -k 3", lambda: tg.project("A.npy", 3)),
        ("power A.npy --gram --max-iter 500", lambda: tg.power_iteration("A.npy", gram=True, max_iter=500)),
    ],
)
def test_a_command_gives_what_its_function_gives(answer, words, call):
    assert answer(*words.split()) == call().to_dict()


def test_ingest_then_regress_then_show(answer, capsys):
    assert main(["ingest", "holed.csv", "--out", "table.zarr", "--missing", "drop"]) == 0
    capsys.readouterr()
    fit = answer("regress", "table.zarr", "y ~ a + b", "--out", "fit", "--keep", "residuals")
    peer = smf.ols("y ~ a + b", FRAME.drop(7)).fit()
    np.testing.assert_allclose(fit["stderr"], peer.bse)
    np.testing.assert_allclose(tg.load("fit").residuals, peer.resid)
    assert answer("show", "fit") == fit
    assert main(["show", "fit"]) == 0
    assert "Intercept" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["regress", "holed.csv", "y ~ a"], 'holed.csv, line 9, column "y"'),
        (["pca", "absent.npy"], "absent.npy"),
        (["pca", "A.npy", "--out", "."], "Choose a"),
        (["pca", "A.npy", "--memory", "lots"], "such as 2GB"),
        (["show", "."], "holds no Tallgrass job"),
        (["sample", "absent.py:model"], "names no Python file"),
    ],
)
def test_bad_input_exits_with_2_and_one_message(capsys, words, message):
    assert main(words) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert not printed.out
    assert "Traceback" not in printed.err


@pytest.mark.parametrize(
    "words", [["pcb"], ["pca"], ["pca", "A.npy", "--method", "magic"], ["ingest", "A.npy"]]
)
def test_bad_usage_exits_with_2(words):
    with pytest.raises(SystemExit) as exit_:
        main(words)
    assert exit_.value.code == 2


def test_a_missed_tolerance_exits_with_3(answer):
    np.save("noise.npy", np.random.default_rng(1).standard_normal((200, 200)))
    assert answer("power", "noise.npy", "--gram", "--max-iter", "2", status=3)["converged"] is False


@pytest.mark.parametrize("command", COMMANDS)
def test_help_describes_every_option_of_the_function(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    text = capsys.readouterr().out
    name = COMMANDS[command][0]
    if name in tg.__all__:
        function = getattr(tg, name)
        for option in inspect.signature(function).parameters.keys() - {"client"}:
            assert option.replace("_", "-") in text
            assert f"    {option}: " in function.__doc__
    assert f"usage: tallgrass {command}" in text


def test_the_overview_and_the_import_load_no_heavy_library():
    program = (
        "import sys, contextlib; from tallgrass.cli.main import main\n"
        "with contextlib.suppress(SystemExit): main(['--help'])\n"
        "assert not {'numpy', 'dask', 'zarr'} & sys.modules.keys()"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "principal components" in done.stdout


def test_a_model_file_and_its_neighbours_reach_a_cluster_that_cannot_import_them(tmp_path, two_workers):
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "normal.py").write_text(MODEL)
    (tmp_path / "models" / "constants.py").write_text("CENTRE = 7.0")
    words = [
        "sample",
        "models/normal.py:model",
        "--chains",
        "256",
        "--draws",
        "100",
        "--out",
        "run",
        "--json",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "tallgrass", *words, "--cluster", two_workers.scheduler.address],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["converged"] is True
    np.testing.assert_allclose(tg.load("run").summary()["mean"], 7, atol=0.05)


def test_a_job_on_a_file_loads_only_what_it_uses(tmp_path):
    (tmp_path / "t.csv").write_text("x,y\n1,2\n2,5\n3,7\n")
    code = (
        "import sys; from tallgrass.cli.main import main; main(['regress', 't.csv', 'y ~ x']);"
        "print(*{'dask.array', 'distributed', 'numba', 'xarray', 'zarr'} & sys.modules.keys(), "
        "file=sys.stderr)"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert "Intercept" in done.stdout
    assert not done.stderr.strip()


def test_a_large_job_has_a_dashboard_and_starts_no_process(tmp_path, monkeypatch, capsys):
    np.save(tmp_path / "a.npy", values := np.random.default_rng(0).normal(size=(999, 3)))
    monkeypatch.setattr(where, "_LEAST_READ_BYTES", 0)
    monkeypatch.setattr(where, "_MOST_THREADS", np.inf)
    monkeypatch.setattr("distributed.Nanny.start_unsafe", None)
    assert main(["fit-gaussian", str(tmp_path / "a.npy"), "--json"]) == 0
    printed = capsys.readouterr()
    assert "Dashboard: http://127.0.0.1" in printed.err
    assert json.loads(printed.out)["mean"] == tg.fit_gaussian(values).mean.tolist()


def test_a_performance_report_replaces_a_file_only_if_asked_and_never_the_input(
    two_workers, tmp_path, capsys
):
    np.save("rows.npy", A)
    (notes := tmp_path / "notes.html").write_text("mine")
    words = ["pca", "rows.npy", "--cluster", two_workers.scheduler.address, "--performance-report"]
    assert main([*words, "notes.html", "--out", "job"]) == 2
    assert "notes.html exists" in capsys.readouterr().err
    assert (notes.read_text(), (tmp_path / "job").exists()) == ("mine", False)
    assert main([*words, "rows.npy", "--overwrite"]) == 2
    assert main([*words, "notes.html", "--overwrite"]) == 0
    assert "Dask Performance Report" in notes.read_text()
    np.save("gap.npy", A * np.nan)
    assert main([words[0], "gap.npy", *words[2:], "other.html"]) == 2
    assert not (tmp_path / "other.html").exists()
