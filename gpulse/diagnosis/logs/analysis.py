"""From a log to its findings, the root cause first."""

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
    """Raises LogError for input that is empty, too large or not text. `form` is detected unless given."""
    reader = LogScanner()
    reader.read(blocks(decode(pieces)))
    if reader.is_empty:
        raise LogError("the log is empty; if it came through a pipe, the engine may write to standard error: add 2>&1")
    return _LogAnalyzer(reader, form).diagnosis()


def diagnose_launch(
    lines: Sequence[str], stage: LaunchStage, known: Values, form: ConfigFormat | None = None
) -> Diagnosis:
    """For the last lines of a launch that we know more of than they say: how far it had got, and its settings."""
    reader = LogScanner(is_one_launch=True, stage=stage, launch_facts=dict(known), system_values=dict(known))
    reader.read(blocks(["\n".join(lines)]))
    return _LogAnalyzer(reader, form).diagnosis()


def _hinted_by(error: str) -> Cause | None:
    text = squeeze(without_prefixes(error))
    return next((cause for cause in CAUSES.values() if any(pattern(hint).search(text) for hint in cause.hints)), None)


class _LogAnalyzer:
    def __init__(self, reader: LogScanner, form: ConfigFormat | None) -> None:
        self._reader = reader
        self._engine = next((engine for engine in context.ENGINES if engine in reader.clues), None)
        self._form = form or next((form for form in context.CONFIG_FORMATS if form in reader.clues), ConfigFormat.FLAGS)
        self._notes: list[str] = []

    def diagnosis(self) -> Diagnosis:
        findings = [self._finding(group) for group in self._root_causes()]
        timeline = self._reader.timeline
        # A request that was refused does not explain why the engine died later.
        if all(CAUSES[finding.cause].rank == CausePriority.REQUEST for finding in findings):
            findings = self._unexplained(is_alone=not findings) + findings
        timeline.has_failed |= any(finding.cause not in _NON_FATAL_CAUSES for finding in findings)
        self._remark(findings)
        return Diagnosis(
            findings=findings, notes=self._notes, timeline=timeline.build(), engine=self._engine, form=self._form
        )

    def _root_causes(self) -> list[list[SignatureMatch]]:
        groups = self._standing()
        # The earliest error is the root, unless it is of a kind that follows from another which is here too.
        ordered = sorted(groups, key=lambda code: (CAUSES[code].rank, groups[code][0].position))
        consequences = {other for code in ordered for other in CAUSES[code].explains}
        # One failed allocation is reported again by each layer above it, and those cannot tell the phase.
        on_the_card = [code for code in ordered if CAUSES[code].memory == "gpu"]
        for earlier, later in itertools.pairwise(on_the_card):
            if later.startswith("oom-") and groups[earlier][0].launch == groups[later][0].launch:
                consequences.add(later)
        roots = [code for code in ordered if code not in consequences] or ordered[:1]
        self._notes += [f"A consequence, not a cause: {groups[code][0].quote}" for code in ordered if code not in roots]
        return [groups[code] for code in roots]

    def _standing(self) -> dict[str, list[SignatureMatch]]:
        """The sightings of each cause, in order. A doubtful sign is no rival to a surer one, or to a plain error."""
        reader = self._reader
        was_survived = reader.is_one_launch and reader.death is None
        counting = [s for s in reader.sightings.values() if s.counts and not (was_survived and s.progress_since)]
        surest = max(
            (s.proof for s in counting if s.cause.rank != CausePriority.REQUEST), default=Certainty.IF_ENGINE_FAILS
        )
        least = max(
            min(surest, Certainty.LIKELY),
            Certainty.UNLESS_ENGINE_CONTINUES if reader.first_error else Certainty.IF_ENGINE_FAILS,
        )
        groups = defaultdict(list)
        for sighting in sorted(reader.sightings.values(), key=lambda sighting: sighting.position):
            if sighting in counting and sighting.proof >= least:
                groups[sighting.cause.code].append(sighting)
            elif not any(other.message == sighting.message and other.proof >= least for other in counting):
                reader.outlived.setdefault(sighting.cause.code, sighting.quote)
        return groups

    def _finding(self, sightings: list[SignatureMatch]) -> LogFinding:
        cause, best = sightings[0].cause, max(sightings, key=lambda sighting: sighting.proof)
        found: Values = {}
        for sighting in reversed(sightings):
            found |= sighting.values
        found |= cause.derive(found) if cause.derive else {}
        known = self._reader.system_values | best.facts
        figures = {name: known[name] for name in cause.facts if name in known} | found
        by_line: dict[str, str] = {}
        for sighting in sightings:
            by_line.setdefault(sighting.message, sighting.quote)
        quotes = list(by_line.values())[:_MAX_QUOTES]
        if cause.code in _GPU_OCCUPANCY_CAUSES:
            quotes += self._reader.holders
        confidence: Confidence = (
            "high" if best.proof == Certainty.CERTAIN else "medium" if best.proof == Certainty.LIKELY else "low"
        )
        case = CauseContext(known | found, self._engine, [sighting.sign.notation for sighting in sightings])
        return self._in_words(cause, case, confidence, quotes, figures)

    def _in_words(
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
        reader = self._reader
        ending = reader.death or reader.restarting or reader.killed
        # A server that is up outlives a request's error, whatever that sounds like.
        if (ending or reader.stage != LaunchStage.SERVING) and (hinted := _hinted_by(reader.first_error or "")):
            case = CauseContext(reader.system_values, self._engine, [])
            return [self._in_words(hinted, case, "low", [reader.first_error or ""], {})]
        if ending is None:
            if reader.first_error and is_alone:
                self._notes.append(
                    f"An error that gpulse does not know, with no sign that the engine died: {reader.first_error}"
                )
            return []
        case = CauseContext({} if reader.death or reader.killed else {"_where": "pod"}, self._engine, [])
        if reader.first_error:
            return [
                self._in_words(
                    CAUSES[unexplained.UNKNOWN], case, "low", list(dict.fromkeys([reader.first_error, ending])), {}
                )
            ]
        return [self._in_words(CAUSES[unexplained.TRUNCATED], case, "medium", [ending], {})]

    def _remark(self, findings: list[LogFinding]) -> None:
        reader, causes = self._reader, {finding.cause for finding in findings}
        if reader.restarting:
            self._notes.append("The container is in a crash loop: Kubernetes keeps restarting it, ever more slowly.")
        if reader.killed and "host-oom-kill" not in causes:
            self._notes.append(
                "Exit code 137, or -9, says only that it was killed. A failed probe does that too, not only an OOM."
            )
        if reader.launches > 1:
            self._notes.append(f"The log holds {reader.launches} launches. The timeline is of the last.")
        if reader.started_after_failure and findings:
            findings[0].summary += " A later start in this log succeeded."
        self._notes += [
            f"Alarming, but not a cause of failure: {quote}"
            for code, quote in reader.outlived.items()
            if code not in causes
        ]
