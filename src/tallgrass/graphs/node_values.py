"""Numbers that the user gives for nodes."""

import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np

from tallgrass.errors import InputError
from tallgrass.linalg.core.small import Floats


class NodeValues:
    """A dict or series by id, in which the nodes left out have 0, or an array in the order of the nodes."""

    def __init__(self, given: Any, role: str) -> None:
        self._role = role
        self._ids = list(given.keys()) if isinstance(given, Mapping) or hasattr(given, "keys") else None
        try:
            self._values = np.array(
                given if self._ids is None else [value for _, value in given.items()], float
            )
        except (TypeError, ValueError):
            raise InputError(
                f"{role} must be a dict of numbers by node, or an array with one for each node."
            ) from None
        if not (np.isfinite(self._values).all() and (self._values >= 0).all() and self._values.any()):
            raise InputError(f"The numbers in {role} must be finite and 0 or more, and not all 0.")

    def shares(self, nodes: Any) -> Floats:
        """For each node, scaled to sum to 1."""
        values = self._values
        if self._ids is not None:
            import pandas as pd

            index = pd.Index(nodes, dtype=nodes.dtype, tupleize_cols=False)
            places = index.get_indexer(pd.Index(self._ids, dtype=object, tupleize_cols=False))
            if (places < 0).any():  # JSON has only text for keys, and a file with text ids only text.
                as_text = pd.Index(list(map(str, nodes))).get_indexer(
                    [unicodedata.normalize("NFC", str(each)) for each in self._ids]
                )
                places = np.where(places < 0, as_text, places)
            for at in np.flatnonzero(places < 0)[:1]:
                raise InputError(f"{self._role} names the node {self._ids[at]!r}, which the graph lacks.")
            values = np.bincount(places, values, len(nodes))
        if values.shape != nodes.shape:
            raise InputError(
                f"{self._role} has shape {values.shape}, but the graph has {len(nodes):,} nodes."
            )
        return np.asarray(values / values.sum())

    def _description(self) -> object:
        return [self._ids and list(map(str, self._ids)), self._values]
