from django.utils import timezone

from gpulse.alerts.evaluation.evaluate import evaluate
from gpulse.alerts.notifications.claiming import claim_deliveries
from gpulse.alerts.notifications.delivery import drain
from gpulse.core import heartbeats
from gpulse.core.db import outages
from gpulse.core.db.locks import exclusive
from gpulse.core.runtime import background, live_updates


def evaluate_fleet() -> None:
    with exclusive("evaluation") as held:
        if held:
            now = timezone.now()
            evaluate(now)
            # A full disk may still take this small write, while the rules see no new report or probe.
            if not outages.is_disk_full():
                heartbeats.beat(heartbeats.EVALUATION, now)
            live_updates.announce()


def dispatch_notifications() -> None:
    """Hands what is owed to the outbound loop, so that a hung receiver delays no other."""
    for delivery in claim_deliveries(timezone.now()):
        background.submit(drain(delivery))
