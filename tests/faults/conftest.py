import pytest

from tests.faults.agents import SealedByTheSendersClock
from tests.faults.stack import HAS_FAILED


@pytest.fixture(scope="module", autouse=True)
def own_clocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gpulse.agent.delivery.uplink.Envelope", SealedByTheSendersClock)
        patch.setattr(
            "gpulse.agent.delivery.receipts.BROKER_RETRY_SECONDS", 1
        )  # so that the next test finds it back on Celery
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        item.stash[HAS_FAILED] = True
    return report
