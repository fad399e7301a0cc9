"""Tells the crash of a runner from the unloading of its model.

Ollama and llama.cpp's router hold each model in a child process, a runner, which they start and stop at will. So a
runner that is gone has crashed only if the kernel, the server or the log says so.
"""

import contextlib
import http.client
import json
from collections.abc import Callable
from typing import NamedTuple

from gpulse.agent.engines.launch import TrackedLaunch
from gpulse.agent.engines.served_version import get_from
from gpulse.agent.logs.runner_crashes import LoggedCrash
from gpulse.agent.process_table import ProcessTable
from gpulse.agent.procfs import Process, Zombie
from gpulse.diagnosis.launch.llama import read_llama_launch
from gpulse.diagnosis.logs.digest import MAX_CHARACTERS, LogDigest
from gpulse.protocol.report import MAX_LOG_LINES, Engine, EngineExitEvent, RunnerCrash

ENGINES_WITH_RUNNERS = ("ollama", "llama.cpp")
_REQUEST_SECONDS = 0.5
_COMPARISONS = 3
# What the server shows this soon after a crash was reported is that same crash.
_SAME_CRASH_SECONDS = 60


class _Listed(NamedTuple):
    name: str
    expires_at: str | None = None  # Ollama's, which tells one load of a model from the next


