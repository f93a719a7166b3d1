import pytest

import tallgrass as tg

pytestmark = pytest.mark.usefixtures("one_thread")

QUICKEST = [
    "kidiq-kidscore_momiq",
    "kilpisjarvi_mod-kilpisjarvi",
    "mesquite-logmesquite",
    "sblrc-blr",
    "sblri-blr",
]


@pytest.mark.parametrize("name", QUICKEST)
def test_the_defaults_match_the_reference(name, reference_data):
    pytest.importorskip("jax")
    from posteriors import misfit, posterior

    model, report = posterior(name)
    samples = tg.sample(model)
    means, sds = misfit(name, samples, report)
    assert (samples.converged, means < 4, sds < 0.05) == (True, True, True)
