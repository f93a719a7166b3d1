"""From paths to the source of their format. Each format's library loads when it is first needed."""

import re
from typing import Any

from tallgrass.data.files import FileSet
from tallgrass.data.formats import format_of
from tallgrass.data.options import ONE_ROW, Options
from tallgrass.data.source import Source
from tallgrass.data.sources.annotated import annotate
from tallgrass.data.sources.chunked_array import ChunkedSource
from tallgrass.data.sources.containers import find_variable, list_variable
from tallgrass.data.sources.ingested import IngestedSource
from tallgrass.data.sources.npy import NpySource
from tallgrass.data.sources.sparse_files import open_matrix_market, open_npz, open_sparse_group
from tallgrass.data.sources.stacked import StackedSource
from tallgrass.errors import InputError, StoreError
from tallgrass.store.arrays import FORMAT_KEY
from tallgrass.store.job import open_folder
from tallgrass.store.listing import Listing
from tallgrass.store.manifest import Manifest, read_manifest
from tallgrass.store.remote import AnyPath
from tallgrass.store.status import job_around

_TABULAR = {"Parquet", "Arrow", "text"}


def open_files(files: FileSet, options: Options) -> Source:
    """Files and stores, stacked by rows."""
    each = list(map(format_of, files.paths))
    formats = dict(zip(reversed(each), reversed(files.paths), strict=True))
    if len(formats) > 1 and formats.keys() & _TABULAR:
        listed = " and ".join(f"{path} ({name})" for name, path in formats.items())
        raise InputError(f"{listed} differ in format, so they can't be stacked. Name files of one format.")
    if "text" in formats:
        from tallgrass.data.text.source import TextSource

        return TextSource(files, options)
    if formats.keys() & _TABULAR:
        from tallgrass.data.sources.columnar import ColumnarSource, RecordBatch, RowGroup

        source: Source = ColumnarSource(files, RowGroup if "Parquet" in formats else RecordBatch)
        source.origin = source.origin._replace(options=Options(na=options.na, has_index=options.has_index))
        return source
    if len(files.paths) == 1:
        return _open_array(files.paths[0], each[0], options, True)
    source = StackedSource(files, _open_alike(list(zip(files.paths, each, strict=True)), options))
    source.origin = source.origin._replace(options=options.of_array())
    return source


def _open_alike(files: list[tuple[AnyPath, str]], options: Options) -> list[Source]:
    """Labelled arrays all have their rows along one dimension, and hold one quantity."""
    first = _open_array(*files[0], options, False)
    if not isinstance(first, ChunkedSource) or first.axes is None:
        return [first, *(_open_array(*file, options, False) for file in files[1:])]
    axes, dim = first.axes, options.dim
    # Files that repeat the same places are moments of one field.
    is_place = axes.moment or re.fullmatch(r"(?i)lat(itude)?|lon(gitude)?", axes.row_dim)
    if dim is None and axes.has_index and is_place:
        second = _open_array(*files[1], options, False)
        if (
            axes.row_dim in second.schema.dims
            and second.labels.names
            and (
                second.schema.dims != first.schema.dims
                or first.labels.read().isin(second.labels.read()).any()
            )
        ):
            dim = axes.moment or ONE_ROW
            first = _open_array(*files[0], options._replace(dim=dim), False)
    sources = [
        first,
        *(_open_array(*file, options._replace(dim=dim), False, axes.row_dim) for file in files[1:]),
    ]
    labelled = [(each, each.axes.units) for each in sources if isinstance(each, ChunkedSource) and each.axes]
    names = {each.variable.name: each.label for each, _ in labelled if each.variable.name}
    if len(names) > 1:
        one, other, *_ = names.values()
        raise InputError(f"{one} and {other} are different variables, so they can't be stacked.")
    if len(units := {unit: each.label for each, unit in labelled if unit}) > 1 and options.units is None:
        (unit, one), (other_unit, other), *_ = units.items()
        raise InputError(
            f'{one} is in "{unit}", but {other} in "{other_unit}". Convert one or, if they are the same '
            f'unit, pass units="{unit}" (--units).'
        )
    return sources


def _open_array(
    path: AnyPath, kind: str, options: Options, alone: bool, usual_dim: str | None = None
) -> Source:
    if kind == "npy":
        source: Source = NpySource(path)
    elif kind == "npz":
        source = open_npz(path, options.variable, alone)
    elif kind == "Matrix Market":
        source = open_matrix_market(path)
    else:
        source = _open_container(path, kind, options, usual_dim)
    source.origin = source.origin._replace(options=options.of_array())
    return source


def _open_container(path: AnyPath, kind: str, options: Options, usual_dim: str | None) -> Source:
    known = None
    if kind == "Zarr" and (manifest := read_manifest(folder := open_folder(path))):
        if manifest.request.operation == "ingest":
            return IngestedSource(folder, manifest)
        _require_finished(folder.location, manifest)
        known = sorted(manifest.arrays)
    variable = find_variable(path, kind, options.variable, known)
    listings = list_variable(variable)

    def source_of(node: Any) -> Source:
        if kind == "Zarr" and FORMAT_KEY in node.attrs and hasattr(node, "shape"):
            _require_whole(listings[0])
        if hasattr(node, "shape"):
            return ChunkedSource(variable, listings, node, options, usual_dim)
        return open_sparse_group(variable, listings, node)

    source = variable.use(source_of)
    if kind != "NetCDF-3" and not source.schema.dims:
        annotate(source, variable)
    return source


def _require_finished(location: str, manifest: Manifest) -> None:
    if manifest.result is None or not manifest.is_settled:
        raise StoreError(f"The job in {location} has not finished. Run the same command again to resume it.")


def _require_whole(array: Listing) -> None:
    """Of an array that a job wrote. Zarr would take a chunk that is not there for its fill value."""
    if (found := job_around(array.root)) is None:
        return
    location, manifest, name = found
    _require_finished(location, manifest)
    if spec := manifest.arrays.get(name):
        for key in map(spec.key, spec.indices()):
            if key.removeprefix(f"{name}/") not in array.states:
                raise StoreError(f"{location}/{key} is missing. To repair it, run the job's command again.")
