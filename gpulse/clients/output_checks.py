"""Detects wrong or degenerate model output. Output that might be legitimate is not flagged."""

import math
import re
from dataclasses import dataclass
from enum import StrEnum

_MAX_UNIT_LENGTH = 12
_REPEATS_AS_A_WHOLE = 6
_REPEATS_AT_THE_END = 32
# NaN logits select token 0, which is `!` in most vocabularies.
_NOISE = re.compile(r"(?:[!\ufffd\0]|<unk>|<pad>){6}")
_NOISE_ALONE = re.compile(r"(?:[!\ufffd\0]|<unk>|<pad>){6,}")
_SEPARATORS_AND_DIGITS = re.compile(r"[-=_*#~.:|+/\u2500-\u259f\d,]+")
_REASONING = re.compile(r"\A(?:.*</think>|\s*<think>.*)", re.DOTALL)


class OutputFlaw(StrEnum):
    WRONG_ANSWER = "wrong-answer"
    DEGENERATE = "degenerate-output"


@dataclass(frozen=True)
class ModelOutput:
    """The text that a model generated for a probe."""

    text: str
    reasoning: str = ""
    tokens: int | None = None
    has_ended: bool = False  # the model stopped by itself, not at the token limit
    has_hidden_reasoning: bool = False

    @property
    def answer(self) -> str:
        """Return the text without `<think>` reasoning, which a server with no reasoning parser leaves in it."""
        return _REASONING.sub("", self.text, count=1)

    @property
    def was_cut_while_thinking(self) -> bool:
        has_thought = self.reasoning or self.has_hidden_reasoning or self.answer != self.text or not self.text
        return bool(has_thought) and not self.has_ended

    def contains(self, expected: str) -> bool:
        return _folded(expected) in _folded(self.answer)

    @property
    def degenerate_part(self) -> str | None:
        """Return the text or the reasoning, whichever is noise or endless repetition, or None."""
        return next((part for part in (self.text, self.reasoning) if self._is_degenerate(part)), None)

    def _is_degenerate(self, part: str) -> bool:
        text = "".join(part.split())
        if _NOISE_ALONE.fullmatch(text):
            return True
        if self.has_ended:
            return False
        if any(_NOISE.fullmatch(text[-6 * width :]) for width in (1, len("<unk>"))):
            return True
        for size in range(1, min(_MAX_UNIT_LENGTH, len(text)) + 1):
            unit = text[-size:]
            repeats = _repeats_at_end(text, unit)
            is_whole = repeats >= _REPEATS_AS_A_WHOLE and unit.endswith(text[: -repeats * size])
            # Also require enough tokens: a legitimate line of dashes is only one or two tokens, whereas each repeat
            # from a stuck model is a token.
            if is_whole and (self.tokens is None or self.tokens >= _REPEATS_AS_A_WHOLE):
                return True
            if repeats >= _REPEATS_AT_THE_END and not _SEPARATORS_AND_DIGITS.fullmatch(unit):
                return True
        return False


def is_degenerate_vector(values: list[object]) -> bool:
    """Return whether an embedding is all zeros or not finite. Most servers write NaN as null in JSON."""
    is_finite = all(isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)) for value in values)
    return not is_finite or not any(values)


def _repeats_at_end(text: str, unit: str) -> int:
    end = len(text)
    while text.endswith(unit, 0, end):
        end -= len(unit)
    return (len(text) - end) // len(unit)


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())
