"""Adds columns for two facts that were kept in a heartbeat's name and inside an event's JSON."""

import json

from django.apps.registry import Apps
from django.db import migrations, models


def move_clone_sightings(apps: Apps, schema_editor: object) -> None:
    nodes = apps.get_model("fleet", "Node").objects
    heartbeats = apps.get_model("core", "Heartbeat").objects.filter(name__startswith="twin:")
    for name, at in list(heartbeats.values_list("name", "at")):
        nodes.filter(pk=int(name.removeprefix("twin:"))).update(clone_seen_at=at)
    heartbeats.delete()


def fill_launch_ids(apps: Apps, schema_editor: object) -> None:
    events = apps.get_model("fleet", "Event").objects
    exits = events.filter(kind="engine-exit").values_list("pk", "details_json").iterator(chunk_size=200)
    launch_ids = {pk: json.loads(details)["engine"]["id"] for pk, details in exits}
    for pk, launch_id in launch_ids.items():
        events.filter(pk=pk).update(launch_id=launch_id)


class Migration(migrations.Migration):
    dependencies = [
        ("fleet", "0006_standard_names"),
        ("core", "0004_remove_quoted_queries"),
    ]

    operations = [
        migrations.AddField("node", "clone_seen_at", models.DateTimeField(db_index=True, null=True)),
        migrations.AddField("event", "launch_id", models.CharField(default="", max_length=128)),
        migrations.RunPython(move_clone_sightings, migrations.RunPython.noop),
        migrations.RunPython(fill_launch_ids, migrations.RunPython.noop),
    ]
