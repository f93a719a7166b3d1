"""The manual's code runs: its Python blocks, its blocks marked sh, and the examples."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from tallgrass.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Those that read files have tests of their own, which make the files.
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.py")) if "tg.read(" not in path.read_text("utf-8")]
pytestmark = pytest.mark.filterwarnings("error::tallgrass.errors.ConvergenceWarning")


def blocks(page):
    return re.findall(r"```(python|sh)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs(page, one_thread, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for language, code in blocks(page):
        if language == "python":
            exec(code, names)
        for line in code.splitlines() if language == "sh" else ():
            assert main(shlex.split(line)[1:]) == 0, line
    assert capsys.readouterr().out


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_runs(example, one_thread, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in target.read_text("utf-8").lower(), anchor


def test_the_reference_is_current():
    writer = runpy.run_path(str(ROOT / "docs/write_reference.py"))
    assert writer["PAGE"].read_text("utf-8") == writer["page"]()
