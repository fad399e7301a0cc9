"""kill -9 at each step of a delivery, with real processes."""

import contextlib
import json
import socket
import sqlite3
from http.client import parse_headers

import psycopg
import redis

from tests.support.scripted_server import ScriptedServer, recorded_vllm
from tests.support.services import wait_for

FLEET = """
defaults: {{interval: 1s}}
alerts: {{pending: 0s, group_wait: 1h}}
receivers: [{{name: ops, webhook: "http://127.0.0.1:{port}"}}]
endpoints: [{{name: chat, url: "{url}", probe: passive}}]
"""
LONG_AGO = "'2001-01-01 00:00:00'"


def kill(process):
    process.kill()
    process.wait()


class Request:
    """One request to a webhook, which the test answers when it chooses."""

    def __init__(self, listener):
        self._connection, _ = listener.accept()
        self._connection.settimeout(60)
        with self._connection.makefile("rb") as stream:
            stream.readline()
            body = json.loads(stream.read(int(parse_headers(stream)["Content-Length"])))
        self.heard = [(incident["notification_key"], incident["notification_kind"]) for incident in body["incidents"]]

    def accept(self):
        self._connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        self.wait_until_closed()

    def wait_until_closed(self):
        with self._connection, contextlib.suppress(ConnectionResetError):
            assert self._connection.recv(1) == b""


class Scene:
    def __init__(self, gpulse, cleanup):
        self.gpulse = gpulse
        self.listener = cleanup(socket.create_server(("127.0.0.1", 0)))
        self.listener.settimeout(90)
        self.engine = cleanup(ScriptedServer(recorded_vllm()))
        gpulse.env["GPULSE_SECRET_KEY"] = "k" * 50
        (gpulse.folder / "fleet.yaml").write_text(
            FLEET.format(port=self.listener.getsockname()[1], url=self.engine.url)
        )
        assert gpulse.call("apply", "fleet.yaml").returncode == 0
        if url := gpulse.env.get("GPULSE_DATABASE_URL"):
            self.database = cleanup(psycopg.connect(url, autocommit=True))
            self._lock = "BEGIN; LOCK TABLE alerts_notification IN EXCLUSIVE MODE"
        else:
            (path,) = (gpulse.folder / "data").glob("*.sqlite3")
            self.database = cleanup(contextlib.closing(sqlite3.connect(path, timeout=60, isolation_level=None)))
            self._lock = "BEGIN IMMEDIATE"

    def count(self, rows):
        return self.database.execute(f"SELECT COUNT(*) FROM alerts_{rows}").fetchone()[0]

    def skip_the_wait(self):
        """As if `group_wait`, and the leases of whoever died, had run out."""
        self.database.execute("UPDATE endpoints_replica SET check_due_at = CURRENT_TIMESTAMP")
        self.database.execute(f"UPDATE alerts_notification SET due_at = {LONG_AGO}")
        self.database.execute(f"UPDATE alerts_receiver SET next_attempt_at = {LONG_AGO}")

    def break_down(self):
        is_serving = "SELECT 1 FROM endpoints_endpoint WHERE state = 'serving'"
        wait_for(lambda: self.database.execute(is_serving).fetchall(), "the endpoint to serve", 90)
        self.engine.routes = dict.fromkeys(self.engine.routes, (500, ""))
        wait_for(lambda: self.count("notification"), "the incident's commit", 60)

    def kill_during_and_after_the_send(self, start):
        def restart():
            assert self.count("notification WHERE sent_at IS NULL") == 1
            self.skip_the_wait()
            return start(), Request(self.listener)

        process, held = restart()
        kill(process)
        held.wait_until_closed()

        process, unrecorded = restart()
        self.database.execute(self._lock)
        unrecorded.accept()
        kill(process)
        self.database.execute("ROLLBACK")

        process, recorded = restart()
        recorded.accept()
        wait_for(lambda: self.count("notification WHERE sent_at IS NOT NULL"), "the record")
        assert held.heard == unrecorded.heard == recorded.heard
        assert [kind for _, kind in recorded.heard] == ["firing"]

    def recover(self):
        self.engine.routes = recorded_vllm()
        wait_for(lambda: self.count("notification") == 2, "the incident to resolve", 60)
        self.skip_the_wait()
        request = Request(self.listener)
        request.accept()
        wait_for(lambda: not self.count("notification WHERE sent_at IS NULL"), "the record")
        assert [kind for _, kind in request.heard] == ["resolved"]
        assert (self.count("incident"), self.count("attempt")) == (1, 2)
        assert "Traceback" not in self.gpulse.output


def test_embedded_nothing_is_lost_to_a_kill_before_during_or_after_the_send(gpulse, cleanup):
    def start():
        return gpulse.start("up", "--no-agent", "--port", gpulse.port)

    scene, first = Scene(gpulse, cleanup), start()
    scene.break_down()
    kill(first)
    scene.kill_during_and_after_the_send(start)
    scene.recover()


def test_on_celery_two_workers_open_one_incident_and_neither_kills_nor_a_flush_lose_it(gpulse, cleanup):
    gpulse.use_redis_and_postgres()
    scene = Scene(gpulse, cleanup)
    broker = cleanup(redis.Redis.from_url(gpulse.env["GPULSE_REDIS_URL"]))
    rivals = [gpulse.start("worker") for _ in range(2)]

    def takers():
        return sum(client["cmd"] == "brpop" for client in broker.client_list())

    def start():
        broker.flushall()
        return gpulse.start("worker")

    wait_for(lambda: takers() == 2, "both workers to take work", 90)
    scene.break_down()
    for rival in rivals:
        kill(rival)
    scene.kill_during_and_after_the_send(start)
    broker.flushall()
    scene.recover()
