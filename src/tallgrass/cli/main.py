"""The `tallgrass` command: choose a command, run it, and turn its errors into an exit status."""

import argparse
import ast
import gc
import io
import os
import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path

import tallgrass
from tallgrass.cli import exits
from tallgrass.errors import InputError, StorageFault, StoreError, TallgrassError

# Commands that are not operations, each a function named after it.
_TOOLS = {
    "cli.folders": "show status wait cancel verify",
    "api.loading": "export report",
    "cli.clusters": "cluster certificates",
    "cli.demo": "demo",
}
_SHORT_NAMES = {"power_iteration": "power", "analyse_chain": "markov"}


def run() -> int:
    """As a process of its own. Python's usual garbage collection would take a third of a short run."""
    gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    status = main()
    gc.freeze()
    return status


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    commands = _commands()
    if not words or words[0] not in commands:
        _overview(commands).parse_args(words or ["--help"])
        return exits.BAD_INPUT
    module, name = commands[words[0]]
    try:
        from tallgrass.cli.commands import run_command

        return run_command(words[0], getattr(import_module(f"tallgrass.{module}"), name), words[1:])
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


def _commands() -> dict[str, tuple[str, str]]:
    """Each command's module and function: every public `@operation`, then the tools."""
    operations = {
        _SHORT_NAMES.get(name, name).replace("_", "-"): (module, name)
        for name, module in tallgrass._MODULES.items()
        if module.startswith("api.")
        and name in _functions(module)
        and "operation" in map(ast.unparse, _functions(module)[name].decorator_list)
    }
    return operations | {name: (module, name) for module, names in _TOOLS.items() for name in names.split()}


def _overview(commands: dict[str, tuple[str, str]]) -> argparse.ArgumentParser:
    from importlib.metadata import version

    parser = argparse.ArgumentParser(
        prog="tallgrass",
        description=(tallgrass.__doc__ or "").partition("\n")[0],
        epilog="Exit status: 0 done, 1 failed, 2 bad input or usage, 3 done but not converged.",
    )
    parser.add_argument("--version", action="version", version=version("tallgrass"))
    choices = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command, (module, name) in commands.items():
        summary = (ast.get_docstring(_functions(module)[name]) or "").partition("\n")[0]
        choices.add_parser(command, help=summary.replace("%", "%%"))
    return parser


@cache
def _functions(module: str) -> dict[str, ast.FunctionDef]:
    """A module's functions, read from its source, because importing it takes a second or two."""
    path = Path(tallgrass.__file__).parent.joinpath(*module.split(".")).with_suffix(".py")
    return {
        node.name: node for node in ast.parse(path.read_bytes()).body if isinstance(node, ast.FunctionDef)
    }
