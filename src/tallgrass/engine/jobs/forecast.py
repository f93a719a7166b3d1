"""The plan of a job, from its arguments and its input's description. It reads no rows and writes nothing."""

from dataclasses import dataclass

from dask.utils import format_bytes

from tallgrass.data.block import panel_rows
from tallgrass.data.cutting import MOST_BLOCK_BYTES
from tallgrass.display.tables import TextTable
from tallgrass.engine.executors.executor import Executor, Threads
from tallgrass.engine.jobs.admission import admit, folder_of, new_manifest
from tallgrass.engine.jobs.call import Call
from tallgrass.engine.steps.step import block_need
from tallgrass.store.results import Result


@dataclass(frozen=True, repr=False)
class Forecast(Result):
    """Passes and bytes read are the least and the most. The rows of text are `estimated` from its head."""

    operation: str
    rows: int | None
    columns: int | None
    estimated: bool
    blocks: int
    passes: tuple[int, int]
    bytes_read: tuple[int, int]
    bytes_written: int
    task_memory: int

    def _tables(self) -> list[TextTable]:
        rows: list[list[object]] = [["operation", self.operation]]
        if self.rows is not None:
            rows += [["rows, about" if self.estimated else "rows", self.rows], ["columns", self.columns]]
        rows += [
            ["blocks", self.blocks],
            ["passes", " to ".join(dict.fromkeys(map(str, self.passes)))],
            ["read, as float64", " to ".join(dict.fromkeys(map(format_bytes, self.bytes_read)))],
            ["written, about", format_bytes(self.bytes_written)],
            ["memory of a task, at most", format_bytes(self.task_memory)],
        ]
        return [TextTable(None, rows)]


def require_room(call: Call, executor: Executor) -> None:
    """Refuse a job whose tasks would not fit the workers' memory."""
    outlines = [table.outline() for table in call.plan.tables]
    for need in (*map(block_need, outlines), *call.plan.cost(*outlines[:1]).needs):
        executor.require_memory(need)


def forecast(call: Call) -> Forecast:
    is_stored, kept, plan = call.job.get("out") is not None, len(call.kept), call.plan
    if is_stored:
        admit(call, folder_of(call), new_manifest(call, ""))
    require_room(call, Threads())
    if call.table is None:
        cost = plan.cost()
        reads = (cost.passes[0] * cost.stored, cost.passes[1] * cost.stored)
        return Forecast(
            call.operation,
            None,
            None,
            False,
            cost.blocks or 1,
            cost.passes,
            reads,
            is_stored * cost.stored,
            cost.memory,
        )
    table = call.table.outline()
    cost, size, staged = plan.cost(table), table.rows * table.row_bytes, call.table.pending
    kept *= is_stored
    passes = cost.more(*[kept * (1 + table.thins) + staged] * 2).passes
    # A block of output is made whole, and copied once if it is the last.
    writing = 2 * min(table.longest_block * cost.row, MOST_BLOCK_BYTES) if kept else 0
    return Forecast(
        call.operation,
        table.rows,
        table.width,
        staged,
        cost.blocks or table.blocks,
        passes,
        (passes[0] * size, passes[1] * size),
        is_stored * cost.stored + kept * table.rows * cost.row + staged * size,
        2 * table.held_bytes + 6 * panel_rows(table.width) * table.row_bytes + cost.memory + writing,
    )
