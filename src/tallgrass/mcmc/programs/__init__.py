"""Models written in probabilistic programming languages."""
