import zlib
from typing import Any

from django.db import migrations, models


def pack(apps: Any, editor: Any) -> None:
    nodes = apps.get_model("fleet", "Node").objects
    for pk, text in list(nodes.exclude(report_json="").values_list("pk", "report_json")):
        nodes.filter(pk=pk).update(packed_report=zlib.compress(text.encode()), relays_probes='"probed":[{' in text)


def leave_room(apps: Any, editor: Any) -> None:
    """A node's row is rewritten at every report. Whole in its page, with room beside it, that touches no index."""
    if editor.connection.vendor == "postgresql":
        editor.execute("ALTER TABLE fleet_node SET (fillfactor = 50, toast_tuple_target = 8160)")


class Migration(migrations.Migration):
    dependencies = [("fleet", "0003_stamps")]

    operations = [
        migrations.AddField("node", "packed_report", models.BinaryField(default=b"")),
        migrations.AddField("node", "relays_probes", models.BooleanField(default=False)),
        migrations.RunPython(leave_room),
        migrations.RunPython(pack),
        migrations.RemoveField("node", "report_json"),
    ]
