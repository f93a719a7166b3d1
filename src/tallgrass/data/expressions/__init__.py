"""The expressions of formulas, `where` and `assign`. They are interpreted, and each row stands alone."""
