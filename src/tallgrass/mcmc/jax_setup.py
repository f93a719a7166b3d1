"""Where JAX computes, and how exactly. The caller's own settings are left as they are."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax

from tallgrass.errors import InputError

# Else the first process on a GPU takes three quarters of its memory. JAX reads this when it first computes.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@contextmanager
def in_float64(platform: str = "cpu") -> Iterator[None]:
    """A CUDA build would use the GPU unless it is told otherwise."""
    with jax.enable_x64(True), jax.default_device(device_of(platform)):
        yield


def device_of(platform: str) -> Any:
    try:
        return jax.devices(platform)[0]
    except RuntimeError:
        raise InputError(
            f'device="{platform}" needs an NVIDIA GPU and JAX\'s CUDA build, which this machine lacks. '
            'Leave out device, or run: pip install "jax[cuda12]"'
        ) from None
