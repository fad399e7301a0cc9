import pytest
from django.utils import timezone

from gpulse.core.models import Role
from tests.support.rig import gpu, process


@pytest.fixture
def admin(as_role):
    return as_role(Role.ADMIN)


@pytest.fixture
def chat(rig, monkeypatch):
    """A serving endpoint that allows benchmarks, on one card. Pages and the API follow the rig's clock."""
    monkeypatch.setattr(timezone, "now", lambda: rig.now)
    node = rig.node()
    engine = node.launch(0.9, flags={"max-num-seqs": "64"})
    node.gpus = [gpu(processes=[process(70, engine)], utilization_percent=97)]
    server = rig.endpoint(allow_benchmarks=True, api_key="hush-hush-key")
    server.kv_usage = 0.5
    rig.run(20, 10)
    return server
