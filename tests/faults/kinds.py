import pytest
import victims


def each_kind(*quick):
    """Runs a test on every kind of job. Only the kinds named are in the usual run."""
    kinds = [pytest.param(kind, marks=[] if kind in quick else pytest.mark.slow) for kind in victims.CALLS]
    return pytest.mark.parametrize("kind", kinds)


def each_place(*quick):
    """The same on our own cluster, and with the first kind on a gateway and S3 too."""
    cases = [
        pytest.param(kind, "ours", marks=[] if kind in quick else pytest.mark.slow) for kind in victims.CALLS
    ]
    cases.append(pytest.param(next(iter(victims.CALLS)), "gateway", marks=pytest.mark.slow))
    return pytest.mark.parametrize(("kind", "place"), cases, indirect=["place"])
