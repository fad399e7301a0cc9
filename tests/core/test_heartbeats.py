from datetime import timedelta

import pytest
from django.db import connection
from django.utils import timezone

from gpulse.core import heartbeats
from gpulse.core.clock_steps import ClockStep
from gpulse.core.models import Heartbeat

START = timezone.now()


def after(seconds):
    return START + timedelta(seconds=seconds)


def beat_at(*seconds):
    for second in seconds:
        heartbeats.beat("part", after(second))


def read():
    heartbeat = heartbeats.read_all()["part"]
    return heartbeat.since, heartbeat.at


@pytest.fixture(autouse=True)
def beaten_for_a_minute(db):
    beat_at(*range(0, 61, 10))


def test_every_beat_is_read_although_the_row_is_written_only_every_ten_minutes():
    assert (read(), Heartbeat.objects.get().at) == ((START, after(60)), START)
    beat_at(*range(70, 621, 10))
    assert (read(), Heartbeat.objects.get().at) == ((START, after(620)), after(610))


def test_a_break_or_an_earlier_clock_begins_a_new_period():
    beat_at(80)
    assert read() == (after(80), after(80))
    beat_at(90, 30)
    assert read() == (after(30), after(30))


def test_a_deleted_heartbeat_does_not_inherit_its_last_beat():
    Heartbeat.objects.all().delete()
    assert heartbeats.last_beat("part") is None
    beat_at(20)
    assert read() == (after(20), after(20))


@pytest.mark.parametrize("seconds", [-3600, -30, 30])
def test_a_step_of_the_clock_moves_the_last_beat(seconds):
    ClockStep(timedelta(seconds=seconds)).move_heartbeats()
    assert read() == (after(seconds), after(60 + seconds))


@pytest.mark.parametrize("is_standby", [False, True])
def test_a_lost_register_is_no_break_for_a_process_that_has_written_or_read_it(is_standby):
    if is_standby:
        heartbeats._last_values.clear()
        read()
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute('ALTER SEQUENCE "heartbeat-part" RESTART')
    else:
        heartbeats._register_file("part").unlink()
    assert read() == (START, after(60))
    beat_at(70, 80)
    assert read() == (START, after(80))
