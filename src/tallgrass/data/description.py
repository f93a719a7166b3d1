"""A table as JSON in its job's manifest, and the way back to the table."""

from typing import Any

import numpy as np

from tallgrass.data.names import Part
from tallgrass.data.opening import open_source
from tallgrass.data.options import Options
from tallgrass.data.prepared.expression import ExpressionSource
from tallgrass.data.prepared.filled import FilledSource
from tallgrass.data.prepared.mapped import MappedSource
from tallgrass.data.prepared.steps import Step
from tallgrass.data.source import Source
from tallgrass.data.table import Table
from tallgrass.errors import InputError, StoreError
from tallgrass.hashes import hash_json
from tallgrass.store.arrays import FORMAT_VERSION
from tallgrass.store.listing import sample_files
from tallgrass.store.migrations import is_read_otherwise, is_same_input
from tallgrass.store.records import Json

_FLAGS = ("text_gaps", "verbatim")


def describe_table(table: Table) -> Json:
    sources = table.sources
    layout = {
        **table.layout(sources.index),
        "vector": table.vector,
        "block_rows": table.block_rows,
        "text": table.text,
        "options": [source.origin.options.describe() for source in sources],
        **{name: True for name in _FLAGS if getattr(table, name)},
    }
    prints = [
        [each.fingerprint(), _describe_schema(each), sample_files(each.origin.listings)] for each in sources
    ]
    return {
        **layout,
        "format": FORMAT_VERSION,
        "label": table.label,
        "sources": [source.origin.locator for source in sources],
        "fingerprint": hash_json([layout, prints]),
    }


def reopen_table(description: Json) -> Table:
    """Open the described table again. It may have changed: see `unchanged`."""
    if None in description["sources"]:
        raise StoreError("its input was in memory, not in a file")
    try:
        sources = [
            open_source(locator, Options.of_description(options))
            for locator, options in zip(description["sources"], description["options"], strict=True)
        ]
    except InputError as error:
        raise StoreError(f"its input can't be opened: {str(error).rstrip('.')}") from error

    def source_of(named: Json) -> Source:
        if isinstance(named, int):
            return sources[named]
        if named.get("verb") == "map":
            raise StoreError("its input went through your own function, which is not stored")
        inputs = table_of(named)
        if "verb" not in named:
            return ExpressionSource(named["expression"], named["name"], inputs)
        step = Step(named["verb"], named.get("norm", ""), named["argument"])
        if step.verb != "fill":
            return MappedSource(step, inputs)
        return FilledSource(
            step._replace(means=np.array(named["means"], float) if "means" in named else None), inputs
        )

    def parts(listed: Json) -> tuple[Part, ...]:
        for named, *_ in listed:
            if repr(named) not in built:
                built[repr(named)] = source_of(named)
        return tuple(
            Part(built[repr(named)], columns and tuple(columns), *use) for named, columns, *use in listed
        )

    def table_of(layout: Json, **fields: Any) -> Table:
        columns, guards, filters = (parts(layout.get(name, ())) for name in ("parts", "guards", "filters"))
        return Table(columns, layout["drop"], guards, filters=filters, **fields)

    built: dict[str, Source] = {}
    try:
        return table_of(
            description,
            **{name: description.get(name, False) for name in ("vector", "block_rows", "text", *_FLAGS)},
        )
    except (InputError, IndexError) as error:
        raise StoreError(f"its input has changed: {str(error).rstrip('.')}") from error


def _describe_schema(source: Source) -> Json:
    """What decides the meaning of its values, where its fingerprint may not show it."""
    schema = source.schema
    columns = (schema.columns or ()) if source.origin.is_held or source.origin.lazy is not None else ()
    types = [[each.zone, each.levels and each.levels()] for each in columns]
    return hash_json([schema.names, schema.grid and schema.grid.digest(), types])


def unchanged(table: Table, description: Json) -> bool:
    """Whether the table, as it was listed, is the one that was described."""
    is_same = is_same_input(description, describe_table(table), table.sources)
    return is_same and not is_read_otherwise(description, table.sources)
