"""Durable steps, run as Dask graphs."""
