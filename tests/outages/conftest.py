import pytest

from gpulse.alerts.receivers.service import save_receiver
from gpulse.alerts.receivers.spec import ReceiverSpec
from tests.support.engine_process import deploy
from tests.support.pods import Pods


@pytest.fixture
def rig(rig):
    """Verdicts on these tests' many restarts would take a third of their time. The random faults turn them on."""
    rig.judges_changes = False
    return rig


@pytest.fixture
def chat(rig, pager):
    """An endpoint that has served for a minute, on a node with an agent."""
    engine = deploy(rig, node=rig.node())
    rig.run(60)
    return engine


@pytest.fixture
def pods(rig, pager, cleanup):
    """The pods of the Kubernetes endpoint `chat`, which starts with none."""
    pods = Pods(rig)
    rig.endpoint(url=None, kubernetes=cleanup(pods.cluster).settings | {"port": 8000})
    return pods


@pytest.fixture
def operator(as_role):
    return as_role("operator")


@pytest.fixture
def acknowledge(operator, pager):
    """Acknowledges the incident that was sent last."""

    def acknowledge_last():
        assert operator.post(f"/api/v1/incidents/{pager.last['id']}/acknowledgement").status_code == 200

    return acknowledge_last


@pytest.fixture
def slack(pager):
    """Returns the texts that a Slack stand-in has been sent."""
    pager.server.routes["/slack"] = "ok"
    save_receiver(ReceiverSpec(name="chat-room", slack=f"{pager.server.url}/slack"))
    return lambda: [
        request.body["text"].replace("\u200b", "") for request in pager.server.requests if request.path == "/slack"
    ]


@pytest.fixture
def pagerduty(pager):
    """Returns the events that a PagerDuty stand-in has been sent."""
    pager.server.routes["/pagerduty"] = (202, "")
    target = {"routing_key": "key", "url": f"{pager.server.url}/pagerduty"}
    save_receiver(ReceiverSpec(name="pagerduty", pagerduty=target))
    return lambda: [request.body for request in pager.server.requests if request.path == "/pagerduty"]
