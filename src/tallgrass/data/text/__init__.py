"""Delimited text: its layout, its lines, and the parts that it is parsed into, once."""
