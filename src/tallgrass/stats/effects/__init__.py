"""Absorbed effects: their levels, and projecting them out without forming their indicator columns."""
