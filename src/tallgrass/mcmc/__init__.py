"""Markov chains, sampled: models, kernels, their tuning, and the diagnostics of the draws."""
