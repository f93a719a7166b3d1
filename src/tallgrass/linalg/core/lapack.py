"""LAPACK's QR update, called so that it releases the GIL.

NumPy lacks it, and SciPy's Python wrapper holds the GIL, which would put Dask's threads in a queue.
SciPy's Cython interface exports the same routine as a C function, and ctypes releases the GIL.
"""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.linalg import cython_lapack

from tallgrass.linalg.core.small import Floats


def absorb_rows(r: Floats, rows: Floats, triangular_rows: int = 0) -> None:
    """Overwrite the square R with the R of [R; rows] by Householder reflections (`dtpqrt`).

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
