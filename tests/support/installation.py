"""Runs the real `gpulse` command, with a data directory of its own."""

import contextlib
import os
import re
import subprocess

import httpx

from tests.support.services import PostgresServer, RedisServer, free_port, running, wait_for

_AGENT_USER = "--user agent on >secret %W~gpulse.reports +lpush +ping"


class Installation(contextlib.ExitStack):
    def __init__(self, folder, command):
        super().__init__()
        self.folder, self.command = folder, command
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("GPULSE_", "DJANGO_"))}
        self.env = inherited | {"GPULSE_DATA_DIR": str(folder / "data"), "XDG_STATE_HOME": str(folder / "state")}
        self.log = folder / "gpulse.log"
        self._token = None
        self.callback(lambda: self.log.exists() and print(self.output))

    @property
    def output(self):
        return self.log.read_text()

    @property
    def password(self):
        return re.findall(r"Password: (\S+)", self.output)[-1]

    def call(self, *arguments, env=None):
        command = [*self.command, *map(str, arguments)]
        return subprocess.run(command, env=self.env | (env or {}), cwd=self.folder, capture_output=True, text=True)

    def token(self, role, *flags):
        result = self.call("token", "create", "tests", "--role", role, *flags)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def start(self, *arguments, env=None):
        with self.log.open("ab") as output:
            options = {"env": self.env | (env or {}), "cwd": self.folder, "stdout": output, "stderr": output}
            return self.enter_context(running([*self.command, *arguments], **options))

    def use_redis_and_postgres(self):
        self.redis = self.enter_context(RedisServer(*_AGENT_USER.split()))
        self.postgres, url = self.enter_context(PostgresServer()), self.redis.url
        self.env |= {
            "GPULSE_REDIS_URL": url,
            "GPULSE_DATABASE_URL": self.postgres.url,
            "GPULSE_AGENT_BROKER_URL": url.replace("//", "//agent:secret@"),
        }

    def start_agent(self, nvml, *flags):
        """As on another machine: it knows the server's address and a token, and nothing else."""
        unset = {name: "" for name in self.env if name.startswith("GPULSE_")}
        arguments = ["--server", self.url, "--token", self.token("agent"), "--name", "gpu-1", "--interval", 1]
        return self.start("agent", *arguments, *flags, env=unset | nvml.env)

    def serve(self, role="up", *arguments, fleet=None):
        if fleet:
            (self.folder / "fleet.yaml").write_text(fleet)
            arguments += ("--config", "fleet.yaml")
        process = self.start(role, "--port", self.port, *arguments)
        self._token = self._token or self.token("admin", *(["--demo"] if "--demo" in arguments else []))
        wait_for(lambda: process.poll() is not None or self._is_ready(), "gpulse to start", 90)
        assert process.poll() is None, self.output
        return process

    def _is_ready(self):
        with contextlib.suppress(httpx.TransportError):
            return self.request("GET", "/healthz").status_code == 200

    def request(self, method, path, **options):
        headers = {"Authorization": f"Bearer {self._token}"}
        return httpx.request(method, self.url + path, headers=headers, trust_env=False, timeout=30, **options)

    def items(self, route):
        return self.request("GET", f"/api/v1/{route}").raise_for_status().json()["items"]

    def wait_for_item(self, route, timeout=60, **wanted):
        def find():
            return next((item for item in self.items(route) if wanted.items() <= item.items()), None)

        return wait_for(find, f"{route} to list {wanted}", timeout)
