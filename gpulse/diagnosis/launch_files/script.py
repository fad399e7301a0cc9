"""Reads launch settings from a command, a shell script, or a container's command line."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, pairwise

from gpulse.diagnosis.engine_flags import canonical_flag, engine_of_flags
from gpulse.diagnosis.launch import (
    ASSIGNMENT,
    CHECKED_FLAGS,
    LaunchError,
    engine_of_image,
    find_program,
    image_position,
    launch_of_words,
    normalize_words,
    read_flags,
    with_environment,
)
from gpulse.diagnosis.launch_files import runpod
from gpulse.diagnosis.launch_files.apptainer import ApptainerCommand, parse_apptainer
from gpulse.diagnosis.launch_files.parsed_launch import UNRESOLVED, ParsedLaunch, merge_alternatives, version_of_image
from gpulse.diagnosis.launch_files.shell import Interpreter, Reach, Shell
from gpulse.diagnosis.launch_redaction import KEPT_VARIABLES

_MAX_NESTED_SHELLS = 3
_MAX_ENGINES = 20
_SHELLS = ("sh", "bash", "ash", "dash", "zsh")
# Programs that take a whole command as one argument.
_WRAPPERS = frozenset(("ssh", "tmux", "screen", "su", "runuser", "sbatch", "flock"))
_MODEL_FLAGS = ("--model", "--model-path", "--model-id")
_BEFORE_MODEL = ("", "serve")
_NOT_LAUNCHES = ("echo", "printf", "pkill", "pgrep", "grep")
_ENVIRONMENT_FILE_NOTE = "The variables of --env-file are not in this file."


def read_script(text: str, read_embedded: Callable[[str], list[ParsedLaunch]] | None = None) -> list[ParsedLaunch]:
    """Return the launches in a script. `read_embedded` reads a here-document, which may hold a file of any format."""
    return _engines_of_script(text, Shell(), 0, read_embedded)


def read_bare_flags(text: str) -> list[ParsedLaunch]:
    """Read a script in which no command clearly starts an engine.

    This takes the last command that has a memory flag, or else the last one that has any flag.
    """
    interpreter = Interpreter(Shell())
    commands = (normalize_words(command.words) for command in interpreter.commands(text))
    flagged = [words for words in commands if any(word.startswith("-") for word in words)]
    shell, words = interpreter.shell, (list(filter(has_memory_flag, flagged)) or flagged or [[]])[-1]
    if not words and not KEPT_VARIABLES.intersection(shell.environment):
        return []
    return [guess_launch(words, shell.environment).with_notes(*shell.shared.notes)]


def has_memory_flag(words: Sequence[str]) -> bool:
    return any(canonical_flag(word.partition("=")[0]) in CHECKED_FLAGS for word in words if word.startswith("-"))


def guess_launch(words: Sequence[str], environment: Mapping[str, str]) -> ParsedLaunch:
    """Read flags that are given alone, or to a program or an image that is not known to be an engine."""
    is_guess = bool(words) and not words[0].startswith("-")
    if apptainer := parse_apptainer(words, environment):
        words, environment = apptainer.arguments, apptainer.environment
    notes = ["No command clearly starts an engine, so another program's flags were read as the engine's."]
    parsed = ParsedLaunch(launch_of_words(words, environment)).with_notes(*notes * is_guess)
    return _note_unresolved_arguments(parsed, words)


def read_container(
    image: str, entrypoint: Sequence[str], arguments: Sequence[str], environment: Mapping[str, str], depth: int = 0
) -> list[ParsedLaunch]:
    """Return the launches in a container, if any. An empty `entrypoint` means the image's own entry point."""
    if runpod.is_worker_image(image):
        return [runpod.read_variables(environment, image)]
    words = normalize_words([*entrypoint, *arguments])
    image_engine = engine_of_image(image)
    # Decide whether the arguments go straight to the engine. They do not in SGLang's image, which has no entry point,
    # or when they start a shell.
    runs_image_entrypoint = image_engine and not entrypoint and image_engine != "sglang" and inner_script(words) is None
    if image_engine and runs_image_entrypoint and not find_program(words):
        launch = read_flags(words[words[:1] == ["serve"] :], image_engine)
        engines = [_note_unresolved_arguments(ParsedLaunch(with_environment(launch, environment)), words)]
    else:
        engines = _engines_of_command(words, Shell(environment), depth)
    return [replace(engine, version=engine.version or version_of_image(image)) for engine in engines]


