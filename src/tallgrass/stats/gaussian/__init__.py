"""Gaussians, their fits and their mixtures."""
