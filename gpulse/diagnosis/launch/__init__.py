"""Parses, validates and formats an engine's command line."""

from gpulse.diagnosis.launch.checks import CHECKED_FLAGS, validate_launch
from gpulse.diagnosis.launch.programs import engine_of_image, find_program, image_position
from gpulse.diagnosis.launch.reading import (
    ASSIGNMENT,
    ENGINE_VARIABLE,
    launch_of_words,
    normalize_typography,
    normalize_words,
    parse_arguments,
    parse_command,
    parse_words,
    read_flags,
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
    "engine_of_image",
    "find_program",
    "format_command",
    "image_position",
    "launch_of_words",
    "merge",
    "normalize_typography",
    "normalize_words",
    "parse_arguments",
    "parse_command",
    "parse_words",
    "read_flags",
    "validate_launch",
    "with_environment",
]