def _engines_of_script(
    text: str, shell: Shell, depth: int, read_embedded: Callable[[str], list[ParsedLaunch]] | None = None
) -> list[ParsedLaunch]:
    """Look in the commands that would run, then in their here-documents, and then in every branch and function."""
    engines: list[ParsedLaunch] = []
    for reach in Reach:
        interpreter = Interpreter(shell.copy(), reach)
        found = (
            replace(engine, is_conditional=engine.is_conditional or command.is_conditional)
            for command in interpreter.commands(text)
            for engine in _engines_of_command(command.words, interpreter.shell, depth)
        )
        engines = list(islice(found, _MAX_ENGINES))
        for document in interpreter.documents[:_MAX_ENGINES] if not engines and depth <= _MAX_NESTED_SHELLS else ():
            with suppress(LaunchError):  # it may be any text, such as a usage message
                engines += (
                    read_embedded(document)
                    if read_embedded
                    else _engines_of_script(document, interpreter.shell, depth + 1)
                )
        if engines:
            break
    return [engine.with_notes(*shell.shared.notes) for engine in merge_alternatives(engines)]


def _engines_of_command(words: Sequence[str], shell: Shell, depth: int) -> list[ParsedLaunch]:
    written, words = words, normalize_words(words)
    if not words or words[0] in _NOT_LAUNCHES or "pull" in words[:3]:
        return []
    if depth <= _MAX_NESTED_SHELLS:
        if apptainer := parse_apptainer(words, shell.environment):
            return _engines_of_apptainer(apptainer, depth + 1)
        inner, image = inner_script(words), image_position(words)
        if image is not None and (inner is None or image < inner):
            return _engines_of_docker(words[:image], words[image], words[image + 1 :], shell, depth + 1)
        if inner is not None:
            leading = {match[1]: match[2] for word in words[:inner] if (match := ASSIGNMENT.fullmatch(word))}
            child = shell.copy()
            child.environment |= leading
            # The words after the script are its $0, $1 and so on.
            child.variables |= leading | {"0": "".join(words[inner + 1 : inner + 2])}
            child.arrays["@"] = list(words[inner + 2 :])
            return _engines_of_script(words[inner], child, depth + 1)
        if _WRAPPERS.intersection(word.rpartition("/")[2] for word in words[:3]):
            scripts = (word.removeprefix("--wrap=") for word in written)
            if script := next((script for script in scripts if find_program(script.split())), None):
                return _engines_of_script(script, shell, depth + 1)
    if find_program(words) or (engine_of_flags(words) and "bench" not in words[:3]):
        return [_note_unresolved_arguments(ParsedLaunch(launch_of_words(words, shell.environment)), words)]
    return []


def _engines_of_docker(
    options: Sequence[str], image: str, arguments: Sequence[str], shell: Shell, depth: int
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
            notes = [_ENVIRONMENT_FILE_NOTE]
    return [engine.with_notes(*notes) for engine in read_container(image, entrypoint, arguments, environment, depth)]


def _engines_of_apptainer(command: ApptainerCommand, depth: int) -> list[ParsedLaunch]:
    entrypoint, arguments = ([], command.arguments) if command.runs_entrypoint else (command.arguments, [])
    engines = read_container(command.image, entrypoint, arguments, command.environment, depth)
    return [engine.with_notes(*[_ENVIRONMENT_FILE_NOTE] * command.has_environment_file) for engine in engines]


def inner_script(words: Sequence[str]) -> int | None:
    """Return the index of the script in `sh -c SCRIPT`, or None."""
    is_shell = False
    for position, word in enumerate(words[:-1]):
        if is_shell and re.fullmatch(r"-[a-z]{0,6}c[a-z]{0,6}", word):
            return position + 1 + (words[position + 1] == "--" and position + 2 < len(words))
        is_shell = word.rpartition("/")[2] in _SHELLS or (is_shell and (word.startswith("-") or word == "pipefail"))
    return None


def _note_unresolved_arguments(parsed: ParsedLaunch, words: Sequence[str]) -> ParsedLaunch:
    launch = parsed.launch
    whole = [word for word in words if (word.partition("=")[2] if word.startswith("-") else word) == UNRESOLVED]
    # A variable among the flags is read as the model if no other is named, although it may as well hold more flags.
    names_model = any(
        (before in _BEFORE_MODEL and word == UNRESOLVED) or word.partition("=")[0] in _MODEL_FLAGS
        for before, word in pairwise(["", *words])
    )
    if len(whole) > [launch.model if names_model else None, *launch.flags.values()].count(UNRESOLVED):
        return parsed.with_unknown_arguments()
    return parsed
