"""Models as kernels see them: densities of many points at once, in NumPy or compiled by JAX."""
