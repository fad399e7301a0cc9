from datetime import timedelta

import pytest

from endpoints.models import Endpoint, UptimeInterval
from endpoints.state.uptime import Uptime, extend_intervals, record_uptime, uptimes
from gpulse.core import heartbeats
from gpulse.core.models import Role

HOUR = timedelta(hours=1)


def seconds(count):
    return timedelta(seconds=count)


@pytest.fixture
def live_through(rig):
    """Takes states, each of which lasts 20 s. None is a time in which gpulse does not run."""
    rig.endpoint()
    rig.now -= HOUR / 2

    def play(*states):
        since = rig.now
        for state in states:
            if state is None:
                since = rig.now = rig.now + seconds(20)
                continue
            Endpoint.objects.exclude(state=state).update(state=state, state_since=rig.now)
            for step in (0, 5, 5, 5, 5):
                rig.now += seconds(step)
                extend_intervals(rig.now, since)
        return uptimes(rig.now, HOUR)[Endpoint.objects.get().pk]

    return play


def test_stuck_is_down_and_scaled_to_zero_is_not(live_through):
    uptime = live_through("serving", "scaled-to-zero", "starting", "saturated", "stuck")
    assert (uptime.percent, uptime.down, uptime.starting, UptimeInterval.objects.count()) == (
        75,
        seconds(20),
        seconds(20),
        4,
    )


@pytest.mark.parametrize("gap", [None, "unknown"])
def test_a_gap_is_neither_up_nor_down(live_through, gap):
    uptime = live_through("down", gap, "down")
    assert (uptime.percent, uptime.down, uptime.unknown) == (0, seconds(40), HOUR - seconds(40))


def test_only_the_part_inside_the_range_counts(rig, live_through, django_assert_num_queries):
    live_through("down", "serving")
    with django_assert_num_queries(1):
        [uptime] = uptimes(rig.now, seconds(25)).values()
    assert uptime.percent == 80


def test_nothing_known_is_no_figure_and_a_short_outage_is_not_rounded_away():
    assert (Uptime(HOUR).percent, Uptime(999 * HOUR, up=998 * HOUR, down=seconds(1)).percent) == (None, 99.99)


def test_the_page_the_list_and_the_api_agree(live_through, as_role):
    live_through("serving", "serving", "serving", "down")
    viewer = as_role(Role.VIEWER)
    assert all("75% <small" in viewer.get(page).text for page in ("/", "/endpoints?sort=uptime", "/endpoints/chat"))
    found = [viewer.get(f"/api/v1/uptime?endpoint=chat&range={span}").json()["items"][0] for span in ("1h", "15m")]
    assert [(uptime["uptime_percent"], uptime["down_seconds"]) for uptime in found] == [(75, 20), (None, 0)]


def test_nothing_is_added_while_the_fleet_is_not_evaluated(rig):
    rig.endpoint()
    Endpoint.objects.update(state="serving", state_since=rig.now)
    for at in (rig.now, rig.now + seconds(5)):
        heartbeats.beat(heartbeats.EVALUATION, at)
        record_uptime()
        record_uptime()
    assert [uptime.up for uptime in uptimes(rig.now + HOUR, 2 * HOUR).values()] == [seconds(5)]
