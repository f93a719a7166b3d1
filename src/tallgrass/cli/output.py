"""A result on standard output."""

import json as json_module
import sys
from typing import Any

from tallgrass.cli import exits
from tallgrass.display.tables import render
from tallgrass.store.results import Result
from tallgrass.store.status import Status


def print_result(result: Result | Status, *, json: bool = False, top: int | None = None) -> None:
    """Print a result.

    Args:
        json: Print the result as JSON, and nothing else, on standard output.
        top: How many of the highest-ranked nodes to show.
    """
    ranking: Any = result if top is not None and hasattr(result, "top") else None
    if not json:
        print(
            render(type(result).__name__, ranking._tables(top), ranking._warning()) if ranking else result,
            flush=True,
        )
        return
    print(
        json_module.dumps(result.to_dict() | ({"top": ranking.top(top)} if ranking else {}), allow_nan=False),
        flush=True,
    )
    if isinstance(result, Result) and (doubt := result._warning()):
        print(f"tallgrass: {doubt}", file=sys.stderr)


def exit_status(result: Result | Status) -> int:
    return exits.NOT_CONVERGED if isinstance(result, Result) and result._warning() else exits.DONE
