import gzip
import json
from datetime import timedelta

import pytest

from gpulse.alerts.models import Incident
from gpulse.cli import export, remote, status
from gpulse.clients.http import Response
from gpulse.common.errors import InputError
from tests.support.scripted_server import ScriptedServer


@pytest.fixture
def run(admin, monkeypatch, capsys):
    """As with --server, with the test client in the network's place."""

    def ask(server, method, route, needs):
        answer = admin.generic(method, f"/api/v1/{route}")
        return Response(answer.status_code, answer.content)

    def run(each_gpu=False, as_json=False):
        return status.run("monitor", each_gpu=each_gpu, as_json=as_json), capsys.readouterr().out

    monkeypatch.setattr(status, "call_api", ask)
    return run


def test_problems_come_first_with_their_fixes_and_decide_the_exit_code(run, rig):
    code, text = run()
    fix = " ".join(rig.open("endpoint-down")[0].fix.split())
    assert code == 1
    assert text.index("endpoint-down on broken") < text.index("ENDPOINT") < text.index("NODE")
    assert fix in " ".join(text.split())
    assert "gpu-1 1 x NVIDIA H100 80GB HBM3 66.0 of 79.6 GiB 40% 60 C ok" in " ".join(text.split())

    Incident.objects.update(summary="a\x1b[2Jb\x9bc\u202ed\re", severity="info")
    for code, text in (run(each_gpu=True), run(as_json=True)):
        assert code == 0
        assert "[2Jb" in text
        assert text.replace("\n", "").isprintable()

    rig.now += timedelta(minutes=5)
    code, text = run()
    assert (code, text[:46]) == (3, "STALE: gpulse last ran its rules 5 min ago, so")
    assert json.loads(run(as_json=True)[1])["nodes"][0]["gpus"][0]["utilization_percent"] is None


def test_alerts_that_reach_nobody_are_no_clean_bill_of_health(run, monkeypatch):
    Incident.objects.update(severity="info")
    monkeypatch.setattr("gpulse.api.status.why_not_alerting", lambda now: "alerts are not reaching ops")
    code, text = run()
    assert (code, "gpulse itself: alerts are not reaching ops." in text) == (1, True)


def test_another_kind_of_server_is_not_taken_for_gpulse(monkeypatch):
    for command in (status, export):
        monkeypatch.setattr(command, "call_api", lambda *_, **__: Response(200, b"<html>"))
    with pytest.raises(InputError, match="not from gpulse"):
        status.run("proxy", each_gpu=False, as_json=False)
    with pytest.raises(InputError, match="not from gpulse"):
        export.run("proxy")


def test_a_problems_first_line_says_whether_it_is_still_happening(run, rig):
    assert "endpoint-down on broken (still happening, for " in run()[1]
    Incident.objects.update(began_at=rig.now - timedelta(seconds=20), ended_at=rig.now - timedelta(seconds=5))
    [incident] = rig.open("endpoint-down")
    assert f"OVER #{incident.pk} endpoint-down on broken (critical, lasted 15 s, being watched)" in run()[1]


def export_from(body, encoding, monkeypatch):
    monkeypatch.setenv("GPULSE_TOKEN", "token")
    headers = {"Content-Type": "application/yaml", "Content-Encoding": encoding}
    with ScriptedServer({"/api/v1/fleet.yaml": (200, body, headers)}) as server:
        export.run(server.url)


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
def test_a_response_as_large_as_the_status_of_100_000_gpus_is_read_whole(encoding, monkeypatch, capsysbinary):
    content = b"# one of the GPUs\n" * 1_500_000
    export_from(gzip.compress(content, 1) if encoding == "gzip" else content, encoding, monkeypatch)
    assert len(capsysbinary.readouterr().out) == len(content)


def test_a_compressed_response_that_is_damaged_or_too_large_is_an_error(monkeypatch):
    monkeypatch.setattr(remote, "_MAX_RESPONSE_BYTES", 2048)
    bodies = {"valid gzip": b"plain", "incomplete": gzip.compress(b"a: 1")[:-4], "2 KiB": gzip.compress(bytes(4096))}
    for message, body in bodies.items():
        with pytest.raises(InputError, match=message):
            export_from(body, "gzip", monkeypatch)
