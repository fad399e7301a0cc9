import subprocess
from datetime import timedelta

import redis
from prometheus_client.parser import text_string_to_metric_families

from gpulse.protocol.envelope import REPORT_PATH, REPORT_QUEUE
from tests.support.services import redis_server, require_program


def scrape(client):
    families = text_string_to_metric_families(client.get("/metrics").content.decode())
    return {(one.name.removeprefix("gpulse_"), *one.labels.values()): one.value for f in families for one in f.samples}


def test_promtool_accepts_a_populated_fleet(admin):
    page = admin.get("/metrics").content
    command = [require_program("promtool", package="prometheus"), "check", "metrics"]
    result = subprocess.run(command, input=page, capture_output=True)

    assert (result.returncode, result.stdout + result.stderr) == (0, b"")
    assert b'gpulse_gpu_temperature_celsius{gpu="GPU-1",node="gpu-1"} 60' in page


def test_our_own_health_is_there_even_while_redis_is_away(admin, rig, settings):
    admin.post(REPORT_PATH, b"nonsense", "application/json")
    rig.now += timedelta(seconds=45)
    with redis_server() as url, redis.Redis.from_url(url) as broker:
        settings.REDIS_URL = url
        broker.lpush(REPORT_QUEUE, "a", "b", "c")
        figures = scrape(admin)
    assert (figures["report_queue_depth",], figures["redis_up",]) == (3, 1)

    figures = scrape(admin)
    assert (figures.get(("report_queue_depth",)), figures["redis_up",]) == (None, 0)
    assert (figures["ingest_lag_seconds", "http"], figures["reports_refused_total", "malformed"]) == (45, 1)
    assert figures["delivery_backlog",] == figures["notifications_unsent", "ops"] > 0
    assert figures["delivery_backlog_age_seconds",] >= 45
