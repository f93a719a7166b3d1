"""Exact posteriors of generalised linear models on tall data."""
