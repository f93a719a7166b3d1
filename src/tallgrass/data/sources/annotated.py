"""AnnData's names for the cells and the genes."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

from tallgrass.data.source import RowLabels, Source
from tallgrass.data.sources.containers import Member, text_attribute
from tallgrass.errors import InputError, missing_extra


def annotate(source: Source, variable: Member) -> None:
    """Label a matrix that is part of an AnnData file. Any other stays as it is."""
    root, (genes, has_cells) = variable._replace(name=""), _tables_of(variable.name)
    keys = (
        root.use(lambda group: [_index_key(group, table) for table in ("obs", genes)]) if has_cells else None
    )
    if not keys or not keys[0]:
        return
    try:
        from anndata.io import read_elem
    except ImportError:
        raise missing_extra(f"Reading the names in {root}", "hdf5") from None
    name = "" if keys[0] == "_index" else keys[0]
    source.labels = RowLabels(
        (name,),
        partial(root._replace(name=f"obs/{keys[0]}").use, partial(_read_index, read_elem, name)),
        {
            name: partial(root._replace(name="obs").use, partial(_read_series, read_elem, name))
            for name in root.use(lambda group: list(map(str, group["obs"].attrs.get("column-order", ()))))
        },
    )
    if keys[1]:
        _name_columns(source, root._replace(name=f"{genes}/{keys[1]}").use(read_elem))


def matrix_in(data: Any, variable: str | None) -> tuple[str, Any]:
    """Of an AnnData object: the matrix, and its name as in a file."""
    name = variable or "X"
    name = f"layers/{name}" if name != "X" and name in data.layers else name
    group, _, key = name.partition("/")
    if name in ("X", "raw/X"):
        found = getattr(data if name == "X" else data.raw, "X", None)
    else:
        found = getattr(data, group).get(key) if group in ("layers", "obsm", "obsp") else None
    if found is None:
        raise InputError(
            f'The AnnData has no matrix "{name}". Name a layer, "raw/X" or "obsm/..." with variable.'
        )
    return name, found


def annotate_from(source: Source, data: Any, name: str) -> None:
    annotations = {str(name): column.copy for name, column in data.obs.items()}
    source.labels = RowLabels((data.obs_names.name or "",), data.obs_names.copy, annotations)
    if genes := _tables_of(name)[0]:
        _name_columns(source, (data if genes == "var" else data.raw).var_names)


def _tables_of(name: str) -> tuple[str, bool]:
    """The table that names a matrix's columns, if any, and whether its rows are the cells."""
    genes = "var" if name == "X" or name.startswith("layers/") else "raw/var" if name == "raw/X" else ""
    return genes, bool(genes) or name.startswith(("obsm/", "obsp/"))


def _index_key(root: Any, table: str) -> str:
    return text_attribute(root[table], "_index") if table and table in root else ""


def _read_index(read: Any, name: str, node: Any) -> Any:
    import pandas as pd

    return pd.Index(read(node), name=name or None)


def _read_series(read: Any, name: str, table: Any) -> Any:
    import pandas as pd

    if "categories" not in table[name].attrs:
        return pd.Series(read(table[name]))
    # anndata 0.7 kept the codes of a category apart from its levels.
    levels = table["__categories"][name]
    is_ordered = bool(levels.attrs.get("ordered", False))
    with warnings.catch_warnings(action="ignore"):  # Of the age of the file.
        return pd.Series(pd.Categorical.from_codes(table[name][...], read(levels), is_ordered))


def _name_columns(source: Source, genes: Any) -> None:
    """AnnData numbers the genes that nobody has named."""
    names = tuple(map(str, genes))
    are_named = len(names) == source.schema.width and any(name != str(at) for at, name in enumerate(names))
    source.schema = replace(source.schema, names=names if are_named else None)
