"""Whatever the user brings, as a table of row blocks."""
