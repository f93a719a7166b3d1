"""Sources that compute their rows as they are read, for `where`, `assign`, `map` and their like."""
