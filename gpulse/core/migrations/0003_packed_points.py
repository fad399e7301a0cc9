"""Stores fresh points as packed cells, and adds up the fleet's totals from the rollups that are there."""

import json
import struct
from typing import Any

import numpy as np
from django.db import migrations, models

from gpulse.core.timeseries import points, totals
from gpulse.core.timeseries.codec import decode, encode
from gpulse.core.timeseries.units import AT, DAY_MS, WINDOW_MS

_ROWS_AT_A_TIME = 1000


def _convert(apps: Any, editor: Any, source: str, target: str, convert: Any) -> None:
    rows, last = apps.get_model("core", "Sample").objects.order_by("pk"), -1
    statement = f"UPDATE core_sample SET {editor.quote_name(target)} = %s WHERE id = %s"
    while batch := list(rows.filter(pk__gt=last).values_list("pk", source)[:_ROWS_AT_A_TIME]):
        with editor.connection.cursor() as cursor:
            cursor.executemany(statement, [(convert(value), pk) for pk, value in batch])
        last = batch[-1][0]


def pack_points(apps: Any, editor: Any) -> None:
    def packed(values: dict[str, int]) -> bytes:
        header = json.dumps([[None, list(values)]], separators=(",", ":")).encode()
        return header + b"\n" + struct.pack(f"<{len(values)}d", *values.values())

    _convert(apps, editor, "values", "data", packed)


def unpack_points(apps: Any, editor: Any) -> None:
    _convert(apps, editor, "data", "values", lambda data: json.dumps(points.values_of(bytes(data))))


def add_totals(apps: Any, editor: Any) -> None:
    blocks = apps.get_model("core", "Block").objects
    days = blocks.filter(step_ms=WINDOW_MS, series__startswith=totals.NODE_SERIES)
    for day_ms in list(days.values_list("start_ms", flat=True).distinct()):
        times = np.arange(day_ms, day_ms + DAY_MS, WINDOW_MS)
        sums, is_there = np.zeros((len(totals.COLUMNS), len(times)), np.int64), np.zeros(len(times), np.bool_)
        for data in days.filter(start_ms=day_ms).values_list("data", flat=True).iterator(100):
            try:
                rollup = decode(bytes(data))
                windows = (rollup.integers(AT) - day_ms) // WINDOW_MS
            except ValueError:  # a damaged block is a gap
                continue
            sums[:, windows] += totals.share_of(rollup)
            is_there[windows] = True
        if is_there.any():
            data = encode(totals.table_of(times[is_there], sums[:, is_there]))
            blocks.create(series=totals.SERIES, step_ms=WINDOW_MS, start_ms=day_ms, data=data)


def drop_totals(apps: Any, editor: Any) -> None:
    apps.get_model("core", "Block").objects.filter(series=totals.SERIES).delete()


def tune_postgresql(apps: Any, editor: Any) -> None:
    """Every point is replaced within minutes, so by default PostgreSQL would sort 30,000 of them every minute."""
    if editor.connection.vendor != "postgresql":
        return
    for column in ("id", "series", "run", "sequence", "at_ms"):
        editor.execute(f"ALTER TABLE core_sample ALTER {column} SET STATISTICS 5")
    for table in ("core_sample", "core_block"):
        editor.execute(f"ALTER TABLE {table} ALTER data SET STATISTICS 0")
    # It fills again at once, and giving its space back takes a lock that stops ingest.
    editor.execute("ALTER TABLE core_sample SET (vacuum_truncate = off, autovacuum_vacuum_insert_threshold = -1)")
    # Blocks are compressed already. The default would leave a fifth of the table dead before it is used again.
    editor.execute("ALTER TABLE core_block ALTER data SET STORAGE EXTERNAL")
    editor.execute("ALTER TABLE core_block SET (autovacuum_vacuum_scale_factor = 0.05)")


class Migration(migrations.Migration):
    dependencies = [
        ("core", "0002_access"),
    ]

    operations = [
        migrations.AlterField(model_name="sample", name="values", field=models.JSONField(null=True)),
        migrations.AddField(
            model_name="sample", name="data", field=models.BinaryField(default=b""), preserve_default=False
        ),
        migrations.RunPython(pack_points, unpack_points),
        migrations.RemoveField(model_name="sample", name="values"),
        migrations.RunPython(add_totals, drop_totals),
        migrations.RunPython(tune_postgresql, migrations.RunPython.noop),
    ]
