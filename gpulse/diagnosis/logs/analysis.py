"""Turns a log into findings about its last failed launch, with the root cause first."""

from collections.abc import Iterable, Sequence

from pydantic import BaseModel

from gpulse.common.redaction import mask_log_text, mask_unlabelled
from gpulse.diagnosis.causes import logged_setup
from gpulse.diagnosis.causes.base import CauseContext, LaunchStage
from gpulse.diagnosis.causes.subsystems import Classification, classify
from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.logs import context
from gpulse.diagnosis.logs.decoding import LogError, decode
from gpulse.diagnosis.logs.failure import Failure
from gpulse.diagnosis.logs.lines import blocks
from gpulse.diagnosis.logs.logged_launch import LoggedLaunch
from gpulse.diagnosis.logs.patterns import Values
from gpulse.diagnosis.logs.reader import LogScanner
from gpulse.diagnosis.logs.timeline import StartupTimeline
from gpulse.diagnosis.logs.verdict import Confidence, FoundCause, Judge, Verdict

_GPU_OCCUPANCY_CAUSES = ("startup-free-memory", "oom-loading-weights", "oom-warmup", "oom-runtime")


class LogFinding(BaseModel):
    cause: str
    confidence: Confidence
    summary: str
    evidence: list[str]
    fix: str
    figures: dict[str, int | float | str]
    changes: dict[ConfigFormat, str] = {}  # the same change in every form; empty where the fix is not a setting


class Diagnosis(BaseModel):
    findings: list[LogFinding]
    notes: list[str]
    timeline: StartupTimeline
    engine: str | None
    form: ConfigFormat


def diagnose(pieces: Iterable[bytes], form: ConfigFormat | None = None) -> Diagnosis:
    """Diagnose a log that is given as chunks of bytes. The format of the fix is detected unless `form` is given.

    Raise `LogError` if the input is empty, too large or not text.
    """
    scanner = LogScanner()
    scanner.read(blocks(decode(pieces)))
    if scanner.is_empty:
        raise LogError("the log is empty; if it came through a pipe, the engine may write to standard error: add 2>&1")
    return _LogAnalyzer(scanner, form).diagnosis()


def diagnose_launch(
    lines: Sequence[str], stage: LaunchStage, known: Values, form: ConfigFormat | None = None, engine: str | None = None
) -> Diagnosis:
    """Diagnose the last lines of a single launch, given the stage that it had reached and its `known` settings."""
    scanner = LogScanner(is_one_run=True, launch=LoggedLaunch(stage, dict(known)), system_values=dict(known))
    scanner.read(blocks(["\n".join(lines)]))
    return _LogAnalyzer(scanner, form, engine).diagnosis()


class _LogAnalyzer:
    """Chooses the launch to explain, and writes the findings and the notes."""

    def __init__(self, scanner: LogScanner, form: ConfigFormat | None, engine: str | None = None) -> None:
        self._scanner = scanner
        self._engine = engine or next((name for name in context.ENGINES if name in scanner.detected), None)
        self._vendor = next((vendor for vendor in logged_setup.VENDORS if vendor in scanner.detected), None)
        self._form = form or next(
            (form for form in context.CONFIG_FORMATS if form in scanner.detected), ConfigFormat.FLAGS
        )

    def diagnosis(self) -> Diagnosis:
        scanner = self._scanner
        verdicts = [self._judge(launch) for launch in (*scanner.earlier, scanner.launch)]
        earlier = [verdict for verdict in verdicts[:-1] if verdict.has_failed]
        verdict = earlier.pop() if earlier and not verdicts[-1].causes else verdicts[-1]
        # The platform's report of a crash is about the last launch, unless another launch shows why it failed.
        if not (verdict.has_failed or earlier) and (report := scanner.restarting or scanner.killed):
            verdict = self._judge(scanner.launch, report)
        findings = [self._finding(found, verdict.launch) for found in verdict.causes]
        timeline = scanner.launch.timeline
        if verdict.launch is scanner.launch:
            timeline.has_failed |= any(found.cause.is_fatal for found in verdict.causes)
        elif timeline.is_ready:
            findings[0].summary += " A later start in this log succeeded."
        notes = self._notes(verdict, earlier)
        return Diagnosis(
            findings=findings, notes=notes, timeline=timeline.build(), engine=self._engine, form=self._form
        )

    def _judge(self, launch: LoggedLaunch, report: str | None = None) -> Verdict:
        def classify_in_launch(failure: Failure) -> Classification:
            return classify(failure, self._context(self._scanner.system_values | launch.values, [], failure))

        is_last, is_one_run = launch is self._scanner.launch, self._scanner.is_one_run
        ending = launch.death or report
        return Judge(launch, classify_in_launch, ending, is_last=is_last, is_one_run=is_one_run).verdict()

    def _context(self, values: Values, notations: list[str], failure: Failure | None) -> CauseContext:
        return CauseContext(values, self._engine, notations, failure, self._vendor)

    def _finding(self, found: FoundCause, launch: LoggedLaunch) -> LogFinding:
        scanner, cause = self._scanner, found.cause
        captured: Values = {}
        for match in reversed(found.matches):
            captured |= match.values
        captured |= cause.derive(captured) if cause.derive else {}
        best = max(found.matches, key=lambda match: match.certainty, default=None)
        known = scanner.system_values | (best.launch_values if best else launch.values)
        if scanner.restarting and not (launch.death or scanner.killed):
            known["_where"] = "pod"
        case = self._context(known | captured, [match.signature.notation for match in found.matches], found.failure)
        advice, detail = cause.advise(case), cause.detail(case) if cause.detail else None
        figures = {name: known[name] for name in cause.launch_values if name in known} | captured | {**advice.figures}
        return LogFinding(
            cause=cause.code,
            confidence=found.confidence,
            summary=f"{cause.summary} {mask_log_text(detail)}" if detail else cause.summary,
            evidence=found.quotes + (scanner.holders if cause.code in _GPU_OCCUPANCY_CAUSES else []),
            fix=mask_unlabelled(advice.fix(self._form, self._engine)),
            figures={
                name: mask_log_text(value) if isinstance(value, str) else value
                for name, value in figures.items()
                if not name.startswith("_")
            },
            changes={
                form: mask_unlabelled(change) for form in ConfigFormat if (change := advice.change(form, self._engine))
            },
        )

    def _notes(self, verdict: Verdict, earlier: list[Verdict]) -> list[str]:
        scanner, causes = self._scanner, {found.cause.code for found in verdict.causes}
        notes = [f"A consequence, not a cause: {quote}" for quote in verdict.consequences]
        if scanner.restarting:
            notes.append("The container is in a crash loop: Kubernetes keeps restarting it, ever more slowly.")
        if scanner.killed and "host-oom-kill" not in causes:
            notes.append(
                "Exit code 137, or -9, says only that the process was killed. "
                "A failed probe does that too, not only an OOM."
            )
        if scanner.launch_count > 1:
            notes.append(f"The log holds {scanner.launch_count} launches. The timeline shows the last one.")
        earlier_causes = {found.cause.code: found.quotes[0] for found in (other.causes[0] for other in earlier)}
        notes += [
            f"An earlier launch failed for another reason, {code}: {quote}"
            for code, quote in earlier_causes.items()
            if code not in causes
        ]
        notes += [
            f"Alarming, but not a cause of failure: {quote}"
            for code, quote in verdict.harmless.items()
            if code not in causes
        ]
        return notes
