"""A fitted model applied to files, with the answers written to a file."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Unpack

import numpy as np
import pyarrow as pa
from dask.task_spec import Task

from tallgrass.data.block import Block
from tallgrass.data.read import Condition, Data
from tallgrass.data.table import Table
from tallgrass.engine.jobs.loading import stored_result
from tallgrass.engine.operation import operation
from tallgrass.engine.plan import Cost, JobOptions, Plan, VariableOptions
from tallgrass.engine.results.fields import Result, hidden, result
from tallgrass.engine.results.labels import Application, Counted, Labelled
from tallgrass.engine.run import Run
from tallgrass.engine.steps.step import Items
from tallgrass.errors import InputError, NoSuchColumn
from tallgrass.output.new_file import new_file, require_apart, require_free
from tallgrass.output.row_keys import id_table, list_ids, read_ids
from tallgrass.output.writers import WRITERS, flat_table
from tallgrass.store.checkpoints import Checkpoints
from tallgrass.store.job import Location, open_folder, published_job
from tallgrass.store.listing import Listing
from tallgrass.store.remote import RemotePath, as_path
from tallgrass.store.saving import digest_of

_BEGUN = "publishing"


@result("output.Applied")
class Applied(Counted):
    """So many `rows` were written to `output`. For `missing` of them nothing could be computed."""

    output: str
    rows: int
    missing: int
    dropped: int
    fingerprint: str = hidden()


@operation
def apply(
    model: Location | Result,
    source: Data,
    output: Location,
    id: Sequence[str] | None = None,
    *,
    missing: Literal["keep", "drop", "error"] = "keep",
    where: Condition = None,
    **job: Unpack[VariableOptions],
) -> Plan[Applied]:
    """Write a model's scores or predictions for other rows to a file: a row out for each row in.

    Without out, the job folder is a hidden one beside the output, so the same call always resumes.

    Args:
        model: The folder of a saved result or of a finished job; in Python, also a result.
        source: The rows. They are prepared as those of the fit were.
        output: The file to write: Parquet, CSV, Zarr or .npy, by its ending.
        id: Columns of the source to put beside the answers.
        missing: What becomes of a row that has a missing value, or a level that was not fitted.
        where: The rows to use.
    """
    fit = model if isinstance(model, Result) else stored_result(model)
    if not isinstance(fit, Labelled):
        raise InputError(
            f"A {type(fit).__name__} has nothing to compute for other rows. Pass a fitted model."
        )
    target = as_path(output)
    target = target if isinstance(target, RemotePath) else target.parent.resolve() / target.name
    if target.suffix.lower() not in WRITERS:
        raise InputError(f"The name of {output} must end in one of {', '.join(WRITERS)}.")
    table, names = fit._opened(source), list_ids(id)
    table = table if where is None else table.where(where)
    application = _apply_without_ids(fit, table, names)
    rows = application.table.only(application.rows.columns)
    require_apart(str(target), (str(each.root) for each in rows.listings))
    if any(re.fullmatch(rf"{application.name}(_\d+)?", name) for name in names):
        raise InputError(f'An id has the name of the answers, "{application.name}". Rename it in the input.')
    if names and target.suffix.lower() == ".npy":
        raise InputError("A .npy file can't hold ids. Write Parquet, CSV or Zarr.")
    ids = [id_table(table, name) for name in names]
    if target.suffix.lower() == ".csv" and not all(each.vector for each in ids):
        raise InputError("An id is a column of lists, which CSV can't hold. Write Parquet.")
    options = _job_options(str(target), job)
    writing = _Writing(
        application._replace(table=None),  # type: ignore[arg-type]
        str(target),
        names,
        "drop" if table.drop else missing,
        bool(job.get("overwrite")),
        _has_lists(rows),
    )
    return Plan(
        writing.work,
        [replace(rows, drop=table.drop), *ids],
        cost=lambda a: Cost(
            (1, 1), 24 * a.longest_block * writing.width, 8 * a.rows * writing.width, libraries=80_000_000
        ),
        arguments={"model": digest_of(fit, []), "output": str(target), "id": names},
        is_complete=lambda done: target.exists() and Listing.of(target).fingerprint == done.fingerprint,
        options=options,
    )


def _apply_without_ids(fit: Labelled, table: Table, names: Sequence[str]) -> Application:
    """An id is no feature, unless the fit asks for it by name."""
    ids = {each for name in names for each in table.named.elements(name) or [table.named.spelled(name)]}
    others = [at for at, name in enumerate((ids and table.given_names) or ()) if name not in ids]
    if 0 < len(others) < table.width:
        with suppress(NoSuchColumn):
            return fit._applied(table.only(others))
    return fit._applied(table)


def _has_lists(table: Table) -> bool:
    return any(run[0] in part.positions for part in table.parts for run in part.source.schema.lists.values())


def _job_options(output: str, given: JobOptions) -> JobOptions:
    parent, _, name = output.rpartition("/")
    out = given.get("out") or f"{parent}/.{name}.job"
    if not as_path(output).exists() or published_job(open_folder(out)) is None:
        require_free(output, bool(given.get("overwrite")))
    # Our own folder holds nothing worth keeping once its file is gone.
    is_spent = not given.get("out") and not as_path(output).exists()
    return {"out": out, "overwrite": bool(given.get("overwrite")) or is_spent}


class _Part(NamedTuple):
    """The rows of a block that pass the filters, are written, and have no answer."""

    passed: int
    rows: int
    missing: int


@dataclass(frozen=True)
class _Writing:
    """Tasks leave their blocks' answers in a scratch store, and the driver joins them into the file."""

    application: Application
    output: str
    names: list[str]
    missing: str
    overwrite: bool
    as_lists: bool

    @property
    def width(self) -> int:
        return int(np.prod(self.application.rows.tail_shape))

    def work(self, run: Run, table: Table, *ids: Table) -> Applied:
        if self.application.check is not None:
            self.application.check(table)
        if not table.rows:
            raise InputError(f"{table.label} has no rows, so there is nothing to compute.")

        def item(index: int) -> Task:
            span = table.bounds[index : index + 2]
            blocks = (each.tasks.block(span[0], span[1], not table.skips(index)) for each in ids)
            return Task(None, _together, table.block(index), *blocks)

        graphs = {key: task for each in (table, *ids) for key, task in each.graph().items()}
        with run.scratch("answers", until_published=True) as parts:
            answer = partial(self._answer, parts, [each.vector for each in ids], table.dtype)
            found = [
                _Part(*each)
                for each in run.each(
                    "apply", answer, replace(Items.of(table), item=item, graph=lambda: graphs)
                )
            ]
            passed, rows, missing = (sum(each[at] for each in found) for at in range(3))
            run.note_rows_passing(table, passed)
            if not rows:
                raise InputError(f"Every row of {table.label} has a missing value.")
            starts = [start for start, each in zip(table.bounds, found, strict=False) if each.rows]
            # Once it has begun to publish, a file of that name is its own.
            with new_file(self.output, self.overwrite or _BEGUN in parts.names()) as draft:
                write = WRITERS[Path(self.output).suffix.lower()]
                write(draft, rows, self._batches(parts, starts, rows < table.rows))
                parts.save(_BEGUN, True)
        return Applied(
            self.output, rows, missing, table.rows - rows, Listing.of(as_path(self.output)).fingerprint
        )

    def _answer(
        self, parts: Checkpoints, are_vectors: list[bool], dtype: Any, item: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        block, *ids = item
        if not block.count:
            return 0, 0, 0
        if (stored := parts.get(str(block.start))) is not None:
            return tuple(stored[0])
        values, known = self._computed(block, dtype)
        kept = known if self.missing == "drop" else slice(None)
        positions = block.positions()[kept]
        table = pa.table(
            [each.take(positions - block.start) for each in map(read_ids, are_vectors, ids)] + [positions],
            [*map(str, range(len(ids) + 1))],
        )
        part = (block.count, len(positions), int((~known[kept]).sum()))
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
            writer.write_table(table)
        for each in item:
            each.check()
        parts.save(
            str(block.start), (part, values[kept], known[kept], np.frombuffer(sink.getvalue(), np.uint8))
        )
        return part

    def _computed(self, block: Block, dtype: Any) -> tuple[Any, Any]:
        """The answers, in the input's precision, and which rows have one."""
        rows, usable, start = self.application.rows, self.application.usable, 0
        is_float = np.dtype(rows.dtype).kind == "f"
        values = np.full(
            (block.count, *rows.tail_shape), np.nan if is_float else -1, dtype if is_float else rows.dtype
        )
        known = np.zeros(block.count, bool)
        batches: Any = block.gapped()
        if rows.takes_gaps or self.missing == "error":
            batches = ((each, None) for each in (block.with_gaps if rows.takes_gaps else block.batches)())
        for batch, bad in batches:
            good = np.arange(batch.shape[0]) if bad is None else np.flatnonzero(~bad)
            if usable is not None and self.missing != "error" and len(good):
                good = good[usable(batch[good])]
            if len(good):
                found = rows.function(batch if len(good) == batch.shape[0] else batch[good])
                values[start + good], known[start + good] = np.reshape(found, (-1, *rows.tail_shape)), True
            start += batch.shape[0]
        return values, known

    def _batches(self, parts: Checkpoints, starts: list[int], numbered: bool) -> Iterator[dict[str, Any]]:
        suffix, name = Path(self.output).suffix.lower(), self.application.name
        for start in starts:
            _, values, known, stream = parts.load(str(start), copy=False)
            *ids, positions = pa.ipc.open_stream(pa.py_buffer(stream)).read_all().columns
            batch = dict(zip(self.names, ids, strict=True))
            if numbered and suffix != ".npy":
                batch["source_row" if "row" in batch else "row"] = positions
            if suffix in (".zarr", ".npy"):
                yield batch | {name: values}
            elif suffix == ".parquet" and self.as_lists and values.ndim == 2:
                yield batch | {name: pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])}
            elif suffix == ".csv" and not batch and self.width == 1:  # Readers skip an empty line.
                yield {name: np.where(known.reshape(values.shape), values, np.nan)}
            else:
                flat = flat_table({name: values})
                yield batch | {key: pa.array(np.asarray(flat[key]), mask=~known) for key in flat.column_names}


def _together(*values: Any) -> tuple[Any, ...]:
    return values
