"""The performance page, from `performance.md.in` and the kept figures."""

import math
import platform
import re
import statistics
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path
from string import Template

import psutil

DOCS = Path(__file__).parents[1] / "docs"
LIBRARIES = (
    "numpy scipy dask zarr pyarrow dask-ml "
    "numba polars scanpy scikit-learn statsmodels pyfixest jax numpyro blackjax nutpie emcee igraph"
)


def machine():
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    hardware = f"{psutil.cpu_count()} cores of {model[1] if model else platform.processor()}"
    installed = [(name, each) for name in LIBRARIES.split() for each in islice(distributions(name=name), 1)]
    versions = ", ".join(f"{name} {each.version}" for name, each in installed)
    memory = psutil.virtual_memory().total / 2**30
    return f"{hardware}, {memory:.0f} GiB. Python {platform.python_version()}, {versions}."


def write_page(sections, results):
    rows = {
        title: [row for name in names for row in results.get(name, ())] for title, names in sections.items()
    }
    draw([row for each in rows.values() for row in each])
    template = Template(Path(__file__).with_name("performance.md.in").read_text("utf-8"))
    first = rows.pop(next(iter(rows)))
    timings = [row for row in first if not row["ours"].endswith("MB")]
    rows = {"The memory of those commands": [row for row in first if row not in timings], **rows}
    names = {title: ", ".join(f"`{name}`" for name in each) for title, each in sections.items()}
    tables = "\n".join(
        f"## {title}\n\n" + f"Groups: {names.get(title)}.\n\n" * (title in names) + table(each)
        for title, each in rows.items()
        if each
    )
    if absent := [f"`{name}`" for names in sections.values() for name in names if name not in results]:
        tables += f"\nNot measured: {', '.join(absent)}.\n"
    machines = {}
    for name, each in results["machines"].items():
        machines.setdefault(each, []).append(f"`{name}`")
    listed = "\n".join(f"- {', '.join(names)}: {each}" for each, names in machines.items())
    page = template.substitute(
        headline=table(timings),
        groups=next(iter(names.values())),
        machines=listed,
        tables=tables,
        prediction=prediction(results),
    )
    (DOCS / "performance.md").write_text(page, "utf-8")


def table(rows):
    lines = ["| Work | Beside | Tallgrass | The other | Ratio | Notes |", "|" + " --- |" * 6]
    for row in rows:
        cells = [row[key] for key in ("work", "peer", "ours", "theirs", "ratio", "note")]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def number(text):
    return float(re.match(r"[\d,.]+", text)[0].replace(",", ""))


def draw(rows):
    from matplotlib.figure import Figure

    rows = [
        row
        for row in rows
        if row["ours"].endswith(" s") and row["theirs"].endswith(" s") and "efficient" not in row["ratio"]
    ]
    ratios = [number(row["theirs"]) / number(row["ours"]) for row in rows]
    axes = Figure((11, 0.8 + 0.2 * len(rows)), layout="constrained").add_subplot()
    axes.barh(
        range(len(rows)),
        [ratio - 1 for ratio in ratios],
        left=1,
        color=["C0" if ratio >= 1 else "C1" for ratio in ratios],
    )
    axes.set_yticks(
        range(len(rows)), [f"{row['work']} / {row['peer']}".replace("`", "") for row in rows], size=8
    )
    axes.set(xscale="log", ylim=(len(rows), -1), xlabel="times as fast as the other")
    axes.set_xticks(ticks := [0.3, 1, 3, 10, 30], map(str, ticks))
    axes.axvline(1, color="black", lw=1)
    axes.figure.savefig(DOCS / "performance.png", dpi=90)


def prediction(results):
    """One PCA of 10 TB in 100 columns."""
    if not {"widths", "scheduler", "plans", "waiting-fold"} <= results.keys():
        return "Run the benchmarks `widths`, `scheduler`, `plans` and `waiting-fold` for it."
    (pca,) = (row for row in results["widths"] if row["work"] == "`pca`, 2,000,000 x 100 float64")
    rate, planning = 1.6e9 / 2 / number(pca["ours"]), number(results["plans"][0]["ours"])
    task = number(results["scheduler"][0]["ours"]) / 1e3
    folds = results["waiting-fold"]
    counts = [int(re.search(r"(\d+) workers", row["work"])[1]) for row in folds]
    each, fixed = statistics.linear_regression(
        counts, [number(row["ours"]) - number(row["theirs"]) for row in folds]
    )
    lines = [
        f"Fitted to the folds on workers that wait, a step loses {fixed:.2f} s, and {1e3 * each:.0f} ms "
        "more for each worker.",
        "",
        f"| Workers | Storage gives each {rate / 1e9:.1f} GB/s | Storage gives 50 GB/s in all |",
        "| --- | --- | --- |",
    ]
    for workers in (10, 100, 1000):
        tasks, cells = (100_000 / 16 + 1.5 * workers) * 4 / 3, []
        for storage in (math.inf, 50e9):
            cores = 1e13 / rate / workers
            parts = {"the cores": cores, "the storage": 1e13 / storage, "the scheduler": tasks * task}
            working, serial = max(parts.values()), planning + fixed + each * workers
            limit = max(parts, key=parts.get) if working > serial else "planning and the step's loss"
            cells.append(
                f"{working + serial:,.0f} s, {cores / (working + serial):.0%} efficient, limited by {limit}"
            )
        lines.append(f"| {workers:,} | {' | '.join(cells)} |")
    return "\n".join(lines)
