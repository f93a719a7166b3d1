"""Formulas, from their text to the columns of a design."""
