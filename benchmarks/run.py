"""Run the benchmarks, each beside its peers, and write the performance page. Use a quiet machine."""

import argparse
import importlib
import json
import subprocess
import sys
from pathlib import Path

from harness import DATA, clear_outputs
from page import machine, write_page

# The faults use the tests' servers and hosts.
sys.path.append(str(Path(__file__).parents[1] / "tests"))

RESULTS = Path(__file__).with_name("results.json")
SECTIONS = {
    "Whole commands": {
        "small": "hardware:small_rows",
        "parquet": "commands:parquet_rows",
        "csv-command": "commands:csv_rows",
        "sparse": "commands:sparse_rows",
        "top-twenty": "commands:top_twenty_rows",
        "s3": "slow_sources:parquet_rows",
        "cells": "whole_jobs:cell_rows",
    },
    "Linear algebra": {
        "tall": "tall:rows",
        "further": "tall:further_rows",
        "auto": "choices:rows",
        "widths": "hardware:width_rows",
        "krylov": "hardware:krylov_rows",
        "gaps": "solvers:gap_rows",
        "sparse-pca": "solvers:sparse_pca_rows",
        "tf-idf": "solvers:text_rows",
        "wide-pca": "solvers:wide_rows",
        "memory": "tall:memory_rows",
    },
    "Files": {
        "filter": "whole_jobs:filter_rows",
        "csv": "files:csv_rows",
        "text": "files:text_rows",
        "decoding": "files:decoding_rows",
        "slow": "slow_sources:rows",
    },
    "Regression and mixtures": {
        "regress": "models:regress_rows",
        "formula": "models:formula_rows",
        "effects": "panels:effect_rows",
        "movers": "panels:mover_rows",
        "long-panel": "panels:large_rows",
        "poisson": "panels:poisson_rows",
        "logit": "panels:logit_rows",
        "ridge": "wide:ridge_rows",
        "narrow-lasso": "wide:narrow_lasso_rows",
        "sparse-lasso": "wide:sparse_lasso_rows",
        "scan": "wide:scan_rows",
        "wide-memory": "wide:memory_rows",
        "lme4": "mixed_models:agreement_rows",
        "mixed-coverage": "mixed_models:coverage_rows",
        "ratings": "mixed_models:rating_rows",
        "crossed": "mixed_models:crossed_rows",
        "large-mixed": "mixed_models:large_rows",
        "mixture": "models:mixture_rows",
    },
    "Sampling": {
        "accuracy": "samplers:accuracy_rows",
        "defaults": "samplers:default_rows",
        "coverage": "samplers:coverage_rows",
        "hard": "hard_targets:rows",
        "funnels": "funnels:rows",
        "everyday": "costly:everyday_rows",
        "costly": "costly:rows",
        "centred": "costly:centred_rows",
        "fixed-cost": "costly:fixed_cost_rows",
        "volatility": "costly:long_run_rows",
        "costly-box": "costly:black_box_rows",
        "chains": "chains:rows",
        "posteriors": "samplers:posterior_rows",
        "black-box": "samplers:black_box_rows",
        "large-run": "samplers:large_run_rows",
        "glm": "samplers:glm_rows",
        "cheap": "hardware:cheap_density_rows",
        "stan": "stan_programs:rows",
        "loo": "leave_one_out:rows",
        "gpu": "gpu:rows",
    },
    "Many posteriors": {
        "fits": "many_fits:rows",
        "stan-fits": "stan_programs:fit_rows",
        "fit-sizes": "many_fits:size_rows",
        "fit-errors": "many_fits:accuracy_rows",
        "groups": "many_fits:large_rows",
    },
    "Graphs": {"graphs": "graph_work:rows"},
    "Your own jobs": {"own": "own_jobs:rows"},
    "Start-up and scale": {
        "start": "hardware:start_rows",
        "plans": "scale:plan_rows",
        "many-chains": "scale:chain_rows",
        "scheduler": "scale:scheduler_rows",
        "waiting-fold": "scale:fold_rows",
        "waiting-chains": "scale:sampling_rows",
        "turns": "scale:turn_rows",
    },
    "Dry runs": {"dry-runs": "dry_runs:rows"},
    "Faults": {"soak": "soak:rows", "hosts": "many_hosts:rows"},
}
BENCHMARKS = {name: place for section in SECTIONS.values() for name, place in section.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(BENCHMARKS)}. By default, all")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the file that keeps the figures")
    parser.add_argument("--page", action="store_true", help="only write the page, from the kept figures")
    arguments = parser.parse_args()
    names = arguments.names or list(BENCHMARKS)
    if unknown := set(names) - BENCHMARKS.keys():
        parser.error(f"no benchmark is named {min(unknown)}")
    if arguments.page:
        return write_page(SECTIONS, json.loads(arguments.results.read_text()))
    if len(names) == 1:
        return measure(names[0], arguments.results)
    # Each in a process of its own, so that none is charged for another's memory.
    runs = [
        subprocess.run([sys.executable, __file__, name, f"--results={arguments.results}"]) for name in names
    ]
    return max(run.returncode for run in runs)


def measure(name, results):
    DATA.mkdir(parents=True, exist_ok=True)
    module, function = BENCHMARKS[name].split(":")
    rows = []
    try:
        for row in getattr(importlib.import_module(module), function)():
            rows.append(row._replace(met=bool(row.met)))
            print(" | ".join(map(str, row)), flush=True)
    finally:
        clear_outputs()
    known = json.loads(results.read_text()) if results.exists() else {}
    known |= {
        "machines": known.get("machines", {}) | {name: machine()},
        name: [row._asdict() for row in rows],
    }
    results.write_text(json.dumps(known, indent=1, ensure_ascii=False) + "\n")
    if results == RESULTS:
        write_page(SECTIONS, known)
    return 0


if __name__ == "__main__":
    sys.exit(main())
