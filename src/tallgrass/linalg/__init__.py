"""The mergeable summary, and the factorisations and iterations that are built on passes over rows."""
