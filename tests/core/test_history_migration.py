from datetime import UTC, datetime, timedelta

import pytest
from django.core.management import call_command
from django.db import connection
from django.db.migrations.executor import MigrationExecutor

from gpulse.core.backup.archive import verify
from gpulse.core.backup.dump import back_up
from gpulse.core.backup.load import restore
from gpulse.core.models import Block, Sample
from gpulse.core.timeseries import store, totals
from gpulse.core.timeseries.codec import Table, decode, encode
from gpulse.core.timeseries.query import SeriesReader
from gpulse.core.timeseries.units import WINDOW_MS

MIDNIGHT = datetime(2026, 1, 5, tzinfo=UTC)
DAY_MS, NOON_MS = store.to_ms(MIDNIGHT), store.to_ms(MIDNIGHT + timedelta(hours=12))


@pytest.fixture
def old(transactional_db):
    yield MigrationExecutor(connection).migrate([("core", "0002_access")]).apps.get_model
    call_command("migrate", verbosity=0, skip_checks=True)


@pytest.mark.parametrize("by_backup", [False, True])
def test_json_points_and_whole_day_rollups_are_carried_over_and_added_to(old, by_backup, tmp_path):
    def block(series, step_ms, start_ms, *rows):
        data = encode(Table.from_rows(rows))
        old("core.Block").objects.create(series=series, step_ms=step_ms, start_ms=start_ms, data=data)

    for series, watts in (("node:1", 100), ("node:2", 50), ("check:1", 7)):
        means = {"a power_watts": watts, "a power_watts:max": watts, "host memory_total_bytes": 9}
        block(series, WINDOW_MS, DAY_MS, {"_at": NOON_MS} | means)
    block("node:1", 0, NOON_MS, {"_at": NOON_MS, "_run": 5, "_sequence": 0, "a power_watts": 100})
    old("core.Block").objects.create(series="node:3", step_ms=WINDOW_MS, start_ms=DAY_MS, data=b"damaged")
    given = [{"a power_watts": 300, "é\n": -(2**53) + 1}, {"a power_watts": 40}, {}]
    for sequence, (after_ms, values) in enumerate(zip((1000, WINDOW_MS, WINDOW_MS + 1), given, strict=True), 1):
        point = {"series": "node:1", "run": 5, "sequence": sequence, "at_ms": NOON_MS + after_ms}
        old("core.Sample").objects.create(**point, values=values)

    if by_backup:
        back_up(path := tmp_path / "backup", None)
        restore(path, verify(path), replace=True, before=lambda: None, finish=lambda: None)
    else:
        call_command("migrate", verbosity=0, skip_checks=True)

    def fleet():
        rows = [row for one in Block.objects.filter(series=totals.SERIES) for row in decode(one.data).rows()]
        return [(row["gpus"], row["power_watts"], row["memory_total_bytes:count"]) for row in rows]

    assert [point.values for point in Sample.objects.order_by("sequence")] == given
    assert fleet() == [(2, 150, 0)]
    store.pack(MIDNIGHT + timedelta(days=1))
    assert fleet() == [(2, 250, 0), (1, 40, 0)]
    week = SeriesReader("node:1", MIDNIGHT, MIDNIGHT + timedelta(days=2), timedelta(seconds=10))
    assert week.line("a power_watts", metric="", subject="").values == [200, 40]
