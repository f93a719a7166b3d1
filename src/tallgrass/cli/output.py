"""A result on standard output."""

import json as json_module
import sys

from tallgrass.cli import exits
from tallgrass.store.results import Result
from tallgrass.store.status import Status


def print_result(result: Result | Status, *, json: bool = False) -> None:
    """Print a result.

    Args:
        json: Print the result as JSON, and nothing else, on standard output.
    """
    if not json:
        print(result, flush=True)
        return
    print(json_module.dumps(result.to_dict(), allow_nan=False), flush=True)
    if isinstance(result, Result) and (doubt := result._warning()):
        print(f"tallgrass: {doubt}", file=sys.stderr)


def exit_status(result: Result | Status) -> int:
    return exits.NOT_CONVERGED if isinstance(result, Result) and result._warning() else exits.DONE
