"""A private installation of gpulse on loopback: the real processes, set up as docker-compose.yml sets them up."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import httpx

from gpulse.protocol.envelope import REPORT_QUEUE
from gpulse.server.startup import load_django
from tests.support.services import free_port, port_is_open, require_program, running, wait_for
from tools.perf.load.subprocess_runner import SPAWN

P = ParamSpec("P")
R = TypeVar("R")
ROOT = Path(__file__).parents[3]
AGENT_USER = ("gpulse-agent", "simulated")
_START_SECONDS = 300


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Stack(ExitStack):
    """The processes of one installation.

    With `profile`, that directory keeps their logs, and their pids in pids.json.
    """

    def __init__(self, profile: Path | None = None) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="gpulse-benchmark-")))
        self.logs = profile or self.folder
        self.logs.mkdir(parents=True, exist_ok=True)
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.urls: list[str] = []
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("GPULSE_", "DJANGO_", "PG")) and not name.lower().endswith("_proxy")
        }
        self.env |= {"GPULSE_DATA_DIR": str(self.folder / "data"), "GPULSE_SECRET_KEY": secrets.token_urlsafe(48)}

    @property
    def pids(self) -> dict[str, int]:
        for name, process in self.processes.items():
            if process.poll() is not None:
                raise RuntimeError(f"{name} has ended:\n{self.log_of(name)[-4000:]}")
        return {name: process.pid for name, process in self.processes.items()}

    def log_of(self, name: str) -> str:
        return (self.logs / f"{name}.log").read_text(errors="replace")

    def start(self, name: str, command: Sequence[object], **options: Any) -> None:
        with (self.logs / f"{name}.log").open("wb") as log:
            options = {"env": self.env, "cwd": ROOT, "stdout": log, "stderr": log} | options
            self.processes[name] = self.enter_context(running(command, **options))
        (self.logs / "pids.json").write_text(json.dumps(self.pids))

    def stop(self, *names: str) -> None:
        stopped = [self.processes.pop(name) for name in names]
        for process in stopped:
            process.terminate()
        for process in stopped:
            process.wait(60)

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        wait_for(lambda: self.pids and condition(), what, _START_SECONDS)

    def start_postgres(self) -> None:
        """Start PostgreSQL with its default settings, so that every commit is flushed."""
        debian = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin/initdb")), reverse=True)
        programs = Path(require_program("initdb", *debian, package="postgresql")).resolve().parent
        folder, port = self.enter_context(tempfile.TemporaryDirectory(prefix="gpulse-postgres-")), free_port()
        options: dict[str, Any] = {"cwd": folder}
        if os.geteuid() == 0:  # as which it refuses to run
            shutil.chown(folder, options.setdefault("user", "nobody"))
        initdb = ["-D", folder, "-U", "gpulse", "-A", "trust", "-E", "UTF8", "--no-sync", "--no-locale"]
        subprocess.run([programs / "initdb", *initdb], check=True, stdout=subprocess.DEVNULL, **options)
        address = ["-h", "127.0.0.1", "-p", str(port)]
        command = [programs / "postgres", "-D", folder, *address, "-k", folder]
        self.start("postgres", command, stop_signal=signal.SIGINT, **options)
        ready = [programs / "pg_isready", "-q", *address, "-U", "gpulse", "-d", "postgres"]
        self.wait_until(lambda: subprocess.run(ready).returncode == 0, "PostgreSQL")
        self.env["GPULSE_DATABASE_URL"] = f"postgresql://gpulse@127.0.0.1:{port}/postgres"

    def start_redis(self) -> None:
        port, (user, password) = free_port(), AGENT_USER
        settings = [
            *("bind 127.0.0.1", f"port {port}", f"dir {self.folder}", "appendonly yes", 'save ""'),
            *("maxmemory 512mb", "maxmemory-policy noeviction"),
            f"user {user} on >{password} %W~{REPORT_QUEUE} +lpush +ping",
        ]
        (self.folder / "redis.conf").write_text("\n".join(settings))
        self.start("redis", [require_program("redis-server", package="redis-server"), self.folder / "redis.conf"])
        self.wait_until(lambda: port_is_open(port), "Redis")
        self.env["GPULSE_REDIS_URL"] = f"redis://127.0.0.1:{port}/0"
        self.env["GPULSE_AGENT_BROKER_URL"] = f"redis://{user}:{password}@127.0.0.1:{port}/0"

    def start_role(self, name: str, *arguments: object) -> None:
        self.start(name, [sys.executable, "-m", "gpulse", *arguments])

    def serve(self, name: str, *arguments: str) -> None:
        url = f"http://127.0.0.1:{(port := free_port())}"
        self.start_role(name, *arguments, "--port", port)

        def is_up() -> bool:
            with suppress(httpx.TransportError):
                return bool(httpx.get(f"{url}/healthz", trust_env=False).status_code)
            return False

        self.wait_until(is_up, name)
        self.urls.append(url)

    @contextmanager
    def inside(self) -> Iterator["Inside"]:
        with ProcessPoolExecutor(1, SPAWN, _enter, (self.env,)) as pool:
            yield Inside(pool)


class Inside:
    """Calls functions in a new process with the installation's settings and database. Its CPU is not measured."""

    def __init__(self, pool: ProcessPoolExecutor) -> None:
        self._pool = pool

    def __call__(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        return self._pool.submit(function, *args, **kwargs).result()


def _enter(env: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(env)
    load_django()
