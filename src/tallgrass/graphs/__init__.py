"""Ranking and communities, on graphs whose edges need not fit in memory."""
