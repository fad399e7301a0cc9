"""Moves the time of an endpoint's last load test from the heartbeat table to a column of its own."""

from django.apps.registry import Apps
from django.db import migrations, models


def move_load_tests(apps: Apps, schema_editor: object) -> None:
    endpoints = apps.get_model("endpoints", "Endpoint").objects
    heartbeats = apps.get_model("core", "Heartbeat").objects.filter(name__startswith="load-test:")
    for name, at in list(heartbeats.values_list("name", "at")):
        endpoints.filter(pk=int(name.removeprefix("load-test:"))).update(load_tested_at=at)
    heartbeats.delete()


class Migration(migrations.Migration):
    dependencies = [("endpoints", "0005_standard_names")]

    operations = [
        migrations.AddField("endpoint", "load_tested_at", models.DateTimeField(null=True)),
        migrations.RunPython(move_load_tests, migrations.RunPython.noop),
    ]
