"""The periodic jobs of alerting: evaluating the fleet, and dispatching notifications."""

from django.utils import timezone

from gpulse.alerts.evaluation.evaluate import Evaluator
from gpulse.alerts.notifications import event_loop
from gpulse.alerts.notifications.claiming import claim_deliveries
from gpulse.alerts.notifications.delivery import drain
from gpulse.core import heartbeats
from gpulse.core.db import outages
from gpulse.core.db.locks import exclusive

_EVALUATOR = Evaluator()


def evaluate_fleet() -> None:
    """Refresh the endpoints' states and run the rules that are due. Call this every second."""
    with exclusive("evaluation") as held:
        if held:
            now = timezone.now()
            _EVALUATOR.run(now)
            # Skip the heartbeat while the disk is full. It might still fit, although the rules get no new reports or
            # probe results.
            if outages.is_disk_full():
                heartbeats.record_interruption(heartbeats.EVALUATION)  # so that the next beat has to write its row
            else:
                heartbeats.beat(heartbeats.EVALUATION, now)


def dispatch_notifications() -> None:
    """Start each due delivery on an event loop, so that a hung receiver delays no other."""
    for delivery in claim_deliveries(timezone.now()):
        event_loop.submit(drain(delivery))
