"""Statistical models that follow from the mergeable summary."""
