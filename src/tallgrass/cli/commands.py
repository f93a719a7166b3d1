"""Running one command: a tool as it is, an operation with options for its input, cluster and output."""

import argparse
import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from tallgrass.cli import exits
from tallgrass.cli.options import add_options, describe
from tallgrass.errors import ConvergenceWarning

Revision = Callable[[dict[str, Any]], dict[str, Any]]


def run_command(command: str, function: Any, words: Sequence[str], revise: Revision = dict) -> int:
    """`revise` may change an operation's options, once they are parsed."""
    parser = argparse.ArgumentParser(
        f"tallgrass {command}", description=describe(function), allow_abbrev=False
    )
    if hasattr(function, "_operation"):
        return _run_operation(parser, function, [command, *words], revise)
    add_options(parser, function)
    try:
        with warnings.catch_warnings():
            if command == "export":  # Its warning comes last, once the file is written.
                warnings.simplefilter("error", ConvergenceWarning)
            return int(function(**vars(parser.parse_args(words))) or 0)
    except ConvergenceWarning as warning:
        print(f"tallgrass: {warning}", file=sys.stderr)
        return exits.NOT_CONVERGED


def _run_operation(parser: argparse.ArgumentParser, function: Any, words: list[str], revise: Revision) -> int:
    from tallgrass.cli.model_file import is_code, load_code, load_model, names_code
    from tallgrass.cli.output import exit_status, print_result
    from tallgrass.cli.preparing import prepare
    from tallgrass.cli.where import Where
    from tallgrass.data.read import read
    from tallgrass.engine.jobs.call import Call
    from tallgrass.store.attempts import Command

    operation = function._operation
    own = add_options(parser, function, skip={"client", *operation.reading_keywords})
    code = [name for name in own if is_code(inspect.signature(function).parameters[name].annotation)]
    data, reader = (operation.parameters.tables or own)[0], read
    if data == "graph":
        from tallgrass.graphs.graph import read_graph as reader  # type: ignore[assignment]
    takes_data = bool(operation.parameters.tables) or not code
    reading = (
        [] if not takes_data else add_options(parser.add_argument_group("input"), reader, {"source", *own})
    )
    preparing = (
        add_options(
            parser.add_argument_group("preparation", describe(prepare)), prepare, {"source", "reading"}
        )
        if operation.parameters.tables
        else []
    )
    modelling = add_options(parser, load_model, {"model"}) if words[0] in ("sample", "loo") else []
    placing = add_options(parser.add_argument_group("cluster"), Where)
    printing = add_options(
        parser.add_argument_group("output"),
        print_result,
        {"result"} if own[0] == "graph" else {"result", "top"},
    )
    given = revise(vars(parser.parse_intermixed_args(words[1:])))

    def picked(names: list[str]) -> dict[str, Any]:
        return {name: given[name] for name in names if name in given}

    # Standard output is for the result alone, whatever a user's model prints.
    with redirect_stdout(sys.stderr):
        given |= {name: load_code(given[name], name) for name in code if name != "model"}
        if "model" in code:
            given["model"] = load_model(given["model"], **picked(modelling))
        if "map" in picked(preparing):
            given["map"] = load_code(given["map"], "function")
        opening: dict[str, Callable[[Any], Any]] = {}
        if takes_data:
            given[data] = given[data][0] if len(given[data]) == 1 else given[data]
            if code and names_code(given[data]):
                given[data] = load_code(given[data], data)
            if steps := picked(preparing):
                # A command's own --columns comes before the steps too.
                options = picked(reading) | {"columns": given.pop("columns", None)}
                # So are a matrix's rows dropped, where a formula looks only at the columns that it uses.
                if data == "A" and given.get("missing") == "drop":
                    options["missing"] = "drop"
                opening[data] = partial(prepare, reading=options, **steps)
            elif picked(reading):
                opening[data] = partial(reader, **picked(reading))
        call = Call(
            function, operation.bind(**picked(own)), command=Command(words, str(Path.cwd())), opening=opening
        )
        where = Where(**picked(placing))
        result = where.run(call)
    print_result(result, **picked(printing))
    if where.detach and not where.dry_run:
        print(
            f"Follow it with: tallgrass status|wait|cancel {call.arguments['out'] or 'FOLDER'}",
            file=sys.stderr,
        )
    return exit_status(result)
