"""A program written against a release keeps working. To pin what has been added, run this file."""

import inspect
import json
import re
from contextlib import redirect_stdout, suppress
from io import StringIO
from pathlib import Path

import tallgrass as tg
from tallgrass.cli.main import COMMANDS, main
from tallgrass.store.records import _classes
from tallgrass.store.results import Result

PINNED = Path(__file__).with_name("public.json")
# These classes have further members, which serve the engine.
FACES = {
    "Table": [
        "array",
        "columns",
        "coords",
        "row_labels",
        "skipped_lines",
        "where",
        "assign",
        "map",
        "normalize",
        "log1p",
    ],
    "Model": ["from_jax", "from_numpyro", "from_pymc"],
}


def parameters(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return [("*" if each.kind is each.KEYWORD_ONLY else "") + str(each) for each in bare]


def surface():
    """Each public name, with its parameters or flags."""
    named = {name: getattr(tg, name) for name in dir(tg)}
    named |= {f"bounds.{name}": getattr(tg.bounds, name) for name in tg.bounds.__all__}
    found = {name: [] for name in named}
    results = {
        kind.__name__: kind
        for kind in _classes.values()
        if issubclass(kind, Result) and kind.__module__.startswith("tallgrass") and kind.__name__ != "Value"
    }
    for name, thing in (results | named).items():
        if inspect.isfunction(thing) or name in ("Model", "MarkovChain", "Job", "Gaussian"):
            found[name] = parameters(thing)[: 2 if name == "Gaussian" else None]
        if inspect.isclass(thing) and not issubclass(thing, Exception):
            fields = [
                key
                for key, each in getattr(thing, "__dataclass_fields__", {}).items()
                if not each.metadata.get("hidden")
            ]
            for member in FACES.get(name) or [
                each for each in [*fields, *dir(thing)] if not each.startswith("_")
            ]:
                value = getattr(thing, member, None)
                found[f"{name}.{member}"] = (
                    parameters(value) if inspect.isfunction(value) or inspect.ismethod(value) else []
                )
    for command in COMMANDS:
        with redirect_stdout(text := StringIO()), suppress(SystemExit):
            main([command, "--help"])
        found[f"tallgrass {command}"] = sorted(
            set(re.findall(r"(?m)^  (?:-\w(?: \w+)?, )?(--[\w-]+)", text.getvalue()))
        )
    return found


def test_every_pinned_name_still_takes_what_it_took():
    now = surface()
    for name, then in json.loads(PINNED.read_text()).items():
        assert set(then) <= set(now[name]), name
        positional = [each for each in then if not each.startswith(("*", "--"))]
        assert now[name][: len(positional)] == positional, name
        assert all("=" in each or each.startswith("--") for each in set(now[name]) - set(then)), name


def test_every_public_name_is_pinned():
    assert surface().keys() == json.loads(PINNED.read_text()).keys()


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(each)}" for name, each in sorted(surface().items())]
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
