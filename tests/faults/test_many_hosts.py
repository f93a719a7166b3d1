import pytest


@pytest.mark.slow
def test_a_pipeline_and_chains_on_separate_hosts_outlive_every_fault(tmp_path):
    pytest.importorskip("numpyro")
    import many_hosts

    same, faults = many_hosts.compared(many_hosts.SHORT, tmp_path)
    assert set(faults) == {"worker_kill", "partition", "s3_outage", "scheduler_kill"}
    assert len(same) >= 4
    assert [out for out in same if not same[out]] == []
