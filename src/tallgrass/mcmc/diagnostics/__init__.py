"""Summaries and the verdict, as folds over stored draws."""
