from django.utils import timezone

from alerts.claiming import claim_deliveries
from alerts.delivery import drain
from alerts.evaluation import evaluate
from core import background, live, outages, vitals
from core.locks import exclusive


def evaluate_fleet() -> None:
    with exclusive("evaluation") as held:
        if held:
            now = timezone.now()
            evaluate(now)
            # A full disk may still take this small write, while the rules see no new report or probe.
            if not outages.is_disk_full():
                vitals.beat(vitals.EVALUATION, now)
            live.announce()


def dispatch_notifications() -> None:
    """Hands what is owed to the outbound loop, so that a hung receiver delays no other."""
    for delivery in claim_deliveries(timezone.now()):
        background.submit(drain(delivery))
