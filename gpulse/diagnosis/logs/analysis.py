"""Turns a log into findings, with the root cause first."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

from pydantic import BaseModel

from gpulse.common.redaction import mask_text
from gpulse.diagnosis.causes import CAUSES, unexplained
from gpulse.diagnosis.causes.base import Cause, CauseContext, CausePriority, Certainty, LaunchStage
from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.logs import context
from gpulse.diagnosis.logs.decoding import LogError, decode
from gpulse.diagnosis.logs.lines import blocks, without_prefixes
from gpulse.diagnosis.logs.patterns import Values, pattern, squeeze
from gpulse.diagnosis.logs.reader import LogScanner, SignatureMatch
from gpulse.diagnosis.logs.timeline import StartupTimeline

_MAX_QUOTES = 4
_NON_FATAL_CAUSES = ("prompt-too-long", "slow-start", "engine-hang")
_GPU_OCCUPANCY_CAUSES = ("startup-free-memory", "oom-loading-weights", "oom-warmup", "oom-runtime")
Confidence = Literal["high", "medium", "low"]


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
    lines: Sequence[str], stage: LaunchStage, known: Values, form: ConfigFormat | None = None
) -> Diagnosis:
    """Diagnose the last lines of a single launch, given the stage that it had reached and its `known` settings."""
    scanner = LogScanner(is_one_launch=True, stage=stage, launch_values=dict(known), system_values=dict(known))
    scanner.read(blocks(["\n".join(lines)]))
    return _LogAnalyzer(scanner, form).diagnosis()


def _hinted_by(error: str) -> Cause | None:
    """Return the first cause whose `hints` keywords occur in an error that matched no signature."""
    text = squeeze(without_prefixes(error))
    return next((cause for cause in CAUSES.values() if any(pattern(hint).search(text) for hint in cause.hints)), None)


class _LogAnalyzer:
    """Decides which of a scanned log's matches are root causes, and writes the findings."""

    def __init__(self, scanner: LogScanner, form: ConfigFormat | None) -> None:
        self._scanner = scanner
        self._engine = next((engine for engine in context.ENGINES if engine in scanner.detected), None)
        self._form = form or next(
            (form for form in context.CONFIG_FORMATS if form in scanner.detected), ConfigFormat.FLAGS
        )
        self._notes: list[str] = []

    def diagnosis(self) -> Diagnosis:
        findings = [self._finding(group) for group in self._root_causes()]
        timeline = self._scanner.timeline
        # A request that was refused does not explain why the engine died later.
        if all(CAUSES[finding.cause].priority == CausePriority.REQUEST for finding in findings):
            findings = self._unexplained(is_alone=not findings) + findings
        timeline.has_failed |= any(finding.cause not in _NON_FATAL_CAUSES for finding in findings)
        self._add_notes(findings)
        return Diagnosis(
            findings=findings, notes=self._notes, timeline=timeline.build(), engine=self._engine, form=self._form
        )

    def _root_causes(self) -> list[list[SignatureMatch]]:
        groups = self._matches_by_cause()
        # The earliest error is the root cause, unless it is a known symptom of another cause in the log.
        ordered = sorted(groups, key=lambda code: (CAUSES[code].priority, groups[code][0].position))
        consequences = {other for code in ordered for other in CAUSES[code].symptoms}
        # Each layer of the engine's code reports a failed allocation again, and only the first report reveals the
        # launch stage. So the later reports count as consequences.
        gpu_memory_causes = [code for code in ordered if CAUSES[code].memory == "gpu"]
        for earlier, later in itertools.pairwise(gpu_memory_causes):
            if later.startswith("oom-") and groups[earlier][0].launch == groups[later][0].launch:
                consequences.add(later)
        roots = [code for code in ordered if code not in consequences] or ordered[:1]
        self._notes += [f"A consequence, not a cause: {groups[code][0].quote}" for code in ordered if code not in roots]
        return [groups[code] for code in roots]

    def _matches_by_cause(self) -> dict[str, list[SignatureMatch]]:
        """Return the matches that count, in log order, by cause.

        An uncertain match is dropped if the log also has a more certain match or an explicit error.
        """
        scanner = self._scanner
        was_survived = scanner.is_one_launch and scanner.death is None
        candidates = [
            match for match in scanner.matches.values() if match.counts and not (was_survived and match.progress_since)
        ]
        max_certainty = max(
            (match.certainty for match in candidates if match.cause.priority != CausePriority.REQUEST),
            default=Certainty.IF_ENGINE_FAILS,
        )
        min_certainty = max(
            min(max_certainty, Certainty.LIKELY),
            Certainty.UNLESS_ENGINE_CONTINUES if scanner.first_error else Certainty.IF_ENGINE_FAILS,
        )
        groups = defaultdict(list)
        for match in sorted(scanner.matches.values(), key=lambda match: match.position):
            if match in candidates and match.certainty >= min_certainty:
                groups[match.cause.code].append(match)
            elif not any(other.message == match.message and other.certainty >= min_certainty for other in candidates):
                scanner.survived.setdefault(match.cause.code, match.quote)
        return groups

    def _finding(self, matches: list[SignatureMatch]) -> LogFinding:
        cause, best = matches[0].cause, max(matches, key=lambda match: match.certainty)
        found: Values = {}
        for match in reversed(matches):
            found |= match.values
        found |= cause.derive(found) if cause.derive else {}
        known = self._scanner.system_values | best.launch_values
        figures = {name: known[name] for name in cause.launch_values if name in known} | found
        by_line: dict[str, str] = {}
        for match in matches:
            by_line.setdefault(match.message, match.quote)
        quotes = list(by_line.values())[:_MAX_QUOTES]
        if cause.code in _GPU_OCCUPANCY_CAUSES:
            quotes += self._scanner.holders
        confidence: Confidence = (
            "high" if best.certainty == Certainty.CERTAIN else "medium" if best.certainty == Certainty.LIKELY else "low"
        )
        case = CauseContext(known | found, self._engine, [match.signature.notation for match in matches])
        return self._write_finding(cause, case, confidence, quotes, figures)

    def _write_finding(
        self, cause: Cause, case: CauseContext, confidence: Confidence, quotes: list[str], figures: Values
    ) -> LogFinding:
        advice = cause.advice(case) if callable(cause.advice) else cause.advice
        detail = cause.detail(case) if cause.detail else None
        shown = {name: value for name, value in {**figures, **advice.figures}.items() if not name.startswith("_")}
        return LogFinding(
            cause=cause.code,
            confidence=confidence,
            summary=f"{cause.summary} {mask_text(detail)}" if detail else cause.summary,
            evidence=quotes,
            fix=advice.fix(self._form, self._engine),
            figures=shown,
            changes={form: change for form in ConfigFormat if (change := advice.change(form, self._engine))},
        )

    def _unexplained(self, *, is_alone: bool) -> list[LogFinding]:
        scanner = self._scanner
        ending = scanner.death or scanner.restarting or scanner.killed
        # A serving engine survives a request's error, so guess from keywords only if it died or never started.
        if (ending or scanner.stage != LaunchStage.SERVING) and (hinted := _hinted_by(scanner.first_error or "")):
            case = CauseContext(scanner.system_values, self._engine, [])
            return [self._write_finding(hinted, case, "low", [scanner.first_error or ""], {})]
        if ending is None:
            if scanner.first_error and is_alone:
                self._notes.append(
                    f"An error that gpulse does not know, with no sign that the engine died: {scanner.first_error}"
                )
            return []
        case = CauseContext({} if scanner.death or scanner.killed else {"_where": "pod"}, self._engine, [])
        if scanner.first_error:
            return [
                self._write_finding(
                    CAUSES[unexplained.UNKNOWN], case, "low", list(dict.fromkeys([scanner.first_error, ending])), {}
                )
            ]
        return [self._write_finding(CAUSES[unexplained.TRUNCATED], case, "medium", [ending], {})]

    def _add_notes(self, findings: list[LogFinding]) -> None:
        scanner, causes = self._scanner, {finding.cause for finding in findings}
        if scanner.restarting:
            self._notes.append("The container is in a crash loop: Kubernetes keeps restarting it, ever more slowly.")
        if scanner.killed and "host-oom-kill" not in causes:
            self._notes.append(
                "Exit code 137, or -9, says only that the process was killed. "
                "A failed probe does that too, not only an OOM."
            )
        if scanner.launches > 1:
            self._notes.append(f"The log holds {scanner.launches} launches. The timeline shows the last one.")
        if scanner.started_after_failure and findings:
            findings[0].summary += " A later start in this log succeeded."
        self._notes += [
            f"Alarming, but not a cause of failure: {quote}"
            for code, quote in scanner.survived.items()
            if code not in causes
        ]