class RunnerWatcher:
    """Watches one launch's runners from scan to scan."""

    def __init__(self, table: ProcessTable, since: float) -> None:
        self._table = table
        self._since = since  # an earlier crash in the log is from before the agent watched, and may have been reported
        self._reported_at = float("-inf")
        self._runners: dict[int, Process] = {}
        self._lost_models: set[str] = set()  # of the runners that were lost in the last few scans
        self._last_lost: int | None = None
        self._has_seen_loss = False  # whether a scan saw the lost runner alive
        self._comparisons_left = 0
        # What was loaded and running at the previous scan, if Ollama then listed more models than it had runners.
        self._mismatch: tuple[frozenset[str], set[int]] | None = None
        self._zombie_scans: dict[Zombie, int] = {}
        # What the server listed when it was last asked with no crash in question. None if it must be asked again.
        self._known: frozenset[_Listed] | None = None
        self._tries_left = _COMPARISONS  # to read that list, which may need a key

    def crashes(
        self, launch: TrackedLaunch, logged: Callable[[bool], list[LoggedCrash]], now: float
    ) -> list[EngineExitEvent]:
        """Return an event for each new crash. `logged` is `RunnerLog.take_crashes` for the launch's log."""
        engine, earlier = launch.engine, self._runners
        living = (self._table.processes[pid] for pid in launch.living)
        self._runners = {process.pid: process for process in living if process.parent == engine.pid}
        lost = earlier.keys() - self._runners.keys()
        self._has_seen_loss = bool(lost or (self._has_seen_loss and self._comparisons_left))
        self._lost_models = (self._lost_models if self._comparisons_left else set()).union(
            *(read_llama_launch("llama.cpp", earlier[pid].arguments, {}).served_names for pid in lost)
        )
        if launch.lost_child and any(scans >= 2 for scans in self._zombie_scans.values()):
            self._known = None  # the router may only now have noticed a crash that was reported
        if lost or (launch.lost_child and not self._comparisons_left):
            self._last_lost, self._comparisons_left = min(lost) if len(lost) == 1 else None, _COMPARISONS
        evidence = launch.exit_event(None, [], now)
        zombie = self._lasting_zombie(engine.pid) if engine.kind == "llama.cpp" else None
        is_confirmed = self._server_shows_crash(engine) or zombie is not None
        is_confirmed = is_confirmed and now - self._reported_at > _SAME_CRASH_SECONDS
        is_known = bool(is_confirmed or evidence.kernel_lines or evidence.cgroup_oom_kills)
        crashes = [crash for crash in logged(is_known) if crash.at >= self._since]
        if not (crashes or is_known):
            return []
        pid = zombie.pid if zombie else self._last_lost if (lost or is_confirmed) and len(crashes) <= 1 else None
        details = {
            "runner": RunnerCrash(
                pid=pid, is_unnoticed=zombie is not None or (is_confirmed and engine.kind == "ollama")
            ),
            "exit_code": zombie.exit_code if zombie else None,
        }
        self._reported_at, self._comparisons_left, self._known = now, 0, None
        launch.forget_kills()  # or they would also explain the server's own exit
        # A zombie's event has the same id after a restart of the agent, which finds the zombie again.
        key = f"{zombie.pid}-{zombie.start_ticks}" if zombie else f"{now:.3f}"
        return [
            evidence.model_copy(update={"id": f"exit:{engine.id}:{key}-{number}", **details, **_read(crash)})
            for number, crash in enumerate(crashes or [LoggedCrash(now, [], None)])
        ]

    def _lasting_zombie(self, server_pid: int) -> Zombie | None:
        """Return a child that is a zombie for the second scan in a row.

        The router often fails to collect the status of a runner that it did not stop. A server that is a container's
        pid 1 also inherits other programs' zombies, which do not count.
        """
        program = self._table.processes[server_pid].command
        zombies = [zombie for zombie in self._table.zombies_of(server_pid) if zombie.command == program]
        self._zombie_scans = {zombie: self._zombie_scans.get(zombie, 0) + 1 for zombie in zombies}
        return next((zombie for zombie, scans in self._zombie_scans.items() if scans == 2), None)

    def _server_shows_crash(self, engine: Engine) -> bool:
        """Ask the server about its models, in the few scans after it has lost a runner.

        The router marks the model as failed. Ollama goes on listing it as loaded, which counts in a second scan. If no
        scan saw the runner alive, only a listing that is new counts, since an old one is of an earlier crash.
        """
        earlier, self._mismatch = self._mismatch, None
        # A llama-server that was started with a model is no router, and has no list to learn.
        must_learn = self._known is None and self._tries_left > 0 and (engine.kind == "ollama" or not engine.model)
        if not (engine.routes and (self._comparisons_left or must_learn)):
            return False
        is_comparing, self._comparisons_left = self._comparisons_left > 0, max(0, self._comparisons_left - 1)
        listed = _listed_models(engine)
        self._tries_left = self._tries_left - 1 if listed is None else _COMPARISONS
        if listed is None:
            return False
        new = listed - self._known if self._known is not None else frozenset()
        if self._known is None or not self._comparisons_left:
            self._known = listed
        names = frozenset(model.name for model in listed)
        if not is_comparing:
            return False
        if engine.kind != "ollama":
            return bool(new) or not names.isdisjoint(self._lost_models)
        if len(names) > len(self._runners) and (new or self._has_seen_loss):
            self._mismatch = (names, set(self._runners))
        return earlier is not None and earlier == self._mismatch


def _listed_models(engine: Engine) -> frozenset[_Listed] | None:
    """Return Ollama's loaded models, or the router's failed ones, or None if the list is unreadable. It loads none."""
    malformed = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
    with contextlib.suppress(OSError, http.client.HTTPException, *malformed):
        if engine.kind == "ollama":
            models = json.loads(get_from(engine, "/api/ps", _REQUEST_SECONDS)[1])["models"]
            return frozenset(_Listed(model["name"], model.get("expires_at")) for model in models)
        models = json.loads(get_from(engine, "/models", _REQUEST_SECONDS)[1])["data"]
        return frozenset(_Listed(model["id"]) for model in models if model["status"].get("failed"))
    return None


def _read(crash: LoggedCrash) -> dict[str, object]:
    digest = LogDigest(MAX_LOG_LINES)
    for line in crash.lines:
        digest.add(line)
    return {"log_lines": digest.lines(MAX_LOG_LINES, MAX_CHARACTERS), "was_ready": crash.was_loaded}
