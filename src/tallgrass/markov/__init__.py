"""Finite Markov chains, analysed exactly."""
