"""Tall linear algebra and thousands of MCMC chains on Dask, resumable from Zarr."""
