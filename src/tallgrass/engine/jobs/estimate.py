"""What a job will take, from its arguments and its input's description. It reads no rows."""

import dataclasses
import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil
from dask.utils import format_bytes

from tallgrass.cluster.memory import LIBRARIES, as_option, limit_for
from tallgrass.data.block import batch_rows
from tallgrass.data.block_tasks import MOST_BLOCK_BYTES
from tallgrass.data.table import Table
from tallgrass.display.tables import TextTable
from tallgrass.engine.executors.executor import Executor, MemoryRequired
from tallgrass.engine.executors.threads import Threads
from tallgrass.engine.jobs.call import Call
from tallgrass.engine.jobs.resolve import new_manifest, open_job_folder, resolve
from tallgrass.engine.plan import Cost
from tallgrass.engine.results.fields import Result
from tallgrass.engine.steps.step import block_memory
from tallgrass.errors import InputError
from tallgrass.store.remote import as_path

MOST_FILES = 20_000_000
# What a worker holds once it has used Arrow's decoders, and the compiled sparse kernels.
_DECODERS, _SPARSE_KERNELS = 70_000_000, 200_000_000
# The manifest, the notes of who works on the job, and the values of a few steps.
_OWN_FILES = 8


@dataclass(frozen=True, repr=False)
class Estimate(Result):
    """Passes and bytes read are the least and the most. The rows of text are `estimated` from its head.

    `worker_memory` is that of a worker with one thread, which runs the job's own process too.
    """

    operation: str
    rows: int | None
    columns: int | None
    estimated: bool
    blocks: int
    passes: tuple[int, int]
    bytes_read: tuple[int, int]
    bytes_written: int
    task_memory: int
    worker_memory: int
    files: int

    def _tables(self) -> list[TextTable]:
        rows: list[list[object]] = [["operation", self.operation]]
        if self.rows is not None:
            rows += [["rows, about" if self.estimated else "rows", self.rows], ["columns", self.columns]]
        rows += [
            ["blocks", self.blocks],
            ["passes", " to ".join(dict.fromkeys(map(str, self.passes)))],
            ["read, as float64", " to ".join(dict.fromkeys(map(format_bytes, self.bytes_read)))],
            ["written, about", format_bytes(self.bytes_written)],
            ["files, about", self.files],
            ["memory of a task, at most", format_bytes(self.task_memory)],
            ["memory of a worker, about", format_bytes(self.worker_memory)],
            ["--memory that holds it", as_option(limit_for(self.worker_memory))],
        ]
        return [TextTable(None, rows)]


def estimate(call: Call) -> Estimate:
    if call.options["out"] is not None:
        resolve(call, open_job_folder(call), new_manifest(call, ""))
    return require_resources(call, Threads())


def require_resources(call: Call, executor: Executor, is_submitted: bool = False) -> Estimate:
    """Refuse a job that could not fit the workers' memory, this machine's, or the storage."""
    outlines = [table.outline() for table in call.plan.tables]
    cost = call.plan.cost(*outlines[:1])
    found = _of_table(call, outlines[0], cost) if outlines else _of_cost(call, cost)
    _require_space(call, cost)
    # The estimates may be twice the truth, and no job that could fit is refused.
    whole = MemoryRequired(
        found.task_memory // 2,
        f"Even by half the dry run's estimate, {call.name}",
        "make the job smaller",
    )
    once = found.worker_memory - LIBRARIES - found.task_memory - cost.held * (not is_submitted)
    for need in (*map(block_memory, outlines), *cost.needs, whole):
        executor.require_memory(
            need._replace(enough=found.task_memory, once=once, tasks=max(1, found.blocks))
        )
    if not is_submitted and cost.held // 2 > (total := psutil.virtual_memory().total):
        raise InputError(
            f"{call.name} holds about {format_bytes(cost.held)} in the calling process, but this "
            f"machine has {format_bytes(total)}. Make the job smaller, or submit it to workers that have "
            "that much."
        )
    return found


def _require_space(call: Call, cost: Cost) -> None:
    out = call.options["out"]
    if out is None:
        space, place = psutil.virtual_memory().total, "memory"
    elif isinstance(path := as_path(out), Path):
        space = shutil.disk_usage(
            next(each for each in (path, *path.absolute().parents) if each.exists())
        ).total
        place = f"the disk of {out}"
    else:
        space, place = 0, ""
    if space and cost.stored // 2 > space:
        raise InputError(
            f"The result of {call.name} would take about {format_bytes(cost.stored)}, but {place} holds "
            f"{format_bytes(space)} in all. Ask for less, or give out (--out) where there is room."
        )
    if cost.files > MOST_FILES:
        raise InputError(
            f"The result of {call.name} would lie in about {cost.files:,} pieces; the limit is "
            f"{MOST_FILES:,}. Ask for less, or make several jobs of it."
        )


def _of_cost(call: Call, cost: Cost) -> Estimate:
    is_stored = call.options["out"] is not None
    fields = sum("dims" in each.metadata for each in dataclasses.fields(call.kind))
    return Estimate(
        call.name,
        None,
        None,
        False,
        cost.blocks or 1,
        cost.passes,
        (cost.passes[0] * cost.stored, cost.passes[1] * cost.stored),
        is_stored * cost.stored,
        cost.memory,
        LIBRARIES + cost.libraries + cost.memory + cost.held,
        is_stored * (_OWN_FILES + 2 * fields + cost.files),
    )


def _of_table(call: Call, table: Table, cost: Cost) -> Estimate:
    assert call.table is not None
    bare, size, staged = _of_cost(call, cost), table.rows * table.row_bytes, call.table.pending
    kept = len(call.kept) * (call.options["out"] is not None)
    passes = cost.more(*[kept * (1 + table.thins) + staged] * 2).passes
    # A block of output is made whole, and copied once if it is the last.
    block = min(table.longest_block * cost.row, MOST_BLOCK_BYTES)
    task = 2 * table.held_bytes + 6 * batch_rows(table.width) * table.row_bytes + 2 * block * bool(kept)
    decodes = staged or any(source.origin.is_text for source in table.sources)
    # Each chunk has a commit marker.
    chunks = kept * -(-table.rows * cost.row // max(1, block))
    return dataclasses.replace(
        bare,
        rows=table.rows,
        columns=table.width,
        estimated=staged,
        blocks=cost.blocks or table.blocks,
        passes=passes,
        bytes_read=(passes[0] * size, passes[1] * size),
        bytes_written=bare.bytes_written + kept * table.rows * cost.row + staged * size,
        task_memory=bare.task_memory + task,
        worker_memory=bare.worker_memory + task + _DECODERS * decodes + _SPARSE_KERNELS * table.sparse,
        files=bare.files and bare.files + 2 * chunks + staged * table.blocks,
    )
