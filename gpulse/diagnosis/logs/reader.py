"""Scans a log from top to bottom, keeping only what `analysis` needs."""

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
_FIGURES_BEFORE = 300
_FIGURES_AFTER = 900
_MAX_HOLDERS = 8
_REFUSED_REQUEST = "maximum <context|model|allowed> length"
_EXCEPTION = re.compile(r"(?:[a-z_][\w]{0,40}\.){0,6}[A-Z]\w{0,60}(?:Error|Exception)\b(?::|$)|Error: ")
_NVIDIA_SMI_PROCESS = re.compile(r"\| +\d+ +(?:\S+ +\S+ +)?\d+ +(?:C|G|C\+G) +\S.{0,80} \d+MiB +\|")


@dataclass
class SignatureMatch:
    """The first occurrence of a signature that the engine has not yet been seen to survive."""

    cause: Cause
    signature: Signature
    certainty: Certainty
    position: int
    launch: int
    quote: str
    message: str  # the line without its prefix, and so the same on every rank
    values: Values
    launch_values: Values
    times: int = 1
    has_failed: bool = False  # the engine failed before it next showed progress
    progress_since: int = 0

    @property
    def counts(self) -> bool:
        """Return whether the match is evidence: the engine then failed, or the signature's conditions are met."""
        return self.has_failed or (self.certainty > Certainty.IF_ENGINE_FAILS and self.times >= self.signature.times)


@dataclass
class LogScanner:
    """The state of a scan. Each pattern has an `_on_*` handler, which is called for its matches in log order."""

    is_one_launch: bool = False
    stage: LaunchStage = LaunchStage.UNKNOWN
    timeline: TimelineBuilder = field(default_factory=TimelineBuilder)
    matches: dict[tuple[str, str], SignatureMatch] = field(default_factory=dict)
    survived: dict[str, str] = field(default_factory=dict)  # cause code -> a line that the engine survived
    launch_values: Values = field(default_factory=dict)
    system_values: Values = field(default_factory=dict)
    detected: set[str] = field(default_factory=set)  # the engines and configuration formats that the log mentions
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
        self.detected.update(name for text, name in context.PREFIX_MARKERS.items() if text in heads)
        return lines

    def _on_signature(self, hit: PatternMatch, cause: Cause, signature: Signature) -> None:
        earlier = self.matches.get((cause.code, signature.notation))
        if earlier and earlier.message.startswith("raise ") and not hit.message.startswith("raise "):
            earlier = None  # prefer the error itself to the `raise` line in its traceback
        is_repeat = earlier and earlier.counts and earlier.certainty == signature.certainty
        if is_repeat or not self._conditions_met(signature, hit):
            return
        certainty = (
            Certainty.IF_ENGINE_FAILS if hit.is_warning and not cause.applies_to_warnings else signature.certainty
        )
        if earlier and earlier.certainty >= certainty:
            earlier.times += 1
            return
        values: Values = {}
        for notation in reversed(cause.figures):
            if found := hit.nearby(notation, _FIGURES_BEFORE, _FIGURES_AFTER):
                values |= found.values
        self.matches[cause.code, signature.notation] = SignatureMatch(
            cause,
            signature,
            certainty,
            self._position,
            self.launches,
            hit.quote(),
            hit.message,
            values | hit.values,
            dict(self.launch_values),
        )

    def _conditions_met(self, signature: Signature, hit: PatternMatch) -> bool:
        def any_near(notations: Iterable[str]) -> bool:
            return any(hit.nearby(notation, _NEAR, _NEAR) for notation in notations)

        if hit.is_noise or (signature.near and not any_near(signature.near)) or any_near(signature.unless):
            return False
        return signature.when is None or signature.when(hit, self.stage)

    def _on_progress(self, hit: PatternMatch) -> None:
        if hit.values.get("rate") == 0 or self.timeline.has_failed:
            return
        self.stage = LaunchStage.SERVING
        self._mark_survived()

    def _mark_survived(self) -> None:
        self.first_error = self.first_error if self.death else None
        for key, match in list(self.matches.items()):
            match.progress_since += 1
            # Progress does not cancel a definite error in a pasted log, which may join several runs. Within a single
            # launch it does, but only the second progress line counts, because one may be logged while the engine shuts
            # down.
            if match.certainty < Certainty.LIKELY or (self.is_one_launch and match.progress_since > 1):
                self.survived.setdefault(match.cause.code, self.matches.pop(key).quote)

    def _on_phase_marker(self, hit: PatternMatch, marker: PhaseMarker) -> None:
        if self.timeline.has_failed and marker.phase == "ready":
            self._on_launch(hit)
        self.timeline.add(marker, hit)
        if marker.phase == "ready":
            self.stage = LaunchStage.SERVING
            self.started_after_failure = self.death is not None
        elif not self.timeline.has_failed:
            is_loading = marker.phase == "download" or (marker.phase == "weights" and not marker.ends)
            self.stage = LaunchStage.WEIGHTS if is_loading else LaunchStage.WARM_UP
        if marker.ends and marker.phase != "download" and not self.timeline.has_failed:
            self._mark_survived()

    def _on_launch(self, hit: PatternMatch) -> None:
        # One launch logs several launch markers, so count a new launch only if the current one has begun a phase or
        # failed.
        if self.timeline.current or self.timeline.has_failed or not self.launches:
            self.launches += 1
            self.timeline, self.launch_values, self.stage = TimelineBuilder(), {}, LaunchStage.WEIGHTS
            self.started_after_failure = False
        self.timeline.note_time(hit)

    def _on_end(self, hit: PatternMatch, cause: Cause) -> None:
        for key in [key for key in self.matches if key[0] == cause.code]:
            self.survived.setdefault(cause.code, self.matches.pop(key).quote)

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
            is_generic = any(map(hit.has_in_line, (*context.FAILED_TO_START, *context.DIED, _REFUSED_REQUEST)))
            self.first_error = None if is_generic else hit.quote()
        if self.stage != LaunchStage.SERVING:  # a serving engine survives a request's exception
            self._note_failure()

    def _note_failure(self) -> None:
        for match in self.matches.values():
            match.has_failed = True

    def _on_restarting(self, hit: PatternMatch) -> None:
        self.restarting = self.restarting or hit.quote()
        self._note_failure()

    def _on_killed(self, hit: PatternMatch) -> None:
        self.killed = self.killed or hit.quote()

    def _on_nvidia_smi_process(self, hit: PatternMatch) -> None:
        if len(self.holders) < _MAX_HOLDERS and _NVIDIA_SMI_PROCESS.search(hit.line):
            self.holders.append(hit.quote())

    def _on_identifier(self, hit: PatternMatch, name: str) -> None:
        self.detected.add(name)

    def _on_launch_value(self, hit: PatternMatch) -> None:
        self.launch_values |= hit.values

    def _on_system_value(self, hit: PatternMatch) -> None:
        self.system_values |= hit.values


