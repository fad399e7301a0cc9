import asyncio
import json
from datetime import UTC, datetime, timedelta

import pytest

from gpulse.clients.platforms.base import PlatformError, PollContext
from gpulse.clients.platforms.runpod import RunPod, management
from gpulse.clients.platforms.runpod.details import RunPodDetails, parse_config
from gpulse.clients.platforms.runpod.worker_logs import WorkerLogEntry, build_worker_log
from gpulse.clients.platforms.settings import RunPodSettings
from gpulse.simulator.runpod import EXITED, STARTED, TOKENIZER_ERROR
from tests.support.runpod import CONTAINER_LOG, HEALTH, KEY, SETTINGS, WORKERS
from tests.support.scripted_server import HANG
from tests.support.services import free_port

NOW = datetime(2026, 3, 1, 12, tzinfo=UTC)


def read(runpod, earlier=None, after=0, key=KEY, **changes):
    settings = RunPodSettings(**runpod.settings(**changes))
    return asyncio.run(RunPod().read(PollContext(settings, key, NOW + timedelta(seconds=after), earlier)))


def logs(snapshot):
    return RunPodDetails.model_validate(snapshot.memo).logs


def event(line):
    return f"id: 1\ndata: {json.dumps({'source': 'container', 'line': line, 'ts': '2026-03-01T11:59:00Z'})}\n\n"


def test_a_sound_endpoint_gets_only_gets_and_no_request_for_logs(runpod):
    snapshot = read(runpod, read(runpod), after=10)
    assert sorted(runpod.paths) == [SETTINGS, WORKERS, HEALTH, HEALTH]
    assert {(request.method, request.headers["Authorization"]) for request in runpod.requests} == {
        ("GET", f"Bearer {KEY}")
    }
    assert (snapshot.instances, snapshot.queue.max_workers, snapshot.notes) == ([], 3, [])


@pytest.mark.parametrize(
    ("workers", "expected"),
    [({"idle": 2, "ready": 2}, {"idle": 2}), ({"ready": 2, "running": 0}, {"idle": 2, "running": 0}), (None, {})],
)
def test_ready_workers_are_the_idle_ones_and_a_missing_count_stays_missing(runpod, workers, expected):
    runpod.routes[HEALTH] = {"jobs": {"inQueue": 0, "inProgress": 0}, "workers": workers}
    queue = read(runpod).queue
    assert (queue.workers, queue.completed) == (expected, None)


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ((401, ""), "refuses the API key"),
        ((404, ""), "no endpoint"),
        ("<html>", "does not look like one from RunPod"),
        ({"jobs": {"inQueue": "3", "inProgress": True}}, "does not look like one from RunPod"),
    ],
)
def test_a_bad_answer_about_health_is_an_error_with_its_reason(runpod, answer, reason):
    runpod.routes[HEALTH] = answer
    with pytest.raises(PlatformError, match=reason):
        read(runpod)
    assert runpod.paths == [HEALTH]


def test_no_secret_of_the_settings_or_the_log_is_kept(runpod):
    variables = {"MODEL_NAME": "org/model", "HF_TOKEN": "first-secret", "MAX_MODEL_LEN": "8192", "OWN": "second-secret"}
    runpod.routes[SETTINGS] = {"env": variables, "args": "--key third-secret", "registry": "fourth-secret"}
    runpod.show(waiting=1, log=["HF_TOKEN=fifth-secret", f"asking with {KEY}"], running=1)
    stored = read(runpod).model_dump_json()
    assert "-secret" not in stored
    assert KEY not in stored
    assert "--max-model-len" in stored


def test_settings_are_read_in_the_first_api_versions_spelling_too():
    setup = parse_config({"workersMin": 1, "workersMax": 0, "networkVolumeId": "v1", "idleTimeout": 60, "workers": []})
    assert (setup.min_workers, setup.max_workers, setup.has_volume, setup.idle_timeout_seconds) == (1, 0, True, 60)
    assert parse_config({"id": "abc"}).has_volume is None


def test_a_refusal_by_the_management_api_is_a_note_and_is_left_alone_until_the_key_changes(runpod):
    runpod.refuse_management()
    runpod.show(waiting=1, running=1)
    snapshot = None
    for after in range(0, 600, 120):
        snapshot = read(runpod, snapshot, after)
    assert (runpod.paths.count(SETTINGS), runpod.paths.count(WORKERS)) == (1, 1)
    assert "refuses the key (status 403)" in snapshot.notes[0]
    runpod.routes.clear()
    assert read(runpod, snapshot, 610, key="a-key-with-more-rights").notes == []


