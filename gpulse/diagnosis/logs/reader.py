"""Follows a log from top to bottom, keeping only what the judge will need."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, partial

from gpulse.diagnosis.causes import CAUSES
from gpulse.diagnosis.causes.base import Cause, Proof, Sign, Stage
from gpulse.diagnosis.logs import context
from gpulse.diagnosis.logs.patterns import PatternSet, Values, pattern
from gpulse.diagnosis.logs.scan import Hit, scan
from gpulse.diagnosis.logs.timeline import LAUNCHES, MARKS, NEARLY_READY, Mark, TimelineBuilder

_NEAR = 350
_FIGURES_BEFORE, _FIGURES_AFTER = 300, 900
_MOST_HOLDERS = 8
_REFUSED_REQUEST = "maximum <context|model|allowed> length"
_EXCEPTION = re.compile(r"(?:[a-z_][\w]{0,40}\.){0,6}[A-Z]\w{0,60}(?:Error|Exception)\b(?::|$)|Error: ")
_NVIDIA_SMI_PROCESS = re.compile(r"\| +\d+ +(?:\S+ +\S+ +)?\d+ +(?:C|G|C\+G) +\S.{0,80} \d+MiB +\|")


@dataclass
class Sighting:
    """The first occurrence of one sign that still stands."""

    cause: Cause
    sign: Sign
    proof: Proof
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
        return self.has_failed or (self.proof > Proof.IF_IT_FAILS and self.times >= self.sign.times)


@dataclass
class Reader:
    is_one_launch: bool = False
    stage: Stage = Stage.UNKNOWN
    timeline: TimelineBuilder = field(default_factory=TimelineBuilder)
    sightings: dict[tuple[str, str], Sighting] = field(default_factory=dict)
    outlived: dict[str, str] = field(default_factory=dict)  # cause -> a line that the engine went on after
    launch_facts: Values = field(default_factory=dict)
    standing_facts: Values = field(default_factory=dict)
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
        patterns, handlers = _everything_to_look_for()
        for hit in scan(map(self._note_block, blocks), patterns):
            self._position += 1
            handlers[hit.index](self, hit)

    def _note_block(self, lines: list[str]) -> list[str]:
        self.is_empty &= not lines
        heads = "\n".join(line[:80] for line in lines[:200] + lines[-200:])
        self.clues.update(clue for text, clue in context.IN_PREFIXES.items() if text in heads)
        return lines

    def _on_sign(self, hit: Hit, cause: Cause, sign: Sign) -> None:
        earlier = self.sightings.get((cause.code, sign.notation))
        if earlier and earlier.message.startswith("raise ") and not hit.message.startswith("raise "):
            earlier = None  # a traceback's source line gives way to the error itself
        if (earlier and earlier.counts and earlier.proof == sign.proof) or not self._holds(sign, hit):
            return
        proof = Proof.IF_IT_FAILS if hit.is_warning and not cause.counts_as_a_warning else sign.proof
        if earlier and earlier.proof >= proof:
            earlier.times += 1
            return
        values: Values = {}
        for notation in reversed(cause.figures):
            if found := hit.nearby(notation, _FIGURES_BEFORE, _FIGURES_AFTER):
                values |= found.values
        self.sightings[cause.code, sign.notation] = Sighting(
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

    def _holds(self, sign: Sign, hit: Hit) -> bool:
        def any_near(notations: Iterable[str]) -> bool:
            return any(hit.nearby(notation, _NEAR, _NEAR) for notation in notations)

        if hit.is_noise or (sign.near and not any_near(sign.near)) or any_near(sign.unless):
            return False
        return sign.when is None or sign.when(hit, self.stage)

    def _on_progress(self, hit: Hit) -> None:
        if hit.values.get("rate") == 0 or self.timeline.has_failed:
            return
        self.stage = Stage.SERVING
        self._outlive()

    def _outlive(self) -> None:
        self.first_error = self.first_error if self.death else None
        for key, sighting in list(self.sightings.items()):
            sighting.progress_since += 1
            # A certain error stands in a pasted log, which may join several runs. Within one launch, going on for
            # a while does show that it was survived. One line more may be written while the engine goes down.
            if sighting.proof < Proof.LIKELY or (self.is_one_launch and sighting.progress_since > 1):
                self.outlived.setdefault(sighting.cause.code, self.sightings.pop(key).quote)

    def _on_mark(self, hit: Hit, mark: Mark) -> None:
        if self.timeline.has_failed and mark.phase == "ready":
            self._on_launch(hit)
        self.timeline.add(mark, hit)
        if mark.phase == "ready":
            self.stage = Stage.SERVING
            self.started_after_failure = self.death is not None
        elif not self.timeline.has_failed:
            is_loading = mark.phase == "download" or (mark.phase == "weights" and not mark.ends)
            self.stage = Stage.WEIGHTS if is_loading else Stage.WARM_UP
        if mark.ends and mark.phase != "download" and not self.timeline.has_failed:
            self._outlive()

    def _on_launch(self, hit: Hit) -> None:
        # A launch announces itself in several lines.
        if self.timeline.current or self.timeline.has_failed or not self.launches:
            self.launches += 1
            self.timeline, self.launch_facts, self.stage = TimelineBuilder(), {}, Stage.WEIGHTS
            self.started_after_failure = False
        self.timeline.note_time(hit)

    def _on_end(self, hit: Hit, cause: Cause) -> None:
        for key in [key for key in self.sightings if key[0] == cause.code]:
            self.outlived.setdefault(cause.code, self.sightings.pop(key).quote)

    def _on_time(self, hit: Hit) -> None:
        self.timeline.note_time(hit)

    def _on_death(self, hit: Hit) -> None:
        if not (hit.is_noise or hit.is_warning):
            self.death = self.death or hit.quote()
            if hit.has_in_line("runner process has terminated: ") and not hit.has_in_line(context.BARE_DEATH):
                self.first_error = self.first_error or hit.quote()
            self.timeline.has_failed, self.started_after_failure = True, False
            self._note_failure()

    def _on_exception(self, hit: Hit) -> None:
        is_traceback = hit.message.startswith("Traceback")
        if not (is_traceback or _EXCEPTION.match(hit.message)) or hit.is_noise or hit.is_warning:
            return
        if self.first_error is None and not is_traceback and "CancelledError" not in hit.line:
            says_nothing = any(map(hit.has_in_line, (*context.FAILED_TO_START, *context.DIED, _REFUSED_REQUEST)))
            self.first_error = None if says_nothing else hit.quote()
        if self.stage != Stage.SERVING:  # a server that is up survives a request's exception
            self._note_failure()

    def _note_failure(self) -> None:
        for sighting in self.sightings.values():
            sighting.has_failed = True

    def _on_restarting(self, hit: Hit) -> None:
        self.restarting = self.restarting or hit.quote()
        self._note_failure()

    def _on_killed(self, hit: Hit) -> None:
        self.killed = self.killed or hit.quote()

    def _on_holder(self, hit: Hit) -> None:
        if len(self.holders) < _MOST_HOLDERS and _NVIDIA_SMI_PROCESS.search(hit.line):
            self.holders.append(hit.quote())

    def _on_clue(self, hit: Hit, clue: str) -> None:
        self.clues.add(clue)

    def _on_launch_fact(self, hit: Hit) -> None:
        self.launch_facts |= hit.values

    def _on_standing_fact(self, hit: Hit) -> None:
        self.standing_facts |= hit.values


Handler = Callable[[Reader, Hit], None]


@cache
def _everything_to_look_for() -> tuple[PatternSet, list[Handler]]:
    plain: list[tuple[Iterable[str], Handler]] = [
        (LAUNCHES, Reader._on_launch),
        (NEARLY_READY, Reader._on_time),
        (context.LAUNCH_FACTS, Reader._on_launch_fact),
        (context.STANDING_FACTS, Reader._on_standing_fact),
        (context.PROGRESS, Reader._on_progress),
        ([*context.FAILED_TO_START, *context.DIED], Reader._on_death),
        (context.RESTARTING, Reader._on_restarting),
        (context.KILLED, Reader._on_killed),
        (["Error:", "Exception:", "AssertionError", "Traceback (most recent call last)"], Reader._on_exception),
        (["MiB |"], Reader._on_holder),
    ]
    for clue, notations in (*context.ENGINES.items(), *context.FORMS.items()):
        plain.append((notations, partial(Reader._on_clue, clue=clue)))
    plain += [([mark.notation], partial(Reader._on_mark, mark=mark)) for mark in MARKS]
    for cause in CAUSES.values():
        plain.append((cause.ended_by, partial(Reader._on_end, cause=cause)))
        signs = [Sign(sign) if isinstance(sign, str) else sign for sign in cause.signs]
        plain += [([sign.notation], partial(Reader._on_sign, cause=cause, sign=sign)) for sign in signs]
    pairs = [(pattern(notation), handler) for notations, handler in plain for notation in notations]
    return PatternSet([member for member, _ in pairs]), [handler for _, handler in pairs]
