"""A small fleet with one of nearly everything, on a rig whose clock the API follows."""

from datetime import timedelta

from django.utils import timezone

from fleet import exporters
from gpulse.alerts.matchers import MaintenanceWindow
from gpulse.alerts.receivers.service import save_receiver
from gpulse.alerts.receivers.spec import ReceiverSpec
from gpulse.alerts.rule_settings import save_window
from gpulse.alerts.silences import SilenceSpec, add_silence
from gpulse.capacity.cost.prices import Prices
from gpulse.clients.platforms.base import PlatformSnapshot, QueueCounts
from gpulse.core import heartbeats
from gpulse.protocol import report as schema
from tests.support.rig import gpu, process


def populate(rig, monkeypatch):
    """`chat` serves on gpu-1, `broken` is down, and nobody watches the server on gpu-2."""
    monkeypatch.setattr(timezone, "now", lambda: rig.now)
    rig.configure(pending="0s", group_wait="0s")
    Prices(rates=[{"per_hour": 2}]).store()
    for number, zone in ((1, "eu"), (2, "us")):
        node = rig.node(f"gpu-{number}")
        engine = node.launch(0.85)
        node.gpus = [gpu(f"GPU-{number}", [process(66, engine)], utilization_percent=40, temperature_celsius=60)]
        node.events = [schema.XidEvent(id=f"xid-{number}", at=rig.now.timestamp(), xid=13)]
        node.labels = {"zone": zone}
    rig.endpoint(labels={"team": "search"}, allow_benchmarks=True)
    broken = rig.endpoint("broken", "http://elsewhere.invalid:8000", labels={"team": 'a "quoted\\" one'})
    burst = rig.endpoint(
        "burst",
        None,
        runpod={
            "endpoint_id": "abc",
            "api_url": "runpod.invalid",
            "management_url": "runpod.invalid",
            "price_per_hour": 4,
        },
    )
    burst.answer = PlatformSnapshot(form="runpod", queue=QueueCounts(waiting=0, running=0, workers={"idle": 1}))
    save_receiver(ReceiverSpec(name="ops", webhook="http://hooks.invalid/hush"))
    save_window(MaintenanceWindow(name="weekly", endpoint="none", start="02:00", duration="1h"))
    add_silence(SilenceSpec(duration=timedelta(hours=1), endpoint="none"), "someone", rig.now)
    rig.run(10, 10)
    broken.close_port()
    rig.servers["http://gpu-1:8000"].identity = broken.identity.model_copy(update={"version": "0.33.0"})
    rig.run(40, 10)
    heartbeats.beat(heartbeats.EVALUATION, rig.now)
    exporters.add(exporters.ExporterSpec(name="scraped", dcgm="scraped.invalid"))