def test_a_management_api_that_hangs_or_is_not_there_leaves_the_counts(runpod, monkeypatch):
    monkeypatch.setattr(management, "DEADLINE_SECONDS", 0.1)
    runpod.routes |= {SETTINGS: HANG, WORKERS: HANG}
    for changes in ({}, {"management_url": f"http://127.0.0.1:{free_port()}"}):
        snapshot = read(runpod, **changes)
        assert snapshot.queue.workers["idle"] == 2
        assert "cannot be reached" in snapshot.notes[0]


@pytest.mark.parametrize("route", [SETTINGS, WORKERS, CONTAINER_LOG])
def test_each_management_route_obeys_retry_after(runpod, route):
    runpod.show(waiting=1, running=1)
    runpod.routes[route] = (429, "", {"Retry-After": "400"})
    snapshot = read(runpod, read(runpod), after=399)
    assert runpod.paths.count(route) == 1
    read(runpod, snapshot, after=460)
    assert runpod.paths.count(route) == 2


def with_quota(runpod, left, policy='"minute";q=60;w=60, "hour";q=3000;w=3600'):
    headers = {"RateLimit": left, "RateLimit-Policy": policy}
    runpod.routes[WORKERS] = (200, runpod.endpoint.listed_workers(), headers)


@pytest.mark.parametrize(
    ("left", "reset"), [('"minute";r=30;t=40, "hour";r=2800;t=1812', 40), ('"minute";r=3;t=9, "hour"; t=900; r=0', 900)]
)
def test_the_end_of_the_accounts_quota_is_left_to_its_owner(runpod, left, reset):
    runpod.show(waiting=1, running=1)
    with_quota(runpod, left)
    snapshot = read(runpod, read(runpod), after=reset - 1)
    assert sorted(runpod.paths) == [SETTINGS, WORKERS, HEALTH, HEALTH]
    assert "quota" in snapshot.notes[0]
    with_quota(runpod, '"minute";r=58;t=60')
    assert read(runpod, snapshot, after=reset).notes == []
    assert CONTAINER_LOG in runpod.paths


@pytest.mark.parametrize("left", ['"minute";r=11;t=40', '"minute";r=;t=40', '"minute";r=0;t=-4', "r=0", ";;,"])
def test_a_small_quota_that_is_half_unused_or_a_malformed_header_delays_no_log(runpod, left):
    runpod.show(waiting=1, running=1)
    with_quota(runpod, left, '"minute";q=20;w=60')
    assert (read(runpod).notes, CONTAINER_LOG in runpod.paths) == ([], True)


def test_what_a_log_stream_sent_before_it_fell_silent_is_kept(runpod):
    runpod.show(waiting=1, running=1)
    pieces = [": ping\n\n", event("first"), event("read 10%\r\x1b[32mread 20%\r"), 'data: {"line": "cut sh', HANG]
    runpod.routes[CONTAINER_LOG] = pieces
    snapshot = read(runpod)
    assert (logs(snapshot)[0].lines, snapshot.notes) == (["first", "read 20%"], [])


def test_a_busy_queue_behind_long_jobs_is_no_reason_to_read_logs(runpod):
    runpod.show(waiting=5, taken=1, running=1)
    read(runpod, read(runpod), after=120)
    assert CONTAINER_LOG not in runpod.paths


def test_a_log_outlives_its_worker(runpod):
    runpod.show(waiting=1, log=TOKENIZER_ERROR, running=1)
    snapshot = read(runpod)
    runpod.show(waiting=1)
    assert logs(read(runpod, snapshot, after=60))[0].lines == logs(snapshot)[0].lines != []


@pytest.mark.parametrize(
    ("system", "crashes"),
    [
        ([STARTED, "stop container 1a"] * 4 + [STARTED], 0),
        ([STARTED] * 3, 2),
        ([STARTED, EXITED, "stop container 1a"] * 3, 3),
        ([STARTED, EXITED, STARTED, "stop container 1a", STARTED], 0),
    ],
)
def test_the_starts_and_stops_of_ordinary_scaling_are_not_crashes(system, crashes):
    assert len(build_worker_log("w1", [], [WorkerLogEntry(line, None) for line in system], NOW, NOW).crashes) == crashes


def test_an_error_from_a_run_that_ended_in_good_order_is_not_kept():
    def entries(*pairs):
        return [WorkerLogEntry(line, NOW - timedelta(minutes=minutes)) for line, minutes in pairs]

    system = entries((STARTED, 90), ("stop container 1a", 60), (STARTED, 1))
    assert build_worker_log("w1", entries(("CUDA out of memory", 70), ("loading", 0)), system, NOW, NOW).lines == [
        "loading"
    ]
