"""An engine's command line: read, checked and written."""

from gpulse.diagnosis.launch.checks import CHECKED_FLAGS, check
from gpulse.diagnosis.launch.programs import engine_of_image, find_program, image_position
from gpulse.diagnosis.launch.reading import (
    ASSIGNMENT,
    ENGINE_VARIABLE,
    launch_of_words,
    parse_arguments,
    parse_command,
    parse_words,
    plain_text,
    read_flags,
    straightened,
)
from gpulse.diagnosis.launch.values import LAYER_PARTITION, UTILIZATION, Launch, LaunchError, merge, with_environment
from gpulse.diagnosis.launch.writing import format_command

__all__ = [
    "ASSIGNMENT",
    "CHECKED_FLAGS",
    "ENGINE_VARIABLE",
    "LAYER_PARTITION",
    "UTILIZATION",
    "Launch",
    "LaunchError",
    "check",
    "engine_of_image",
    "find_program",
    "format_command",
    "image_position",
    "launch_of_words",
    "merge",
    "parse_arguments",
    "parse_command",
    "parse_words",
    "plain_text",
    "read_flags",
    "straightened",
    "with_environment",
]
