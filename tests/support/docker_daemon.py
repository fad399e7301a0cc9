"""A stand-in for the Docker Engine API on a unix socket, written from its documentation."""

import contextlib
import json
import secrets
import socketserver
import tempfile
import threading
import time
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

NEVER = "0001-01-01T00:00:00Z"
_PIECE_BYTES = 16 * 1024


def _stamp(at_ns):
    return f"{datetime.fromtimestamp(at_ns // 10**9, UTC):%Y-%m-%dT%H:%M:%S}.{at_ns % 10**9:09}Z"


def _nanoseconds(query, name):
    return int(query[name].replace(".", "")) if name in query else None


class Container:
    def __init__(self, daemon, name, image, entrypoint, command, env, tty):
        self.daemon, self.id, self.name = daemon, secrets.token_hex(32), name
        self.config = {"Image": image, "Entrypoint": entrypoint, "Cmd": command, "Env": env, "Tty": tty}
        self.state = {"Status": "created", "Pid": 0, "StartedAt": NEVER, "FinishedAt": NEVER}
        self.lines = []

    def start(self, *lines, pid=4_000_000):
        self.state |= {"Status": "running", "Pid": pid, "OOMKilled": False, "ExitCode": 0}
        self.state["StartedAt"] = _stamp(time.time_ns())
        self._emit("start")
        self.print(*lines)
        return self

    def print(self, *lines, stream=1):
        self.lines += [(time.time_ns(), stream, line.encode()) for line in lines]

    def oom(self):
        self.state["OOMKilled"] = True
        self._emit("oom")

    def die(self, code):
        self.state |= {"Status": "exited", "Pid": 0, "ExitCode": code, "FinishedAt": _stamp(time.time_ns())}
        self._emit("die", exitCode=str(code))

    def signal(self, number):
        self._emit("kill", signal=str(number))

    def remove(self):
        del self.daemon.containers[self.id]

    def _emit(self, action, **attributes):
        actor = {"ID": self.id, "Attributes": {"name": self.name, "image": self.config["Image"], **attributes}}
        self.daemon.events.append({"Type": "container", "Action": action, "Actor": actor, "timeNano": time.time_ns()})

    def inspect(self):
        asked = {"8000/tcp": [{"HostIp": "", "HostPort": "18000"}]}
        bound = {"8000/tcp": [{"HostIp": host, "HostPort": "18000"} for host in ("0.0.0.0", "::")], "22/tcp": None}
        return {
            "Id": self.id,
            "Name": f"/{self.name}",
            "State": self.state,
            "Config": self.config,
            "HostConfig": {"Memory": 8 * 2**30, "NetworkMode": "bridge", "PortBindings": asked},
            "NetworkSettings": {"Ports": bound if self.state["Status"] == "running" else {}, "Networks": None},
        }

    def frames(self, at_ns, stream, text):
        """A long line comes in pieces, each with the time in front."""
        text += b"\r\n" if self.config["Tty"] else b"\n"
        for start in range(0, len(text), _PIECE_BYTES):
            piece = f"{_stamp(at_ns)} ".encode() + text[start : start + _PIECE_BYTES]
            yield piece if self.config["Tty"] else bytes([stream, 0, 0, 0]) + len(piece).to_bytes(4) + piece


class DockerDaemon:
    """`answer` replaces every answer: a status, raw bytes, or "hang"."""

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory()  # a socket's path must be short
        self.path = Path(self._folder.name) / "mock.sock"
        self.host = f"unix://{self.path}"
        self.containers, self.events, self.requests, self.answer = {}, [], [], None
        self._server = None

    def create(self, name="chat", image="vllm/vllm-openai:v0.32.0", entrypoint=("vllm", "serve"), **options):
        command = options.get("command", ["org/model", "--gpu-memory-utilization", "0.8", "--api-key", "key-1234"])
        env = ["HF_TOKEN=token-5678", "CUDA_VISIBLE_DEVICES=0"]
        container = Container(self, name, image, entrypoint, command, env, options.get("tty", False))
        self.containers[container.id] = container
        return container

    def start(self):
        self._server = socketserver.ThreadingUnixStreamServer(str(self.path), _Handler)
        self._server.daemon_threads, self._server.docker, self._server.stopped = True, self, threading.Event()
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def stop(self):
        if server := self._server:
            self._server = None
            server.stopped.set()
            server.shutdown()
            server.server_close()
            self.path.unlink()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
        self._folder.cleanup()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def parse_request(self):
        self.server.docker.requests.append(self.raw_requestline.decode())
        return super().parse_request()

    def do_GET(self):
        docker, url = self.server.docker, urlsplit(self.path)
        with contextlib.suppress(OSError):
            if docker.answer == "hang":
                self.server.stopped.wait()
            elif isinstance(docker.answer, bytes):
                self.wfile.write(docker.answer)
            elif docker.answer:
                self._send([b'{"message": "no"}'], docker.answer)
            else:
                self._route(docker, url.path.split("/")[1:], dict(parse_qsl(url.query)))

    def _route(self, docker, parts, query):
        if parts == ["events"]:
            return self._send(self._events(docker, query))
        if parts == ["containers", "json"]:
            listed = [
                {"Id": known.id, "Image": known.config["Image"], "State": known.state["Status"]}
                for known in list(docker.containers.values())
            ]
            return self._send([json.dumps(listed).encode()])
        if not (container := docker.containers.get(parts[1])):
            return self._send([b'{"message": "No such container"}'], 404)
        if parts[2] == "json":
            return self._send([json.dumps(container.inspect()).encode()])
        return self._send(self._logs(container, query))

    def _send(self, chunks, status=200):
        self.send_response(status)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        if not self.server.stopped.is_set():
            self.wfile.write(b"0\r\n\r\n")

    def _following(self, records, position, goes_on):
        while not self.server.stopped.is_set():
            is_last = not goes_on()
            fresh = records[position:]
            position += len(fresh)
            yield from fresh
            if is_last or self.server.stopped.wait(0.01):
                return

    def _events(self, docker, query):
        since, until = _nanoseconds(query, "since"), _nanoseconds(query, "until")
        for event in self._following(docker.events, 0, lambda: until is None):
            if since <= event["timeNano"] <= (until or event["timeNano"]):
                yield json.dumps(event).encode() + b"\n"

    def _logs(self, container, query):
        since, until, state = _nanoseconds(query, "since"), _nanoseconds(query, "until"), dict(container.state)
        first = max(0, len(container.lines) - int(query.get("tail", 10**9)))

        def goes_on():
            is_same = container.state["StartedAt"] == state["StartedAt"] and container.state["Status"] == "running"
            return "follow" in query and is_same

        for at_ns, stream, text in self._following(container.lines, first, goes_on):
            if since <= at_ns <= (until or at_ns):
                yield from container.frames(at_ns, stream, text)
