"""What the person on call receives: a webhook on loopback, delivered to at each step of the rig's clock."""

from dataclasses import dataclass
from datetime import datetime

from gpulse.alerts.receivers.service import save_receiver
from gpulse.alerts.receivers.spec import ReceiverSpec
from gpulse.core import heartbeats
from tests.support.receivers import dispatch


@dataclass(frozen=True)
class Page:
    at: datetime
    incident: dict


class Pager:
    def __init__(self, rig, server):
        self.rig, self.server, self.pages = rig, server, []
        self._requests_read = 0
        server.routes["/hook"] = ""
        save_receiver(ReceiverSpec(name="on-call", webhook=f"{server.url}/hook"))
        rig.after_step.append(self._deliver)

    def _deliver(self):
        heartbeats.beat(heartbeats.EVALUATION, self.rig.now)
        dispatch(self.rig.now)
        unread, self._requests_read = self.server.requests[self._requests_read :], len(self.server.requests)
        if self.server.routes["/hook"] == "":
            hooks = [request for request in unread if request.path == "/hook"]
            self.pages += [Page(self.rig.now, incident) for request in hooks for incident in request.body["incidents"]]

    def heard(self):
        """The rule and the state of each page, oldest first."""
        return [(page.incident["rule"], page.incident["state"]) for page in self.pages]

    @property
    def last(self):
        return self.pages[-1].incident
