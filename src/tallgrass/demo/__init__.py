"""The demonstration: each kind of job, on real data."""
