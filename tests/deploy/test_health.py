import logging
import os
import time
from datetime import timedelta

import pytest
from django.utils import timezone
from typer.testing import CliRunner

from gpulse.cli.main import app
from gpulse.common.log_filters import OncePerMinuteFilter
from gpulse.core import heartbeats
from gpulse.server.beat import summarize_failure
from gpulse.server.liveness_files import LivenessFile
from tests.support.services import free_port


@pytest.fixture(autouse=True)
def data_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("GPULSE_DATA_DIR", str(tmp_path))


def health(*arguments):
    result = CliRunner().invoke(app, ["health", *arguments])
    return result.exit_code, result.output.partition(";")[0].strip()


def test_a_worker_must_both_run_its_jobs_and_take_reports():
    assert health("worker") == (1, "no worker has run its jobs with this GPULSE_DATA_DIR")
    LivenessFile.JOBS_RUN.note()
    assert health("worker") == (1, "no worker has read the report queue with this GPULSE_DATA_DIR")
    LivenessFile.REPORTS_TAKEN.note()
    assert health("worker") == (0, "ok")


def test_a_worker_for_benchmarks_alone_is_healthy_but_does_not_vouch_for_another(tmp_path):
    LivenessFile.JOBS_RUN.note()
    os.utime(next(tmp_path.iterdir()), (0, time.time() - 60))
    LivenessFile.BENCH_READY.note()
    assert health("worker")[0] == 1
    LivenessFile.forget_worker()
    LivenessFile.BENCH_READY.note()
    assert health("worker") == (0, "ok")


def test_healthz_fails_for_a_stopped_evaluation_only_when_asked_to(db, client):
    heartbeats.beat(heartbeats.EVALUATION, timezone.now() - timedelta(minutes=1))
    assert (client.get("/healthz").content, client.get("/healthz?check=evaluation").status_code) == (b"ok\n", 503)
    heartbeats.beat(heartbeats.EVALUATION, timezone.now())
    assert client.get("/healthz?check=evaluation").status_code == 200


def test_a_beat_that_has_stopped_sending_is_unhealthy(tmp_path):
    LivenessFile.TASK_SENT.note()
    assert health("beat") == (0, "ok")
    (liveness_file,) = tmp_path.iterdir()
    os.utime(liveness_file, (0, time.time() - 60))
    status, said = health("beat")
    assert (status, said.startswith("no beat has sent a task for 6")) == (1, True)


def test_a_web_that_does_not_listen_is_unhealthy():
    port = free_port()
    assert health("web", "--port", str(port)) == (1, f"web does not respond on port {port}: Connection refused")


def test_beat_says_once_a_minute_and_in_one_line_that_redis_is_away():
    brief, said = OncePerMinuteFilter(summarize_failure), []
    for second in range(90):
        error = (OSError, OSError("refused"), None)
        record = logging.makeLogRecord({"msg": "Message Error", "exc_info": error, "created": second})
        said += [logging.Formatter().format(record)] if brief.filter(record) else []
    assert said == ["Beat cannot send its tasks: refused"] * 2
