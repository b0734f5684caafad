import pytest


@pytest.mark.filterwarnings("ignore")
def test_a_sample_of_torchs_own_samples():
    import opinfo  # It takes seconds, so only the process that runs this test waits.

    assert sum(map(opinfo.check, range(40))) >= 36
