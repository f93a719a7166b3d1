"""`ingest`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack, cast

from tallgrass.api.operation import operation
from tallgrass.batch import ingest as ingestion
from tallgrass.data.read import Data, Missing, read
from tallgrass.data.table import Table
from tallgrass.engine.plan import JobOptions, Plan
from tallgrass.errors import InputError
from tallgrass.store.job import Location


@operation
def ingest(  # type: ignore[misc]
    source: Data,
    out: Location,
    columns: Sequence[str] | None = None,
    missing: Missing = "error",
    **job: Unpack[JobOptions],
) -> Plan[Table]:
    """Parse data once, into a checksummed Zarr store that is read at full speed.

    Args:
        source: A path, a list or glob of paths, an array, a data frame or a table.
        out: The folder of the store. The same call on it resumes, or returns the table.
        columns: The columns to keep. By default, all. Text and dates are kept as text.
        missing: Whether a missing or infinite value in a column of numbers is an error, or drops its row.
    """
    if out is None:
        raise InputError("ingest writes a store, so it needs out (--out).")
    table = replace(read(source, columns, missing), text=True)
    if table.sparse:
        raise InputError(f"{table.label} would be stored dense. Pass it to the operation as it is.")
    name, count = Counter(table.columns).most_common(1)[0]
    if count > 1:
        raise InputError(f'{table.label} has several columns named "{name}". Rename them, or choose others.')
    return Plan(ingestion.ingest, ingestion.Ingested, table, {}, cast(JobOptions, job) | {"out": out})
