import pytest

from agent.wire import Envelope
from tests.faults.agents import seal_by_the_senders_clock


@pytest.fixture(scope="module", autouse=True)
def own_clocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Envelope, "seal", seal_by_the_senders_clock)
        yield
