"""A result on standard output."""

import json as json_module
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tallgrass.cli import exits
from tallgrass.display.tables import render
from tallgrass.engine.results.fields import Result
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
            render(type(result).__name__, ranking._tables(top), ranking._full_warning())
            if ranking
            else result,
            flush=True,
        )
        return
    print(
        json_module.dumps(result.to_dict() | ({"top": ranking.top(top)} if ranking else {}), allow_nan=False),
        flush=True,
    )
    if isinstance(result, Result) and (warning := result._full_warning()):
        print(f"tallgrass: {warning}", file=sys.stderr)


def exit_status(result: Result | Status) -> int:
    return exits.NOT_CONVERGED if isinstance(result, Result) and result._full_warning() else exits.DONE


@contextmanager
def renewed(in_place: bool) -> Iterator[Callable[[str], None]]:
    """Gives a function that shows a text: on a terminal in place of the last one, elsewhere if it differs."""
    if in_place and sys.stdout.isatty():
        from rich.live import Live
        from rich.text import Text

        with Live(auto_refresh=False) as live:
            yield lambda text: live.update(Text(text), refresh=True)
        return
    last = None

    def show(text: str) -> None:
        nonlocal last
        if text != last:
            print(f"\n{text}" if last and in_place else text, flush=True)
        last = text

    yield show
