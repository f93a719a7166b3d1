"""A result on standard output."""

import json as json_module
import sys

from tallgrass.store.results import Result


def print_result(result: Result, *, json: bool = False) -> None:
    """Print a result.

    Args:
        json: Print the result as JSON, and nothing else, on standard output.
    """
    if not json:
        print(result, flush=True)
        return
    print(json_module.dumps(result.to_dict(), allow_nan=False), flush=True)
    if doubt := result._warning():
        print(f"tallgrass: {doubt}", file=sys.stderr)
