"""Stores a sample's values as packed bytes instead of JSON, and tunes PostgreSQL for the history tables."""

from typing import Any

from django.db import migrations, models


def tune_postgresql(apps: Any, editor: Any) -> None:
    """Set the planner statistics, vacuuming and storage of the history tables.

    Every sample is replaced within minutes, so by default ANALYZE would sort 30,000 of them every minute.
    """
    if editor.connection.vendor != "postgresql":
        return
    for column in ("id", "series", "run", "sequence", "at_ms"):
        editor.execute(f"ALTER TABLE core_sample ALTER {column} SET STATISTICS 5")
    for table in ("core_sample", "core_block"):
        editor.execute(f"ALTER TABLE {table} ALTER data SET STATISTICS 0")
    # The table refills at once, and truncating it takes a lock that blocks ingest.
    editor.execute("ALTER TABLE core_sample SET (vacuum_truncate = off, autovacuum_vacuum_insert_threshold = -1)")
    # Blocks are compressed already. The default scale factor would leave a fifth of the table dead before a vacuum.
    editor.execute("ALTER TABLE core_block ALTER data SET STORAGE EXTERNAL")
    editor.execute("ALTER TABLE core_block SET (autovacuum_vacuum_scale_factor = 0.05)")


class Migration(migrations.Migration):
    dependencies = [
        ("core", "0002_access"),
    ]

    operations = [
        migrations.AddField(
            model_name="sample", name="data", field=models.BinaryField(default=b""), preserve_default=False
        ),
        migrations.RemoveField(model_name="sample", name="values"),
        migrations.RunPython(tune_postgresql, migrations.RunPython.noop),
    ]
