"""Running one command: a tool as it is, an operation with options for its input, cluster and output."""

import argparse
import inspect
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

from tallgrass.cli.options import add_options, describe


def run_command(command: str, function: Any, words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        f"tallgrass {command}", description=describe(function), allow_abbrev=False
    )
    if hasattr(function, "_operation"):
        return _run_operation(parser, function, words)
    add_options(parser, function)
    return int(function(**vars(parser.parse_args(words))) or 0)


def _run_operation(parser: argparse.ArgumentParser, function: Any, words: Sequence[str]) -> int:
    from tallgrass.cli.model_file import is_code, load_code
    from tallgrass.cli.output import exit_status, print_result
    from tallgrass.cli.preparing import prepare
    from tallgrass.cli.where import Where
    from tallgrass.data.read import read

    operation = function._operation
    own = add_options(parser, function, skip={"client", *operation.reading_keywords})
    code = [name for name in own if is_code(inspect.signature(function).parameters[name].annotation)]
    data, reader = (operation.tables or own)[0], read
    if data == "graph":
        from tallgrass.graphs.graph import read_graph as reader  # type: ignore[assignment]
    reading = [] if code else add_options(parser.add_argument_group("input"), reader, {"source", *own})
    preparing = (
        add_options(
            parser.add_argument_group("preparation", describe(prepare)), prepare, {"source", "reading"}
        )
        if operation.tables
        else []
    )
    placing = add_options(parser.add_argument_group("cluster"), Where)
    printing = add_options(
        parser.add_argument_group("output"),
        print_result,
        {"result"} if own[0] == "graph" else {"result", "top"},
    )
    given = vars(parser.parse_intermixed_args(words))

    def picked(names: list[str]) -> dict[str, Any]:
        return {name: given[name] for name in names if name in given}

    # Standard output is for the result alone, whatever a user's model prints.
    with redirect_stdout(sys.stderr):
        given |= {name: load_code(given[name], name) for name in code}
        if not code:
            source = given[data][0] if len(given[data]) == 1 else given[data]
            if steps := picked(preparing):
                # A command's own --columns comes before the steps too.
                options = picked(reading) | {"columns": given.pop("columns", None)}
                given[data] = prepare(source, options, **steps)
            else:
                given[data] = reader(source, **picked(reading)) if picked(reading) else source
        call = operation.call(**picked(own))
        where = Where(**picked(placing))
        result = where.carry_out(call)
    print_result(result, **picked(printing))
    if where.detach and not where.dry_run:
        print(f"Follow it with: tallgrass status|wait|cancel {call.job['out']}", file=sys.stderr)
    return exit_status(result)
