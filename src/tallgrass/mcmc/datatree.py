"""Stored draws as an `xarray.DataTree`, with the groups that ArviZ expects."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray
from xarray.backends import BackendArray
from xarray.core import indexing

from tallgrass.engine.results import ChunkedArray
from tallgrass.mcmc.layout import DRAW_DIMS


class _Unread(BackendArray):
    """Read when it is used, as a file's arrays are. ArviZ refuses Dask's."""

    def __init__(self, array: ChunkedArray) -> None:
        self._lazy, self.shape, self.dtype = array.lazy(), array.spec.shape, array.spec.numpy_dtype

    def __getitem__(self, key: Any) -> Any:
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.BASIC, lambda box: np.asarray(self._lazy[box])
        )


def make_datatree(arrays: Mapping[str, ChunkedArray]) -> xarray.DataTree:
    groups: dict[str, dict[str, Any]] = {}
    for path, each in arrays.items():
        group, _, name = path.partition("/")
        is_draws = set(DRAW_DIMS) <= set(each.spec.dims)
        values = indexing.LazilyIndexedArray(_Unread(each)) if is_draws else each.region(()).read()
        groups.setdefault(group, {})[name] = xarray.Variable(each.spec.dims, values)
    return xarray.DataTree.from_dict({group: xarray.Dataset(arrays) for group, arrays in groups.items()})