Handler = Callable[[LogScanner, PatternMatch], None]


@cache
def _patterns_and_handlers() -> tuple[PatternSet, list[Handler]]:
    plain: list[tuple[Iterable[str], Handler]] = [
        (LAUNCH_MARKERS, LogScanner._on_launch),
        (NEARLY_READY, LogScanner._on_time),
        (context.LAUNCH_VALUES, LogScanner._on_launch_value),
        (context.SYSTEM_VALUES, LogScanner._on_system_value),
        (context.PROGRESS, LogScanner._on_progress),
        ([*context.FAILED_TO_START, *context.DIED], LogScanner._on_death),
        (context.RESTARTING, LogScanner._on_restarting),
        (context.KILLED, LogScanner._on_killed),
        (["Error:", "Exception:", "AssertionError", "Traceback (most recent call last)"], LogScanner._on_exception),
        (["MiB |"], LogScanner._on_nvidia_smi_process),
    ]
    for name, notations in (*context.ENGINES.items(), *context.CONFIG_FORMATS.items()):
        plain.append((notations, partial(LogScanner._on_identifier, name=name)))
    plain += [([marker.notation], partial(LogScanner._on_phase_marker, marker=marker)) for marker in PHASE_MARKERS]
    for cause in CAUSES.values():
        plain.append((cause.ended_by, partial(LogScanner._on_end, cause=cause)))
        signatures = [
            Signature(signature) if isinstance(signature, str) else signature for signature in cause.signatures
        ]
        plain += [
            ([signature.notation], partial(LogScanner._on_signature, cause=cause, signature=signature))
            for signature in signatures
        ]
    pairs = [(pattern(notation), handler) for notations, handler in plain for notation in notations]
    return PatternSet([member for member, _ in pairs]), [handler for _, handler in pairs]
