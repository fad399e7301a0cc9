"""Parses an engine's command line the way the engine's own parser would."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

from gpulse.diagnosis.engine_flags import canonical_flag, engine_of_flags, is_switch
from gpulse.diagnosis.launch.checks import validate_launch
from gpulse.diagnosis.launch.programs import engine_of_image, find_program, image_position
from gpulse.diagnosis.launch.values import UNKNOWN_ARGUMENTS, Launch, LaunchError, with_environment

ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", re.DOTALL)
ENGINE_VARIABLE = re.compile(r"(?:VLLM|SGLANG|TGI|CUDA|NVIDIA|PYTORCH|NCCL|HF)_[A-Z0-9_]+(?:=|$)")

LIST_FLAGS = {
    "served-model-name",
    "api-key",
    "lora-modules",
    "middleware",
    "allowed-origins",
    "cudagraph-capture-sizes",
}
_FLAG = re.compile(r"--?[A-Za-z]")
_JOINED = re.compile(r"--?[A-Za-z][^\s=]*+\s")
OPERATOR = re.compile(r"\d?>|[&|;]")
_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.:-]+(?<!\.py)(?<!\.sh)")
LONG_DASH = re.compile(r"(?:[\u2013\u2014\u2212][-\u2013]?|-[\u2013\u2014])(?=[a-z])")
_TYPOGRAPHY = str.maketrans(
    dict.fromkeys("\u201c\u201d\u201e", '"')
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u00a0\u2007\u2009\u202f\u3000", " ")
    | dict.fromkeys("\u2010\u2011", "-")
    | dict.fromkeys("\0\u00ad\u200b\ufeff", "")
)


def parse_arguments(arguments: Sequence[str], engine: str = "vllm") -> Launch:
    """Parse a server's arguments. This never fails, and unknown flags are kept.

    If `engine` is "vllm" but the flags can only belong to another engine, that engine is used.
    """
    if program := find_program(list(takewhile(lambda word: not word.startswith("--"), arguments))):
        return read_flags(arguments[program[1] :], program[0])
    return read_flags(arguments, engine_of_flags(arguments) or engine if engine == "vllm" else engine)


def read_flags(arguments: Sequence[str], engine: str) -> Launch:
    """Parse arguments for a known engine. The arguments must not include the program's name."""
    values: dict[str, list[str]] = {}
    positional: list[str] = []
    name, expects_value = "", False  # the latest flag, and whether the next word may be its value
    for word in normalize_words(arguments):
        if re.fullmatch(r"-O\d", word):
            values["optimization-level"], expects_value = [word[2:]], False
        elif _FLAG.match(word):
            written, equals, value = word.partition("=")
            name, expects_value = canonical_flag(written, engine), not equals
            if name.startswith("no-") and not equals:
                values[canonical_flag(name.removeprefix("no-"), engine)], expects_value = ["false"], False
            else:
                values[name] = [value] if equals else []
        elif expects_value and not is_switch(name):
            values[name].append(word)
            expects_value = name in LIST_FLAGS
        elif expects_value and word.lower() in ("true", "false"):
            values[name], expects_value = [word.lower()], False
        else:
            positional.append(word)
            expects_value = False
    flags = {name: " ".join(words) if words else "true" for name, words in values.items()}
    named = flags.pop("model", None)
    # If --model is given, a positional word overrides it only as the first argument. A later word may be the second
    # value of a flag that gpulse does not know to take several.
    is_positional = bool(positional) and (named is None or arguments[0] == positional[0])
    return Launch((positional[0] if is_positional else named) or None, flags, engine=engine)


def parse_command(text: str) -> Launch:
    """Parse and validate a pasted command, which may have leading variables, line continuations, or only flags."""
    text = re.sub(r"\\[ \t]*+\r?\n|\\ (?=[ \t]*+-)", " ", normalize_typography(text))
    try:
        words = shlex.split(text.removesuffix(UNKNOWN_ARGUMENTS))
    except ValueError as error:
        raise LaunchError(f"the command cannot be split into words: {str(error).lower()}") from None
    program = find_program(words)
    start = program[1] if program else 0
    launch = launch_of_words([*words[:start], *takewhile(lambda word: not OPERATOR.match(word), words[start:])])
    validate_launch(launch)
    return replace(launch, has_unknown_arguments=text.endswith(UNKNOWN_ARGUMENTS))


def parse_words(words: Sequence[str]) -> Launch:
    """Parse and validate a command that a shell has already split, or a single word that holds the whole command."""
    if len(words) == 1:
        return parse_command(words[0])
    # A shell does not split at a no-break space, and leaves curly quotes in.
    parts = [part for word in words for part in word.split("\u00a0") if part.strip()]
    launch = launch_of_words([normalize_typography(part.strip("\u201c\u201d\u2018\u2019")).strip() for part in parts])
    validate_launch(launch)
    return launch


def normalize_typography(text: str) -> str:
    """Undo what word processors and web pages do to quotes, spaces and hyphens."""
    return text.translate(_TYPOGRAPHY)


def normalize_words(words: Sequence[str]) -> list[str]:
    """Turn a leading long dash back into `--`, and split a word that holds both a flag and its value."""
    normalized: list[str] = []
    for word in words:
        if dash := LONG_DASH.match(word):
            word = "--" + word[dash.end() :]
        if _JOINED.match(word):
            normalized += [part for pair in re.split(r"\s(?=--[a-z])", word) for part in pair.strip().split(None, 1)]
        else:
            normalized.append(word)
    return normalized


def launch_of_words(words: Sequence[str], environment: Mapping[str, str] | None = None) -> Launch:
    """Parse the engine's arguments out of a whole command, such as `docker run ...`, without validating them."""
    words = normalize_words(words)
    image = image_position(words)
    if program := find_program(words):
        engine, start = program
    else:
        start = _first_argument(words) if image is None else image + 1
        of_image = None if image is None else engine_of_image(words[image])
        engine = of_image or engine_of_flags(words[start:]) or "vllm"
    start += not program and words[start : start + 1] == ["serve"]
    variables = dict(environment or {})
    arguments = []
    for position, word in enumerate(words):
        assignment = ASSIGNMENT.fullmatch(word.removeprefix("--env=") if position < start else word)
        if assignment and (position < start or ENGINE_VARIABLE.match(word)):
            variables[assignment[1]] = assignment[2]
        elif position >= start:
            arguments.append(word)
    return with_environment(read_flags(arguments, engine), variables)


def _first_argument(words: Sequence[str]) -> int:
    first_flag = next((position for position, word in enumerate(words) if _FLAG.match(word)), len(words))
    if "serve" in words[:first_flag]:
        return words.index("serve")
    leading = [position for position in range(first_flag) if not ASSIGNMENT.fullmatch(words[position])]
    return leading[0] if len(leading) == 1 and _REPOSITORY.fullmatch(words[leading[0]]) else first_flag
