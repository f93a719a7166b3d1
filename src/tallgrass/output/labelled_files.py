"""A result in the formats of labelled arrays: NetCDF, and a copy of the AnnData file that it came from."""

import io
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from tallgrass.data.source import quoted
from tallgrass.engine.results.fields import Result
from tallgrass.engine.results.labels import Labelled
from tallgrass.engine.results.rows import input_of
from tallgrass.errors import InputError, StoreError, missing_extra
from tallgrass.linalg.pca import PCA
from tallgrass.store.remote import as_path


def write_netcdf(result: Result, draft: Path, fields: Sequence[str] | None) -> None:
    if not isinstance(result, Labelled):
        raise InputError(
            f"A {type(result).__name__} has no labelled arrays for NetCDF. Export it to Parquet or CSV."
        )
    if find_spec("h5netcdf") is None:
        raise missing_extra("Writing NetCDF", "hdf5")
    dataset = result.to_xarray()
    names = [fields] if isinstance(fields, str) else list(fields or dataset.data_vars)
    if not set(names) <= set(dataset.data_vars):
        raise InputError(f"Choose the fields among {quoted(list(dataset.data_vars))}.")
    # Labels such as periods have no type in NetCDF, and nor has any name a slash.
    texts = {
        name: each.astype(str)
        for name, each in dataset.coords.items()
        if each.dtype.kind == "O" and "cftime" not in str(type(each.values.flat[0]))
    }
    dataset = dataset.assign_coords({name: (each.dims, each.values) for name, each in texts.items()})[names]
    renamed = {name: name.replace("/", "_") for name in {*dataset.dims, *dataset.coords} if "/" in name}
    with _open_for_hdf5(draft, "w+") as file:
        dataset.rename(renamed).to_netcdf(file, engine="h5netcdf")


def write_h5ad(result: Result, draft: Path, batches: Iterator[dict[str, Any]]) -> None:
    """The `batches` have the scores and their rows."""
    import h5py
    from anndata.io import read_elem, write_elem

    assert isinstance(result, PCA)
    table = input_of(result)
    with as_path(table.owners[0].origin.locations[0]).open("rb") as source, draft.open("wb") as copy:
        shutil.copyfileobj(source, copy, 1 << 22)
    with _open_for_hdf5(draft, "r+") as opened, h5py.File(opened, "r+") as file:
        for name in ("obsm", "varm", "uns"):
            if name not in file:
                write_elem(file, name, {})
        write_elem(file["varm"], "PCs", result._loadings_for(table, read_elem(file["var"]).index))
        write_elem(file["uns"], "pca", result._for_scanpy())
        file["obsm"].pop("X_pca", None)
        shape = table.rows, len(result.components)
        scores = file["obsm"].create_dataset(
            "X_pca", shape, np.float64, fillvalue=np.nan, chunks=(min(shape[0], 1024), shape[1])
        )
        scores.attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
        for batch in batches:
            rows = batch["row"] - batch["row"][0]
            for run in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(rows // (1 << 16))) + 1):
                whole = np.full((rows[run[-1]] - rows[run[0]] + 1, shape[1]), np.nan)
                whole[rows[run] - rows[run[0]]] = batch["scores"][run]
                scores[batch["row"][run[0]] : batch["row"][run[-1]] + 1] = whole


class _PatientFile(io.FileIO):
    """HDF5 crashes on closing a file that it could not write, so the first `error` is kept from it."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        left = whole = memoryview(data).cast("B")
        with self._keep_error():
            while left and self.error is None:
                left = left[super().write(left) :]
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        with self._keep_error():
            return super().truncate(size)
        return size or 0

    @contextmanager
    def _keep_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error


@contextmanager
def _open_for_hdf5(path: Path, mode: str) -> Iterator[_PatientFile]:
    with _PatientFile(path, mode) as file:
        try:
            yield file
        finally:
            if file.error is not None:
                raise file.error


def require_one_h5ad(result: Result) -> None:
    try:
        paths = input_of(result).owners[0].origin.locations if isinstance(result, PCA) else []
    except StoreError as error:
        raise StoreError(f"The input can't be copied, because {error}. Use to_anndata.") from error
    if len(paths) != 1 or not paths[0].lower().endswith(".h5ad"):
        raise InputError(
            "An .h5ad export is a copy of the one .h5ad file that a PCA was fitted on. Use to_anndata."
        )
