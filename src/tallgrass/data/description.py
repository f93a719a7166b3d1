"""A table as JSON in its job's manifest, and the way back to the table."""

from tallgrass.data.naming import Part
from tallgrass.data.opening import open_source
from tallgrass.data.options import Options
from tallgrass.data.prepared.computed import ExpressionSource
from tallgrass.data.prepared.mapped import MappedSource
from tallgrass.data.selection import Selection
from tallgrass.data.source import Source
from tallgrass.data.table import Table
from tallgrass.errors import InputError, StoreError
from tallgrass.hashes import hash_json
from tallgrass.store.arrays import FORMAT_VERSION
from tallgrass.store.listing import sample_files
from tallgrass.store.migrations import is_read_otherwise, is_same_input
from tallgrass.store.records import Json


def describe_table(table: Table) -> Json:
    sources = table.sources
    layout = {
        **table.layout(sources.index),
        "vector": table.vector,
        "block_rows": table.block_rows,
        "text": table.text,
        "options": [source.options.described() for source in sources],
    }
    prints = [source.fingerprint() for source in sources]
    prints += [source.grid.digest() for source in sources if source.grid and source.grid.dims]
    prints += [[source.types(), sample_files(source.listings)] for source in sources]
    return {
        **layout,
        "format": FORMAT_VERSION,
        "label": table.label,
        "sources": [source.locator for source in sources],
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
        inputs = Selection(parts(named["parts"]), named["drop"], parts(named["guards"]))
        if "verb" in named:
            return MappedSource(named["verb"], named["argument"], inputs)
        return ExpressionSource(named["expression"], named["name"], inputs)

    def parts(listed: Json) -> tuple[Part, ...]:
        for named, _ in listed:
            if repr(named) not in built:
                built[repr(named)] = source_of(named)
        return tuple(Part(built[repr(named)], columns and tuple(columns)) for named, columns in listed)

    built: dict[str, Source] = {}
    try:
        return Table(
            parts(description["parts"]),
            description["drop"],
            parts(description["guards"]),
            description["vector"],
            description["block_rows"],
            filters=parts(description.get("filters", ())),
            text=description["text"],
        )
    except (InputError, IndexError) as error:
        raise StoreError(f"its input has changed: {str(error).rstrip('.')}") from error


def unchanged(table: Table, description: Json) -> bool:
    """Whether the table, as it was listed, is the one that was described."""
    is_same = is_same_input(description, describe_table(table), table.sources)
    return is_same and not is_read_otherwise(description, table.sources)
