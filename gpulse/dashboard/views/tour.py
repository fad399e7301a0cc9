"""The demo's tour: five incidents that really happened to someone, and where each plays in the simulated fleet."""

from django.conf import settings
from django.urls import path

from gpulse.alerts.models import Incident
from gpulse.capacity.models import Run
from gpulse.dashboard.presenter import Presenter
from gpulse.dashboard.views.live_pages import Context, LivePage, Query, show

# Name in the template -> the incident that it links to.
_SCENES: dict[str, dict[str, str | None]] = {
    "stuck": {"endpoint": "burst", "rule": "stuck-queue"},
    "old_pytorch": {"endpoint": "burst-5090", "parent": None},
    "crash_loop": {"endpoint": "assistant", "rule": "crash-loop"},
    "will_not_restart": {"endpoint": "code", "rule": "memory-mismatch"},
    "ray": {"endpoint": "translate", "parent": None},
    "reserved": {"cause": "reserved-memory"},
}


def _tour(fleet: Presenter, query: Query) -> Context:
    newest = Incident.objects.order_by("-pk").values_list("pk", flat=True)
    return {
        "title": "Tour",
        "run": Run.objects.filter(endpoint__name="support").order_by("pk").values_list("pk", flat=True).first(),
        **{name: newest.filter(**wanted).first() for name, wanted in _SCENES.items()},
    }


TOUR = LivePage("screens/tour.html", _tour)
urlpatterns = [path("tour", show, {"screen": TOUR}, name="tour")] if settings.DEMO else []
