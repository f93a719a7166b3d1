"""Delimited text: its layout, its records, and the parts that it is parsed into, once."""
