import logging
import os
import time

import pytest
from typer.testing import CliRunner

from gpulse.cli.main import app
from gpulse.server.beat_log import beat_log_filter
from gpulse.server.liveness_files import LivenessFile
from tests.support.services import free_port


@pytest.fixture(autouse=True)
def data_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("GPULSE_DATA_DIR", str(tmp_path))


def health(*arguments):
    result = CliRunner().invoke(app, ["health", *arguments])
    return result.exit_code, result.output.partition(";")[0].strip()


def test_a_worker_must_both_take_reports_and_finish_tasks():
    assert health("worker") == (1, "no worker has read the report queue with this GPULSE_DATA_DIR")
    LivenessFile.REPORTS_TAKEN.note()
    assert health("worker") == (1, "no worker has finished a task with this GPULSE_DATA_DIR")
    LivenessFile.TASK_DONE.note()
    assert health("worker") == (0, "ok")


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
    brief, said = beat_log_filter(), []
    for second in range(90):
        error = (OSError, OSError("refused"), None)
        record = logging.makeLogRecord({"msg": "Message Error", "exc_info": error, "created": second})
        said += [logging.Formatter().format(record)] if brief.filter(record) else []
    assert said == ["Workers get no work: refused"] * 2
