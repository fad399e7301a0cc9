import pytest

from probes.process import PROBE_PROCESS


@pytest.fixture
def probe_process(db):
    """For a test that dispatches real probes. The process is started on demand, and ended after the test."""
    yield PROBE_PROCESS
    PROBE_PROCESS.stop()
