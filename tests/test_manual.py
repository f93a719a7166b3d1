"""The manual runs as a user would type it: its Python, every command that it shows, and the examples.

A block of Python or Stan that begins with a file's name, as a comment, is saved as that file.
"""

import re
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from parts.ssh import make_keys, sshd

import tallgrass as tg
from tallgrass.cli.main import COMMANDS
from tallgrass.demo.tour import flights_file

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Those that read files have tests of their own, which make the files.
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.py")) if "tg.read(" not in path.read_text("utf-8")]
pytestmark = pytest.mark.filterwarnings("error::tallgrass.errors.ConvergenceWarning")


def code_in(page):
    """Its blocks of Python and its commands, in their order. A command may stand within a sentence."""
    found = []
    for language, block, span in re.findall(r"(?s)```(\w*)\n(.*?)```|`([^`]+)`", page.read_text("utf-8")):
        if language in ("python", "stan"):
            found.append((language, block))
        lines = block.splitlines() or [" ".join(span.split())]
        found += [("command", line) for line in lines if line.startswith("tallgrass ")]
    return found


def is_name(line):
    """As in: `tallgrass regress` takes 5 seconds."""
    return line.removeprefix("tallgrass ") in COMMANDS


def fill_in(name, **keys):
    """Copy a set-up, and put the test's machines in it."""
    lines = (ROOT / "cluster" / name).read_text().splitlines()
    kept = [line for line in lines if line.partition(" ")[0] not in keys]
    Path("cluster").mkdir(exist_ok=True)
    Path("cluster", name).write_text("\n".join([*kept, *(f"{key} = {each!r}" for key, each in keys.items())]))


def give_clusters(request):
    for name in ("s3", "slurm"):
        request.getfixturevalue(name)
    fill_in("slurm.toml", jobs=1, workers=1, interface="lo")
    fill_in("local.toml", workers=1)
    zarr.create_array("s3://bucket/big.zarr", data=np.random.default_rng(0).normal(size=(2000, 12)))


def give_flights(request):
    flights = pd.read_csv(flights_file())
    flights[flights.tailnum.isin(["N14228", "N24211", "N619AA"])].to_csv("flights.csv", index=False)
    Path("model.py").write_text((ROOT / "examples/aircraft.py").read_text().partition("flights = ")[0])


# What a page takes its reader to have.
GIVEN = {"clusters.md": give_clusters, "many-posteriors.md": give_flights}


def as_case(page):
    marks = [
        pytest.mark.xdist_group(page.name),
        *[pytest.mark.slow] * (page.name in (*GIVEN, "models.md", "analysis.md")),
    ]
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", [as_case(page) for page in PAGES if code_in(page)])
def test_a_pages_code_and_commands_run(page, one_thread, shell, request, capsys):
    GIVEN.get(page.name, id)(request)
    names, printed = {"__name__": "__main__"}, ""
    for kind, code in code_in(page):
        if kind == "command":
            printed += "" if is_name(code) else shell(code)
        elif file := re.match(r"(?:#|//) (\w+\.(?:py|stan))\n", code):
            Path(file[1]).write_text(code)
        else:
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("HOME", str(Path.cwd()))
                exec(code, names)
    assert printed + capsys.readouterr().out
    assert {row["state"] for row in tg.jobs(".").to_dict("records")} <= {"done"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_command_is_shown_in_a_way_that_is_not_run(page):
    shown = re.findall(r"(?<![\w/.-])(?<!import )tallgrass\s+[a-z-]", page.read_text("utf-8"))
    assert len(shown) == sum(kind == "command" for kind, _ in code_in(page))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["local", "ssh", "gateway"])
def test_a_shipped_setup_starts_as_its_comment_says(name, shell, request, tmp_path):
    """The manual has Slurm's."""
    (line,) = re.findall(r"tallgrass cluster start \S+", (ROOT / f"cluster/{name}.toml").read_text())
    np.save("a.npy", np.eye(3))
    if name == "ssh":
        options, server = make_keys(tmp_path), sshd(tmp_path)
        port = server.__enter__()
        request.addfinalizer(lambda: server.__exit__(None, None, None))
        fill_in("ssh.toml", hosts=["127.0.0.1"], port=0, workers=1, ssh_options=[*options, "-p", str(port)])
    else:
        address = {"address": request.getfixturevalue("gateway")} if name == "gateway" else {}
        fill_in(f"{name}.toml", workers=1, **address)
    use = re.search(r"Use it with: (.*)", shell(line))[1]
    assert "explained_variance" in shell(f"tallgrass pca a.npy {use}")
    assert "has stopped" in shell(line.replace("start", "stop"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_runs(example, one_thread, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in target.read_text("utf-8").lower(), anchor


def test_the_reference_is_current():
    writer = runpy.run_path(str(ROOT / "docs/write_reference.py"))
    assert writer["PAGE"].read_text("utf-8") == writer["page"]()
