"""Our pages of the Dask dashboard, and what jobs tell them."""
