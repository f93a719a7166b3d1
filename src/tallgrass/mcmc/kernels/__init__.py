"""Frozen transition kernels: pure functions of (chains, noise) that run under NumPy and JAX alike."""
