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
@pytest.mark.slow
def test_the_defaults_match_the_reference(name, reference_data):
    pytest.importorskip("jax")
    from posteriors import misfit, posterior

    model, report = posterior(name)
    samples = tg.sample(model)
    means, sds = misfit(name, samples, report)
    assert (samples.converged, means < 4, sds < 0.05) == (True, True, True)


@pytest.mark.slow
def test_a_goal_alone_matches_every_reference(reference_data):
    pytest.importorskip("jax")
    from posteriors import FOLDER, misfit, posterior

    for name in sorted(path.parent.name for path in FOLDER.glob("*/reference.json")):
        model, report = posterior(name)
        samples = tg.sample(model, ess=1000)
        means, sds = misfit(name, samples, report)
        assert (samples.converged, means < 4.5, sds < 0.2) == (True, True, True), name
