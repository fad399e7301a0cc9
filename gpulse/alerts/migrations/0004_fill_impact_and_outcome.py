"""Fills the columns that 0003 added, as far as the stored incidents show their values."""

from datetime import datetime

from django.apps.registry import Apps
from django.db import migrations

CLOSED_AS = {
    "It cleared": "recovered",
    "What it rested on": "superseded",
    "Its subject was removed": "removed",
    "Its rule was turned off": "rule-disabled",
    "It was open in a backup": "restored",
}
GONE = 0  # the id of an endpoint or node that no longer exists


def fill(apps: Apps, schema_editor: object) -> None:
    incidents = apps.get_model("alerts", "Incident").objects
    endpoints = dict(apps.get_model("endpoints", "Endpoint").objects.values_list("name", "pk"))
    replicas = dict(apps.get_model("endpoints", "Replica").objects.values_list("pk", "endpoint_id"))
    nodes = dict(apps.get_model("fleet", "Node").objects.values_list("name", "pk"))
    for pk in list(incidents.values_list("pk", flat=True)):
        incident = incidents.defer("charts", "log_lines", "evidence").get(pk=pk)
        # A subject holds an id, which a rename or a reused name does not mislead.
        kind, _, rest = incident.subject.removeprefix("faulty:").partition(":")
        owner = int(number) if (number := rest.partition(":")[0]).isdecimal() else GONE
        fields: dict[str, object] = {}
        if incident.endpoint:
            by_subject = {"endpoint": owner, "replica": replicas.get(owner, GONE)}
            fields["endpoint_pk"] = by_subject.get(kind, endpoints.get(incident.endpoint, GONE))
        if incident.node:
            fields["node_pk"] = owner if kind in ("node", "engine") else nodes.get(incident.node, GONE)
        if incident.told:
            fields["notified_at"] = min(datetime.fromisoformat(told[2]) for told in incident.told.values())
        closed_as = next((value for start, value in CLOSED_AS.items() if incident.resolution.startswith(start)), None)
        # An incident about an event closed long after its impact, whose end was not recorded.
        is_event = incident.happened_at is not None or incident.rule == "crash-loop"
        fields["closed_as"] = "expired" if is_event and closed_as == "recovered" else closed_as
        if not is_event:
            fields["ended_at"] = incident.clear_since or (incident.resolved_at if closed_as == "recovered" else None)
        incidents.filter(pk=pk).update(**fields)
    # Any of these may have reached its receiver already.
    apps.get_model("alerts", "Notification").objects.update(is_claimed=True)


class Migration(migrations.Migration):
    dependencies = [
        ("alerts", "0003_impact_and_outcome"),
        ("endpoints", "0003_stamps"),
        ("fleet", "0004_packed_report"),
    ]

    operations = [migrations.RunPython(fill, migrations.RunPython.noop)]
