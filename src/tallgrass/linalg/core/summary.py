"""The mergeable summary of a set of rows: their count, their mean and the R of their centred columns."""

import ctypes
from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.linalg import cython_lapack

from tallgrass.data.source import Batch
from tallgrass.engine.results import record
from tallgrass.linalg.core.small import Floats, column_norms, pad_rows, upper_factor


@record("linalg.Summary")
class Summary(NamedTuple):
    """RᵀR = (X - mean)ᵀ(X - mean). R is upper triangular, with at most min(rows - 1, columns) rows.

    The mean is kept in two parts, a point near the data and the small remainder. One rounded number
    would make a constant column of 0.1, or dependent timestamps, look independent after a merge.
    """

    rows: int
    origin: Floats
    offset: Floats
    r: Floats

    @property
    def mean(self) -> Floats:
        return self.origin + self.offset

    def uncentred(self) -> Floats:
        """The R of the columns as they are: that of [√rows mean; R]."""
        return stack_factors(np.sqrt(self.rows) * self.mean[None], self.r)

    def norms(self) -> Floats:
        """The norms of the columns as they are."""
        return np.asarray(np.hypot(np.sqrt(self.rows) * self.mean, column_norms(self.r)))


def empty_summary(width: int) -> Summary:
    return Summary(0, np.zeros(width), np.zeros(width), np.zeros((0, width)))


def merge_summaries(a: Summary, b: Summary) -> Summary:
    """R is that of [Ra; Rb; √(na nb / n) (mean_b - mean_a)] (Chan, Golub and LeVeque, 1979)."""
    if not (a.rows and b.rows):
        return a if a.rows else b
    rows = a.rows + b.rows
    gap = (b.origin - a.origin) + (b.offset - a.offset)
    between = np.sqrt(a.rows * b.rows / rows) * gap
    r = stack_factors(a.r, np.vstack([between, b.r]), triangular_rows=len(b.r))
    return Summary(rows, a.origin, a.offset + gap * (b.rows / rows), r)


def stack_factors(r: Floats, rows: Floats, triangular_rows: int = 0) -> Floats:
    """The R of [R; rows], for an upper triangular or trapezoidal R."""
    width = r.shape[1]
    if len(r) + len(rows) < width or not len(rows):
        return upper_factor(np.vstack([r, rows]))
    square = pad_rows(r, width)
    absorb_rows(square, np.array(rows, order="F"), triangular_rows)
    return square


def householder_summary(batches: Iterable[Batch], origin: Floats) -> Summary:
    """Summarize dense batches by a QR of [1 | X - origin], whose first reflection does the centring."""
    width = len(origin) + 1
    rows = 0
    r: Floats = np.zeros((0, width))
    work = np.empty((0, width), order="F")
    for batch in batches:
        if len(batch) != len(work):
            work = np.empty((len(batch), width), order="F")
        work[:, 0] = 1
        np.subtract(batch, origin, out=work[:, 1:])
        if len(r) == width and r.flags.f_contiguous:
            absorb_rows(r, work)
        else:
            r = stack_factors(r, work)
        rows += len(batch)
    return centred_summary(rows, origin, r)


def centred_summary(rows: int, origin: Floats, r: Floats) -> Summary:
    """From the R of [1 | X - origin]."""
    # A view would come back from a checkpoint or a worker in another layout, and then round differently.
    return Summary(rows, origin, r[0, 1:] / r[0, 0], np.ascontiguousarray(r[1:, 1:]))


def absorb_rows(r: Floats, rows: Floats, triangular_rows: int = 0) -> None:
    """Overwrite the square R with the R of [R; rows] by Householder reflections (`dtpqrt`).

    NumPy lacks it, and SciPy's wrapper holds the GIL. Its Cython interface, called through ctypes, does not.
    Both are in Fortran order, and `rows` is destroyed. Its last `triangular_rows` are upper trapezoidal.
    """
    height, width = rows.shape
    if r.shape != (width, width):
        raise ValueError(f"a factor of shape {r.shape} can't absorb rows of width {width}")
    batch = min(width, 8 if width < 256 else 32)
    reflectors, work = np.empty((2, batch * width))
    arguments = height, width, triangular_rows, batch, r, width, rows, height, reflectors, batch, work, 0
    _dtpqrt()(*map(_reference, arguments))


def _reference(argument: int | Floats) -> object:
    if isinstance(argument, int):
        return ctypes.byref(ctypes.c_int(argument))
    if argument.dtype != np.float64 or not argument.flags.f_contiguous:
        raise ValueError("LAPACK needs contiguous float64 columns")
    return ctypes.c_void_p(argument.ctypes.data)


@cache
def _dtpqrt() -> Callable[..., None]:
    capsule = cython_lapack.__pyx_capi__["dtpqrt"]
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    signature = get_name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    if not signature.startswith(b"void (int *"):
        raise RuntimeError(f"this SciPy's dtpqrt does not take 32-bit integers: {signature.decode()}")
    return ctypes.CFUNCTYPE(None)(get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature))
