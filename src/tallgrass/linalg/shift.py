"""Moving rows to near the origin, so that a large mean costs no digits."""

import numpy as np

from tallgrass.data.source import Panel
from tallgrass.linalg.small import Floats

_SAMPLE_ROWS = 256


def central_point(panel: Panel) -> Floats:
    """Nearly the mean of the rows, and exactly the value of each constant column."""
    first = panel[0].astype(np.float64)
    point: Floats = first + np.full(len(panel), 1 / len(panel)) @ (panel - first)
    return point


def choose_origin(panel: Panel) -> Floats:
    """A central point, or zero, which saves a copy, where every mean is small beside the spread."""
    sample = panel[:_SAMPLE_ROWS]
    point = central_point(sample)
    spread = np.abs(sample - point).mean(axis=0)
    return np.zeros_like(point) if (np.abs(point) <= 2 * spread).all() else point


class Shift:
    """Gives dense panels minus `origin` in float64, each valid until the next call."""

    def __init__(self, origin: Floats) -> None:
        self.origin = origin
        self._moves = bool(origin.any())
        self._work = np.empty((0, len(origin)))

    def __call__(self, panel: Panel) -> Floats:
        if panel.dtype == np.float64 and not self._moves:
            return np.asarray(panel)
        if len(self._work) < len(panel):
            self._work = np.empty(panel.shape)
        work = self._work[: len(panel)]
        if self._moves:
            np.subtract(panel, self.origin, out=work)
        else:
            np.copyto(work, panel)
        return work
