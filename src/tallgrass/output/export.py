"""A result as a table in a file, in memory that does not grow with its rows."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tallgrass.data.source import quoted
from tallgrass.engine.results.arrays import in_batches
from tallgrass.engine.results.fields import Result
from tallgrass.engine.results.rows import input_of, origin_of, row_fields
from tallgrass.errors import InputError, StoreError
from tallgrass.output.labelled_files import require_one_h5ad, write_h5ad, write_netcdf
from tallgrass.output.new_file import new_file, require_apart, require_free
from tallgrass.output.row_keys import IdColumn, kept_rows, source_rows
from tallgrass.output.writers import WRITERS
from tallgrass.store.job import Location

_LABELLED = (".nc", ".h5ad")


def export(
    result: Result, path: Location, fields: Sequence[str] | None, ids: list[str], overwrite: bool
) -> None:
    target, per_row = Path(path), row_fields(type(result))
    suffix, others = target.suffix.lower(), result._columns()
    require_free(path, overwrite)
    sources = (origin_of(result).description or {}).get("sources", ())
    require_apart(
        path, (name for each in sources for name in ([each] if isinstance(each, str) else each or ()))
    )
    if suffix in _LABELLED:
        _export_labelled(result, path, fields, ids, overwrite)
        return
    if suffix not in WRITERS:
        raise InputError(f"The name of {path} must end in one of {', '.join([*WRITERS, *_LABELLED])}.")
    if not (per_row or others):
        raise InputError("The result is empty, so there is nothing to export.")
    names = _chosen(fields, list(per_row), list(others), target.stem if suffix == ".npy" else None)
    is_per_row = names[0] in per_row
    if ids and (suffix == ".npy" or not is_per_row):
        raise InputError(
            "id (--id) goes beside a field with a value for each row of the input, in Parquet or CSV."
        )
    with new_file(path, overwrite) as draft:
        columns = {name: getattr(result, name) if is_per_row else others[name] for name in names}
        if len({len(values) for values in columns.values()}) > 1 or not len(columns[names[0]]):
            raise InputError(f"{quoted(names)} make no table, since they are empty or differ in length.")
        rows, readers = len(columns[names[0]]), dict[str, IdColumn]()
        if is_per_row and suffix != ".npy":
            for name in columns.keys() & ids:
                raise InputError(f'The id "{name}" has the name of a field. Rename it in the input.')
            keys, readers = _find_keys(result, per_row[names[0]].row_map(result).columns, ids, path)
            columns = keys | columns
        batches = (
            batch | {name: reader.take(batch[name]) for name, reader in readers.items()}
            for batch in in_batches(columns)
        )
        WRITERS[suffix](draft, rows, batches)


def _export_labelled(
    result: Any, path: Location, fields: Sequence[str] | None, ids: list[str], overwrite: bool
) -> None:
    is_netcdf = Path(path).suffix.lower() == ".nc"
    if ids or (fields and not is_netcdf):
        raise InputError(f"{path} gets the labels of the input. Leave out {'id' if ids else 'fields'}.")
    with new_file(path, overwrite) as draft:
        if is_netcdf:
            write_netcdf(result, draft, fields)
        else:
            require_one_h5ad(result)
            write_h5ad(
                result,
                draft,
                in_batches({"row": kept_rows(input_of(result).parsed()), "scores": result.scores}),
            )


def _chosen(
    fields: Sequence[str] | None, per_row: list[str], others: list[str], stem: str | None
) -> list[str]:
    """`stem` is the name of a file that can hold only one."""
    names = [fields] if isinstance(fields, str) else list(fields or per_row or others)
    if not (set(names) <= set(per_row) or set(names) <= set(others)):
        raise InputError(
            "Choose the fields among "
            f"{' or among '.join(quoted(each) for each in (per_row, others) if each)}."
        )
    if stem is not None and not fields:
        values = [name for name in names if name not in ("node", "term", "column", "state", "chain", "draw")]
        return [stem] if stem in (*per_row, *others) else values[:1]
    if stem is not None and len(names) > 1:
        raise InputError("A .npy file holds one field. Name one, or export to Parquet or CSV.")
    return names


def _find_keys(
    result: Result, used: Any, ids: list[str], path: Location
) -> tuple[dict[str, Any], dict[str, IdColumn]]:
    """The column of an id holds the rows' positions, at which to look it up."""
    try:
        table = input_of(result).only(used)
    except StoreError as error:
        if ids:
            raise StoreError(f'The id "{ids[0]}" can\'t be read, because {error}.') from error
        return {}, {}
    if str(Path(path).resolve()) in table.locations:
        raise InputError(f"{path} is the job's input. Choose another name.")
    readers = {name: IdColumn(table, name) for name in ids}
    table = table.parsed()
    keys = dict.fromkeys(ids, kept := kept_rows(table))
    if (numbers := source_rows(table, kept)) is not None:
        keys["source_row" if "row" in ids else "row"] = numbers
    return keys, readers
