"""A source for each format and each kind of data in memory."""
