import pytest

from tests.faults.agents import SealedByTheSendersClock


@pytest.fixture(scope="module", autouse=True)
def own_clocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("agent.uplink.Envelope", SealedByTheSendersClock)
        yield
