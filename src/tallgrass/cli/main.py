"""The `tallgrass` command: choose a command, run it, and turn its errors into an exit status."""

import argparse
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

import tallgrass
from tallgrass.cli import exits
from tallgrass.errors import InputError, StorageFault, StoreError, TallgrassError
from tallgrass.registry import OPERATIONS, Entry

# Each command's function, and where it is. Importing them all for their docstrings would take seconds.
COMMANDS = {entry.command: (name, entry) for name, entry in OPERATIONS.items() if entry.command} | {
    name: (name, Entry(module, name, about))
    for module, name, about in [
        ("cli.folders", "show", "Print the result in a job folder."),
        ("cli.folders", "status", "Tell how far a job has come."),
        ("cli.folders", "jobs", "List the jobs under a folder."),
        ("cli.resuming", "resume", "Carry on a job that was given as a command."),
        ("cli.folders", "wait", "Wait for a job, then print its result."),
        ("cli.folders", "cancel", "Stop a job, keeping its finished work."),
        ("cli.folders", "verify", "Check every stored chunk."),
        ("api.loading", "export", "Write a result as Parquet, CSV, Zarr, .npy, NetCDF or .h5ad."),
        ("api.loading", "report", "Write a result as one HTML page."),
        ("cli.clusters", "cluster", "Start, look at or stop a cluster."),
        ("cli.clusters", "certificates", "Make a cluster's TLS certificates."),
        ("cli.demo", "demo", "Run the main job on real data."),
    ]
}
_GROUPS = {
    "fit a table, and use the fit": "describe regress glm pca apply export report",
    "follow jobs": "jobs status wait show cancel resume verify",
    "linear algebra": "lstsq svd qr pinv project power",
    "more models": "mixed lasso scan fit-gaussian mixture ppca factor-analysis bayes-regress",
    "sampling": "sample sample-each calibrate loo sample-glm run-chains gibbs",
    "graphs and Markov chains": "pagerank hits communities markov",
    "set up": "demo ingest cluster certificates",
}


def run() -> int:
    """As a process of its own. Python's usual garbage collection would take a third of a short run."""
    gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, category, *_: f"tallgrass: {category.__name__}: {message}\n"
    status = main()
    gc.freeze()
    return status


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or words[0] not in COMMANDS:
        _overview().parse_args(words or ["--help"])
        return exits.BAD_INPUT
    name, entry = COMMANDS[words[0]]
    try:
        from tallgrass.cli.commands import run_command

        return run_command(words[0], getattr(import_module(f"tallgrass.{entry.module}"), name), words[1:])
    except TallgrassError as error:
        print(f"tallgrass: {error}", file=sys.stderr)
        refused = isinstance(error, InputError | StoreError) and not isinstance(error, StorageFault)
        return exits.BAD_INPUT if refused else exits.FAILED
    except KeyboardInterrupt:
        print("tallgrass: interrupted. With --out, the same command resumes.", file=sys.stderr)
        return exits.INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has all that it wants. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return exits.DONE


def _overview() -> argparse.ArgumentParser:
    from importlib.metadata import version

    parser = argparse.ArgumentParser(
        prog="tallgrass",
        description=(tallgrass.__doc__ or "").partition("\n")[0],
        usage="%(prog)s COMMAND [options]",
        epilog="\n\n".join(
            [
                *(
                    "\n".join(
                        [f"{title}:", *(f"  {name:<17}{COMMANDS[name][1].about}" for name in names.split())]
                    )
                    for title, names in _GROUPS.items()
                ),
                "For a command's options: tallgrass COMMAND --help\n"
                "Exit status: 0 done, 1 failed, 2 bad input or usage, 3 done but not converged.",
            ]
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=version("tallgrass"))
    parser.add_argument("COMMAND", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    return parser
