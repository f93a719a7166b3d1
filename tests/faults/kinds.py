import pytest
import victims


def each_kind(*quick):
    """Runs a test on every kind of job. Only the kinds named are in the usual run."""
    kinds = [pytest.param(kind, marks=[] if kind in quick else pytest.mark.slow) for kind in victims.CALLS]
    return pytest.mark.parametrize("kind", kinds)
