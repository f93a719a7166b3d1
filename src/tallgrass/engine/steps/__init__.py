"""The kinds of step. One whose output is stored is read, not computed."""
