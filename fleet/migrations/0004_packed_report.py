from typing import Any

from django.db import migrations, models


def leave_room(apps: Any, editor: Any) -> None:
    """Keep a node's row inline with free space beside it, so that the update at every report touches no index."""
    if editor.connection.vendor == "postgresql":
        editor.execute("ALTER TABLE fleet_node SET (fillfactor = 50, toast_tuple_target = 8160)")


class Migration(migrations.Migration):
    dependencies = [("fleet", "0003_stamps")]

    operations = [
        migrations.AddField("node", "packed_report", models.BinaryField(default=b"")),
        migrations.AddField("node", "relays_probes", models.BooleanField(default=False)),
        migrations.RunPython(leave_room),
        migrations.RemoveField("node", "report_json"),
    ]
