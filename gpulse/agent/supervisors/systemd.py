"""Tracks a systemd unit's runs from its journal, where each start has its own invocation id."""

import contextlib
import fnmatch
import itertools
import logging
import re
import threading
from collections import deque

from gpulse.agent.logs.lines import clean_line
from gpulse.agent.supervisors.journalctl import Journalctl, JournalEntry, JournalError
from gpulse.agent.supervisors.recognise import engine_of_command_line, engine_of_kind
from gpulse.agent.supervisors.runs import RunRegistry, SourceHealth, SupervisedRun
from gpulse.diagnosis.logs.startup_lines import is_ready

logger = logging.getLogger(__name__)

RETRY_SECONDS = 5
HISTORY_ENTRIES = 1000
_STARTUP_ENTRIES = 10_000
# The MESSAGE_ID of each event, from systemd's message catalogue.
_STOPPING = "de5b426a63be47a7b6ac3eaac82e2f6f"
_PROCESS_EXITED = "98e322203f7a4ed290d09fe03c09fe15"
_OUT_OF_MEMORY = ("fe6faa94e7774663a0da52717891d8ef", "d989611b15e44c9dbf31e3c81256e4ed")
_FAILED = "d9b373ed55a64feb8242e02dbe79a49c"
_SUCCEEDED = "7ad2d189f7e94e70a38c781354912448"
_STOPPED = "9d1aaa27d60140bd96365438aad20286"
_CONTAINER_CLIENTS = ("docker", "docker-compose", "podman", "conmon", "nerdctl")
_KINDS_BY_PROGRAM = {"vllm": "vllm", "sglang": "sglang", "text-generation-launcher": "tgi"}


