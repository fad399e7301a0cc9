"""What an entry of the catalogue is made of. Messages are in the notation of `gpulse.diagnosis.logs.patterns`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum

from gpulse.diagnosis.changes import Advice
from gpulse.diagnosis.logs.patterns import Values
from gpulse.diagnosis.logs.scan import PatternMatch


class Certainty(IntEnum):
    """How much one message shows."""

    IF_ENGINE_FAILS = 1  # harmless, unless the engine fails before it next shows progress
    UNLESS_ENGINE_CONTINUES = 2  # a problem, unless the engine shows progress afterwards
    LIKELY = 3
    CERTAIN = 4


class CausePriority(IntEnum):
    """Findings are ordered by this, and then by where they first appear."""

    ROOT = 1
    SYMPTOM = 2  # often what another cause looks like from outside
    REQUEST = 3  # the server lives on


class LaunchStage(StrEnum):
    """Where the launch had got to, by the lines before a message."""

    UNKNOWN = "unknown"
    WEIGHTS = "weights"
    WARM_UP = "warm-up"
    SERVING = "serving"


@dataclass(frozen=True)
class Signature:
    """A message that shows a cause. A plain string in the catalogue is a certain sign with no conditions."""

    notation: str
    proof: Certainty = Certainty.CERTAIN
    near: Sequence[str] = ()  # one of these must stand within a few lines
    unless: Sequence[str] = ()  # none of these may
    when: Callable[[PatternMatch, LaunchStage], bool] | None = None
    times: int = 1  # how often it must occur, with no progress in between


@dataclass(frozen=True)
class CauseContext:
    """What is known when a cause is put into words."""

    values: Values
    engine: str | None
    notations: Sequence[str]  # of the signs that were seen

    def number(self, name: str) -> float | None:
        value = self.values.get(name)
        return value if isinstance(value, int | float) else None

    def word(self, name: str) -> str | None:
        value = self.values.get(name)
        return value if isinstance(value, str) else None

    def saw(self, *phrases: str) -> bool:
        return any(phrase in notation for phrase in phrases for notation in self.notations)


@dataclass(frozen=True)
class Cause:
    code: str
    summary: str
    signs: Sequence[str | Signature]
    advice: Advice | Callable[[CauseContext], Advice]
    detail: Callable[[CauseContext], str | None] | None = None  # a sentence of figures, to follow the summary
    figures: Sequence[str] = ()  # patterns near a sign that hold more values
    facts: Sequence[str] = ()  # which of the launch's values belong among its figures
    derive: Callable[[Values], Mapping[str, float]] | None = None
    rank: CausePriority = CausePriority.ROOT
    explains: Sequence[str] = ()  # causes that, beside this one, are its consequences or the same message
    ended_by: Sequence[str] = ()  # messages that show it is over
    # Words that suggest it, in an error that no sign of any cause matches. The earlier family has the first say.
    hints: Sequence[str] = ()
    # Most errors are harmless when they are logged as a warning. These are not.
    applies_to_warnings: bool = False
    memory: str | None = None  # "gpu" or "host", where running out of it is the cause
