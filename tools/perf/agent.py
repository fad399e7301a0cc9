"""The memory and CPU of `gpulse agent` and its NVML child, with eight stand-in GPUs and one engine.

From the repository root: .venv/bin/python -m tools.perf.agent [--celery] [--processes 2000] [--no-bytecode] [--soak]
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import redis

from gpulse.protocol.envelope import REPORT_QUEUE
from tests.agent.stub_server import TOKEN, StubServer
from tests.support.nvml import FakeNvml, card
from tests.support.services import redis_server, running, wait_for
from tests.support.vllm_process import VllmProcess
from tools.perf.load import usage
from tools.perf.load.figures import Figure

INTERVAL_SECONDS, SOAK_INTERVAL_SECONDS = 10, 0.1
GOAL_MB, GOAL_PERCENT, FLAT_MB_AN_HOUR = 65, 0.5, 0.1
IMPORTS = (
    "gpulse.cli.main, gpulse.agent.run, gpulse.agent.nvml.child, gpulse.agent.delivery.celery_transport,"
    " celery.app.amqp, kombu.transport.redis"
)


@dataclass(frozen=True)
class Case:
    celery: bool = False
    processes: int = 0
    no_bytecode: bool = False

    @property
    def name(self) -> str:
        return f"agent by {'Celery' if self.celery else 'HTTP'}"


@contextlib.contextmanager
def reporting_agent(case: Case, interval_seconds: float) -> Iterator[tuple[int, Callable[[], int]]]:
    """Run an agent, and yield its pid and a count of its reports."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(StubServer())
        engine = stack.enter_context(VllmProcess(folder))
        nvml = FakeNvml(folder / "nvml")
        nvml.set_gpus([card(processes=[(engine.core_pid, 70000)], nvlinks=[(True, 0)] * 18)] * 8)
        crowd = f"for n in $(seq {case.processes}); do sleep 100000 & done; echo; wait"
        stack.enter_context(running(["sh", "-c", crowd], stdout=subprocess.PIPE)).stdout.readline()
        if case.celery:
            server.broker_url = stack.enter_context(redis_server())
            broker = stack.enter_context(redis.Redis.from_url(server.broker_url))

        def reports() -> int:
            return broker.llen(REPORT_QUEUE) if case.celery else len(server.reports)

        environment = {name: value for name, value in os.environ.items() if not name.startswith("GPULSE_")} | nvml.env
        environment["PYTHONDONTWRITEBYTECODE"] = "1" if case.no_bytecode else ""
        environment["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
        root = Path(__file__).parents[2]
        subprocess.run([sys.executable, "-c", f"import {IMPORTS}"], env=environment, cwd=root, check=True)
        flags = ["--server", server.url, "--token", TOKEN, "--state-dir", folder / "state", "--log-file", engine.log]
        command = [sys.executable, "-m", "gpulse", "agent", *flags, "--interval", interval_seconds]
        log = stack.enter_context((folder / "agent.log").open("w"))
        agent = stack.enter_context(running(command, env=environment, cwd=root, stdout=log, stderr=log))
        wait_for(lambda: agent.poll() is not None or reports(), "a first report", 120)
        if agent.poll() is not None:
            raise RuntimeError(f"the agent has ended:\n{Path(log.name).read_text()}")
        yield agent.pid, reports


def cost(case: Case, seconds: float) -> Iterator[Figure]:
    with reporting_agent(case, INTERVAL_SECONDS) as (pid, reports):
        time.sleep(INTERVAL_SECONDS / 2)  # so that the measurement starts and ends between readings
        before = reports()
        used = usage.watch({"agent": pid}, seconds)
        note = f"{reports() - before} reports; {len(psutil.pids())} processes on the host"
        yield Figure(f"{case.name}: CPU", 100 * used.cores(), "% of a core", ("under", GOAL_PERCENT), note)
        alone, rss = usage.unshared_mb(pid), used.peak_rss_mb["agent"]
        note = f"{alone:.1f} if no other program shared its libraries; RSS {rss:.1f}"
        yield Figure(f"{case.name}: PSS", used.pss_mb["agent"][-1][1], "MB", ("under", GOAL_MB), note)


def soak(case: Case, seconds: float) -> Iterator[Figure]:
    """Measure memory growth at a hundred times the usual report rate, so that minutes stand for hours."""
    with reporting_agent(case, SOAK_INTERVAL_SECONDS) as (pid, reports):
        sizes = []
        for _ in range(50):
            time.sleep(seconds / 50)
            sizes.append((reports() * INTERVAL_SECONDS / 3600, usage.unshared_mb(pid)))
    hours, megabytes = zip(*sizes[25:], strict=True)  # its first half fills caches
    growth = statistics.linear_regression(hours, megabytes).slope
    note = f"from {megabytes[0]:.2f} to {megabytes[-1]:.2f} MB, in the later half of {hours[-1]:.1f} hours' reports"
    yield Figure(f"{case.name}: memory growth in a soak", growth, "MB/hour", ("under", FLAT_MB_AN_HOUR), note)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--celery", action="store_true", help="publish to Redis, not over HTTP")
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--processes", type=int, default=0, help="idle processes to add to the host")
    parser.add_argument("--no-bytecode", action="store_true", help="compile every module at start, as a first run does")
    parser.add_argument("--soak", action="store_true", help="report ten times a second, and see whether memory grows")
    options = parser.parse_args()
    case = Case(options.celery, options.processes, options.no_bytecode)
    for figure in (soak if options.soak else cost)(case, options.seconds):
        print(figure.as_text())


if __name__ == "__main__":
    main()
