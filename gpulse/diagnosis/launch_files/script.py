"""Reads launch settings from a command, a shell script, or a container's command line."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice, pairwise

from gpulse.diagnosis.engine_flags import engine_of_flags
from gpulse.diagnosis.launch import (
    ASSIGNMENT,
    engine_of_image,
    find_program,
    image_position,
    launch_of_words,
    normalize_words,
    read_flags,
    with_environment,
)
from gpulse.diagnosis.launch_files import runpod
from gpulse.diagnosis.launch_files.parsed_launch import UNRESOLVED, ParsedLaunch, version_of_image
from gpulse.diagnosis.launch_files.shell import ShellParser
from gpulse.diagnosis.launch_redaction import KEPT_VARIABLES

_MAX_NESTED_SHELLS = 2
_MAX_ENGINES = 20
_SHELLS = ("sh", "bash", "ash", "dash", "zsh")


def read_script(text: str) -> list[ParsedLaunch]:
    """Return the launches in a script. If no command clearly starts an engine, use the last one that has flags."""
    if engines := _engines_of_script(text, ShellParser(), 0):
        return engines
    shell = ShellParser()
    flagged = [words for words in shell.commands(text) if any(word.startswith("-") for word in normalize_words(words))]
    if not flagged and not KEPT_VARIABLES.intersection(shell.environment):
        return []
    return [ParsedLaunch(launch_of_words(flagged[-1] if flagged else [], shell.environment))]


def read_container(
    image: str, entrypoint: Sequence[str], arguments: Sequence[str], environment: Mapping[str, str], depth: int = 0
) -> list[ParsedLaunch]:
    """Return the launches in a container, if any. An empty `entrypoint` means the image's own entry point."""
    if runpod.is_worker_image(image):
        return [runpod.read_variables(environment)]
    words = normalize_words([*entrypoint, *arguments])
    image_engine = engine_of_image(image)
    # Decide whether the arguments go straight to the engine. They do not in SGLang's image, which has no entry point,
    # or when they start a shell.
    runs_image_entrypoint = (
        image_engine and not entrypoint and image_engine != "sglang" and _inner_script(words) is None
    )
    if image_engine and runs_image_entrypoint and not find_program(words):
        launch = read_flags(words[words[:1] == ["serve"] :], image_engine)
        engines = [_note_unresolved_arguments(ParsedLaunch(with_environment(launch, environment)), words)]
    else:
        engines = _engines_of_command(words, ShellParser(environment), depth)
    return [replace(engine, version=engine.version or version_of_image(image)) for engine in engines]


def _engines_of_script(text: str, shell: ShellParser, depth: int) -> list[ParsedLaunch]:
    engines = (engine for words in shell.commands(text) for engine in _engines_of_command(words, shell, depth))
    return [engine.with_notes(*shell.notes) for engine in islice(engines, _MAX_ENGINES)]


def _engines_of_command(words: Sequence[str], shell: ShellParser, depth: int) -> list[ParsedLaunch]:
    words = normalize_words(words)
    if not words or words[0] in ("echo", "printf", "pkill", "pgrep", "grep") or "pull" in words[:3]:
        return []
    image = image_position(words)
    if depth <= _MAX_NESTED_SHELLS and image is not None:
        return _engines_of_docker(words[:image], words[image], words[image + 1 :], shell, depth + 1)
    if depth <= _MAX_NESTED_SHELLS and (inner := _inner_script(words)) is not None:
        leading = {match[1]: match[2] for word in words[:inner] if (match := ASSIGNMENT.fullmatch(word))}
        shell.environment |= leading
        # The words after the script are its $0, $1 and so on.
        shell.variables |= leading | {str(n): word for n, word in enumerate(words[inner + 1 : inner + 11])}
        shell.arrays["@"] = list(words[inner + 2 :])
        return _engines_of_script(words[inner], shell, depth + 1)
    if find_program(words) or (engine_of_flags(words) and "bench" not in words[:3]):
        return [_note_unresolved_arguments(ParsedLaunch(launch_of_words(words, shell.environment)), words)]
    return []


def _engines_of_docker(
    options: Sequence[str], image: str, arguments: Sequence[str], shell: ShellParser, depth: int
) -> list[ParsedLaunch]:
    environment, entrypoint, notes = {}, [], []
    for word, following in pairwise([*options, ""]):
        option, equals, joined = word.partition("=")
        value = joined if equals else following
        if option in ("-e", "--env"):
            name, has_value, text = value.partition("=")
            environment[name] = text if has_value else shell.variables.get(name, UNRESOLVED)
        elif option == "--entrypoint":
            entrypoint = [value]
        elif option == "--env-file":
            notes = ["The variables of --env-file are not in this file."]
    return [engine.with_notes(*notes) for engine in read_container(image, entrypoint, arguments, environment, depth)]


def _inner_script(words: Sequence[str]) -> int | None:
    """Return the index of the script in `sh -c SCRIPT`, or None."""
    is_shell = False
    for position, word in enumerate(words[:-1]):
        if is_shell and re.fullmatch(r"-[a-z]{0,6}c[a-z]{0,6}", word):
            return position + 1 + (words[position + 1] == "--" and position + 2 < len(words))
        is_shell = word.rpartition("/")[2] in _SHELLS or (is_shell and (word.startswith("-") or word == "pipefail"))
    return None


def _note_unresolved_arguments(parsed: ParsedLaunch, words: Sequence[str]) -> ParsedLaunch:
    launch = parsed.launch
    if words.count(UNRESOLVED) > [launch.model, *launch.flags.values()].count(UNRESOLVED):
        return parsed.with_notes("Some arguments come from a variable that is not in the file, and were left out.")
    return parsed
