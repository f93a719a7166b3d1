"""The libraries whose versions decide a result's bits."""

from functools import cache
from importlib.metadata import version

PACKAGES = ("tallgrass", "numpy", "scipy", "zarr")


@cache
def versions() -> dict[str, str]:
    return {name: version(name) for name in PACKAGES}