class SystemdSource:
    def __init__(self, unit: str, registry: RunRegistry) -> None:
        self._unit = unit if re.search(r"\.(?:service|scope)$|\*$", unit) else f"{unit}.service"
        self.health = SourceHealth("systemd", f"the journal of {self._unit}")
        self._registry = registry
        self._journal = Journalctl()
        self._cursor: str | None = None
        self._finished: deque[str] = deque(maxlen=100)
        self._mid_line: set[str] = set()
        self._command_line = ("", "")  # the last command line that was parsed, and its run's id
        self._closed = threading.Event()
        self._since_ns = registry.cursor(self._unit)
        threading.Thread(target=self._watch, name="journal", daemon=True).start()

    def follow_output(self, run: SupervisedRun) -> None:
        """Do nothing, because a unit's output is always read."""

    def close(self) -> None:
        self._closed.set()
        self._journal.close()

    def _watch(self) -> None:
        while True:
            try:
                self._follow()
            except JournalError as error:
                if not self._closed.is_set():
                    self.health.note(str(error))
            except Exception as error:
                logger.debug("Could not read the journal", exc_info=True)
                self.health.note(f"its entries could not be used ({type(error).__name__})")
            if self._closed.wait(RETRY_SECONDS):
                return

    def _follow(self) -> None:
        selection = [f"--unit={self._unit}", "--boot"]
        if self._cursor is None:
            self._read_history(selection)
        if self._cursor is None:
            self.health.note("it has no entries, or the agent's user is not in the group systemd-journal")
        start = f"--after-cursor={self._cursor}" if self._cursor else f"--since=@{self._since_ns // 10**9}"
        for entry in self._journal.read([*selection, start, "--lines=all"], follow=True):
            if not self.health.status.readable:
                self.health.note(None)
            self._apply(entry)

    def _read_history(self, selection: list[str]) -> None:
        history = list(self._journal.read([*selection, f"--lines={HISTORY_ENTRIES}"]))
        newest = {entry.unit: entry.invocation for entry in history}
        for invocation in newest.values() if len(history) >= HISTORY_ENTRIES // 2 else ():
            self._read_startup(invocation, before_ns=history[0].at_ns)
        for entry in history:
            self._apply(entry)
        if history:
            self.health.note(None)

    def _read_startup(self, invocation: str, before_ns: int) -> None:
        with contextlib.closing(self._journal.read([f"_SYSTEMD_INVOCATION_ID={invocation}"])) as entries:
            for entry in itertools.islice(entries, _STARTUP_ENTRIES):
                if entry.at_ns >= before_ns:
                    return
                self._apply(entry)
                if is_ready(entry.fields.get("MESSAGE", "")):
                    return

    def _apply(self, entry: JournalEntry) -> None:
        self._cursor = entry.cursor
        if not fnmatch.fnmatchcase(entry.unit, self._unit):
            return
        with self._registry.lock:
            run, at = self._run_of(entry), entry.at_ns / 1e9
            if run and entry.is_from_systemd:
                self._note_message(run, entry, at)
            elif run:
                self._note_line(run, entry, at)

    def _run_of(self, entry: JournalEntry) -> SupervisedRun | None:
        run_id, at = f"systemd-{entry.invocation}", entry.at_ns / 1e9
        if run_id not in self._registry.runs and run_id not in self._finished:
            run = SupervisedRun(id=run_id, supervisor="systemd", owner=entry.unit, name=entry.unit[:200], started_at=at)
            for other in self._registry.of(entry.unit):
                if other.ended_at is None and other.started_at <= at:
                    self._end(other, at)
            self._registry.runs[run_id] = run
        return self._registry.runs.get(run_id)

    def _note_message(self, run: SupervisedRun, entry: JournalEntry, at: float) -> None:
        message, fields = entry.fields.get("MESSAGE_ID"), entry.fields
        if run.ended_at is not None:  # an automatic restart logs "Stopped" too, after the end
            return
        if message == _STOPPING and run.exit_code is None:
            run.stop_asked_at = at
        elif message in _OUT_OF_MEMORY and at not in run.oom_times:
            run.note_oom(at)
        elif message == _PROCESS_EXITED and fields.get("COMMAND", "ExecStart") == "ExecStart":
            if (status := entry.number("EXIT_STATUS")) is not None:
                run.exit_code = status if fields.get("EXIT_CODE") == "exited" else 128 + status
        elif message in (_FAILED, _SUCCEEDED, _STOPPED):
            if fields.get("UNIT_RESULT") == "oom-kill" and not run.fatal_ooms(at):
                run.note_oom(at)
            run.saw_end = True
            self._end(run, at)

    def _end(self, run: SupervisedRun, at: float) -> None:
        run.ended_at = at
        self._finished.append(run.id)
        if at <= self._since_ns / 1e9 and not run.is_listed:
            run.is_claimed = True  # the run ended before the agent first started, or its exit was already reported
        self._registry.advance(self._unit, round(at * 1e9) + 1000)

    def _note_line(self, run: SupervisedRun, entry: JournalEntry, at: float) -> None:
        fields = entry.fields
        # The journal splits a long line into several entries. Only the first is kept, because the filter that removes
        # users' prompts needs the start of a line to recognise one.
        stream = fields.get("_STREAM_ID", "")
        is_continuation = stream in self._mid_line
        self._mid_line.discard(stream)
        if fields.get("_LINE_BREAK") == "line-max":
            self._mid_line.add(stream)
        if not is_continuation and (line := clean_line(fields.get("MESSAGE", "").partition("\n")[0])):
            run.output.add(line, at)
        run.is_relay = run.is_relay or fields.get("_COMM") in _CONTAINER_CLIENTS
        if not (run.engine and run.engine.flags_complete):
            self._recognise(run, entry)

    def _recognise(self, run: SupervisedRun, entry: JournalEntry) -> None:
        command_line = entry.fields.get("_CMDLINE", "")
        engine, run.pid = None, run.pid if run.engine else entry.number("_PID")
        if (command_line, run.id) != self._command_line:
            self._command_line = (command_line, run.id)
            engine = engine_of_command_line(run, command_line)
        kind = run.output.kind or _KINDS_BY_PROGRAM.get(entry.fields.get("SYSLOG_IDENTIFIER", ""))
        run.engine = engine or run.engine or (engine_of_kind(run, kind) if kind else None)
