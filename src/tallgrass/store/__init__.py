"""Job folders in Zarr: atomic writes, checksums and results."""
