"""Write reference.md from the signatures and docstrings."""

import inspect
from pathlib import Path

import tallgrass as tg
from tallgrass.engine.plan import JobOptions

PAGE = Path(__file__).with_name("reference.md")
HEAD = """# Reference

`python docs/write_reference.py` writes this page. `help(tg.pca)` and `tallgrass pca --help` explain each
argument. A function with `...` also takes the [keywords of a job](jobs.md) and, on tall data,
`where`, `missing` and `variable`. All but `fold` and `map` are commands:
with `-` for `_`, `power` for `power_iteration`, and `markov` for `analyse_chain`.

"""


def entry(name, thing):
    words = ""
    if not (inspect.isclass(thing) and (issubclass(thing, Exception) or thing in (tg.Table, tg.Run))):
        is_job = hasattr(thing, "_operation")
        shared = [*JobOptions.__annotations__, *thing._operation.reading_keywords] if is_job else []
        parameters = [
            each.replace(annotation=each.empty)
            for each in inspect.signature(thing).parameters.values()
            if not (is_job and each.name in shared and each.default is not each.empty)
        ][: 2 if thing is tg.Gaussian else None]
        words = f"{str(inspect.Signature(parameters))[:-1]}{', ...' * is_job})"
    summary = " ".join(inspect.getdoc(thing).partition("\n\n")[0].split())
    return f"- `{name}{words}`: {summary}\n"


def page():
    names = [entry(name, getattr(tg, name)) for name in sorted(dir(tg), key=str.lower) if name != "bounds"]
    bounds = [entry(f"bounds.{name}", getattr(tg.bounds, name)) for name in tg.bounds.__all__]
    return "".join([HEAD, *names, "\n## Bounds\n\n", *bounds])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
