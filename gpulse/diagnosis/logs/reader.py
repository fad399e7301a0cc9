"""Follows a log from top to bottom, keeping only what the judge will need."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, partial

from gpulse.diagnosis.causes import CAUSES
from gpulse.diagnosis.causes.base import Cause, Certainty, LaunchStage, Signature
from gpulse.diagnosis.logs import context
from gpulse.diagnosis.logs.patterns import PatternSet, Values, pattern
from gpulse.diagnosis.logs.scan import PatternMatch, scan
from gpulse.diagnosis.logs.timeline import LAUNCH_MARKERS, NEARLY_READY, PHASE_MARKERS, PhaseMarker, TimelineBuilder

_NEAR = 350
_FIGURES_BEFORE, _FIGURES_AFTER = 300, 900
_MAX_HOLDERS = 8
_REFUSED_REQUEST = "maximum <context|model|allowed> length"
_EXCEPTION = re.compile(r"(?:[a-z_][\w]{0,40}\.){0,6}[A-Z]\w{0,60}(?:Error|Exception)\b(?::|$)|Error: ")
_NVIDIA_SMI_PROCESS = re.compile(r"\| +\d+ +(?:\S+ +\S+ +)?\d+ +(?:C|G|C\+G) +\S.{0,80} \d+MiB +\|")


@dataclass
class SignatureMatch:
    """The first occurrence of one sign that still stands."""

    cause: Cause
    sign: Signature
    proof: Certainty
    position: int
    launch: int
    quote: str
    message: str  # its line without the prefix, which is the same on every rank
    values: Values
    facts: Values
    times: int = 1
    has_failed: bool = False  # the engine failed before it next showed progress
    progress_since: int = 0

    @property
    def counts(self) -> bool:
        return self.has_failed or (self.proof > Certainty.IF_ENGINE_FAILS and self.times >= self.sign.times)


@dataclass
class LogScanner:
    is_one_launch: bool = False
    stage: LaunchStage = LaunchStage.UNKNOWN
    timeline: TimelineBuilder = field(default_factory=TimelineBuilder)
    sightings: dict[tuple[str, str], SignatureMatch] = field(default_factory=dict)
    outlived: dict[str, str] = field(default_factory=dict)  # cause -> a line that the engine went on after
    launch_facts: Values = field(default_factory=dict)
    system_values: Values = field(default_factory=dict)
    clues: set[str] = field(default_factory=set)  # engines and forms
    holders: list[str] = field(default_factory=list)
    launches: int = 0
    first_error: str | None = None
    death: str | None = None
    restarting: str | None = None
    killed: str | None = None
    is_empty: bool = True
    started_after_failure: bool = False
    _position: int = 0

    def read(self, blocks: Iterable[list[str]]) -> None:
        patterns, handlers = _patterns_and_handlers()
        for hit in scan(map(self._note_block, blocks), patterns):
            self._position += 1
            handlers[hit.index](self, hit)

    def _note_block(self, lines: list[str]) -> list[str]:
        self.is_empty &= not lines
        heads = "\n".join(line[:80] for line in lines[:200] + lines[-200:])
        self.clues.update(clue for text, clue in context.PREFIX_MARKERS.items() if text in heads)
        return lines

    def _on_sign(self, hit: PatternMatch, cause: Cause, sign: Signature) -> None:
        earlier = self.sightings.get((cause.code, sign.notation))
        if earlier and earlier.message.startswith("raise ") and not hit.message.startswith("raise "):
            earlier = None  # a traceback's source line gives way to the error itself
        if (earlier and earlier.counts and earlier.proof == sign.proof) or not self._holds(sign, hit):
            return
        proof = Certainty.IF_ENGINE_FAILS if hit.is_warning and not cause.applies_to_warnings else sign.proof
        if earlier and earlier.proof >= proof:
            earlier.times += 1
            return
        values: Values = {}
        for notation in reversed(cause.figures):
            if found := hit.nearby(notation, _FIGURES_BEFORE, _FIGURES_AFTER):
                values |= found.values
        self.sightings[cause.code, sign.notation] = SignatureMatch(
            cause,
            sign,
            proof,
            self._position,
            self.launches,
            hit.quote(),
            hit.message,
            values | hit.values,
            dict(self.launch_facts),
        )

    def _holds(self, sign: Signature, hit: PatternMatch) -> bool:
        def any_near(notations: Iterable[str]) -> bool:
            return any(hit.nearby(notation, _NEAR, _NEAR) for notation in notations)

        if hit.is_noise or (sign.near and not any_near(sign.near)) or any_near(sign.unless):
            return False
        return sign.when is None or sign.when(hit, self.stage)

    def _on_progress(self, hit: PatternMatch) -> None:
        if hit.values.get("rate") == 0 or self.timeline.has_failed:
            return
        self.stage = LaunchStage.SERVING
        self._outlive()

    def _outlive(self) -> None:
        self.first_error = self.first_error if self.death else None
        for key, sighting in list(self.sightings.items()):
            sighting.progress_since += 1
            # A certain error stands in a pasted log, which may join several runs. Within one launch, going on for
            # a while does show that it was survived. One line more may be written while the engine goes down.
            if sighting.proof < Certainty.LIKELY or (self.is_one_launch and sighting.progress_since > 1):
                self.outlived.setdefault(sighting.cause.code, self.sightings.pop(key).quote)

    def _on_mark(self, hit: PatternMatch, mark: PhaseMarker) -> None:
        if self.timeline.has_failed and mark.phase == "ready":
            self._on_launch(hit)
        self.timeline.add(mark, hit)
        if mark.phase == "ready":
            self.stage = LaunchStage.SERVING
            self.started_after_failure = self.death is not None
        elif not self.timeline.has_failed:
            is_loading = mark.phase == "download" or (mark.phase == "weights" and not mark.ends)
            self.stage = LaunchStage.WEIGHTS if is_loading else LaunchStage.WARM_UP
        if mark.ends and mark.phase != "download" and not self.timeline.has_failed:
            self._outlive()

    def _on_launch(self, hit: PatternMatch) -> None:
        # A launch announces itself in several lines.
        if self.timeline.current or self.timeline.has_failed or not self.launches:
            self.launches += 1
            self.timeline, self.launch_facts, self.stage = TimelineBuilder(), {}, LaunchStage.WEIGHTS
            self.started_after_failure = False
        self.timeline.note_time(hit)

    def _on_end(self, hit: PatternMatch, cause: Cause) -> None:
        for key in [key for key in self.sightings if key[0] == cause.code]:
            self.outlived.setdefault(cause.code, self.sightings.pop(key).quote)

    def _on_time(self, hit: PatternMatch) -> None:
        self.timeline.note_time(hit)

    def _on_death(self, hit: PatternMatch) -> None:
        if not (hit.is_noise or hit.is_warning):
            self.death = self.death or hit.quote()
            if hit.has_in_line("runner process has terminated: ") and not hit.has_in_line(context.BARE_DEATH):
                self.first_error = self.first_error or hit.quote()
            self.timeline.has_failed, self.started_after_failure = True, False
            self._note_failure()

    def _on_exception(self, hit: PatternMatch) -> None:
        is_traceback = hit.message.startswith("Traceback")
        if not (is_traceback or _EXCEPTION.match(hit.message)) or hit.is_noise or hit.is_warning:
            return
        if self.first_error is None and not is_traceback and "CancelledError" not in hit.line:
            says_nothing = any(map(hit.has_in_line, (*context.FAILED_TO_START, *context.DIED, _REFUSED_REQUEST)))
            self.first_error = None if says_nothing else hit.quote()
        if self.stage != LaunchStage.SERVING:  # a server that is up survives a request's exception
            self._note_failure()

    def _note_failure(self) -> None:
        for sighting in self.sightings.values():
            sighting.has_failed = True

    def _on_restarting(self, hit: PatternMatch) -> None:
        self.restarting = self.restarting or hit.quote()
        self._note_failure()

    def _on_killed(self, hit: PatternMatch) -> None:
        self.killed = self.killed or hit.quote()

    def _on_holder(self, hit: PatternMatch) -> None:
        if len(self.holders) < _MAX_HOLDERS and _NVIDIA_SMI_PROCESS.search(hit.line):
            self.holders.append(hit.quote())

    def _on_clue(self, hit: PatternMatch, clue: str) -> None:
        self.clues.add(clue)

    def _on_launch_fact(self, hit: PatternMatch) -> None:
        self.launch_facts |= hit.values

    def _on_standing_fact(self, hit: PatternMatch) -> None:
        self.system_values |= hit.values


Handler = Callable[[LogScanner, PatternMatch], None]


@cache
def _patterns_and_handlers() -> tuple[PatternSet, list[Handler]]:
    plain: list[tuple[Iterable[str], Handler]] = [
        (LAUNCH_MARKERS, LogScanner._on_launch),
        (NEARLY_READY, LogScanner._on_time),
        (context.LAUNCH_VALUES, LogScanner._on_launch_fact),
        (context.SYSTEM_VALUES, LogScanner._on_standing_fact),
        (context.PROGRESS, LogScanner._on_progress),
        ([*context.FAILED_TO_START, *context.DIED], LogScanner._on_death),
        (context.RESTARTING, LogScanner._on_restarting),
        (context.KILLED, LogScanner._on_killed),
        (["Error:", "Exception:", "AssertionError", "Traceback (most recent call last)"], LogScanner._on_exception),
        (["MiB |"], LogScanner._on_holder),
    ]
    for clue, notations in (*context.ENGINES.items(), *context.CONFIG_FORMATS.items()):
        plain.append((notations, partial(LogScanner._on_clue, clue=clue)))
    plain += [([mark.notation], partial(LogScanner._on_mark, mark=mark)) for mark in PHASE_MARKERS]
    for cause in CAUSES.values():
        plain.append((cause.ended_by, partial(LogScanner._on_end, cause=cause)))
        signs = [Signature(sign) if isinstance(sign, str) else sign for sign in cause.signs]
        plain += [([sign.notation], partial(LogScanner._on_sign, cause=cause, sign=sign)) for sign in signs]
    pairs = [(pattern(notation), handler) for notations, handler in plain for notation in notations]
    return PatternSet([member for member, _ in pairs]), [handler for _, handler in pairs]
