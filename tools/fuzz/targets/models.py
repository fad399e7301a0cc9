"""A model's config.json, with a launch's unchecked arguments and its log, as an agent reports them.

The input is the config, the arguments, the version and the log, each on a line and the log on the rest.
"""

import contextlib
import json
import random
from functools import cache

from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.launch import LaunchError, parse_arguments
from gpulse.diagnosis.launch import validate_launch as check_launch
from gpulse.diagnosis.memory.breakdown import build_breakdown
from gpulse.diagnosis.memory.config import parse_config, read_shape
from gpulse.diagnosis.memory.evidence import AssignedGpu, LaunchEvidence
from gpulse.diagnosis.memory.fit_request import predict_fit
from gpulse.diagnosis.memory.gpus import GpuSpecError, named_devices
from gpulse.diagnosis.memory.restart_check import check_restart
from gpulse.diagnosis.memory.results import memory_out
from gpulse.diagnosis.memory.shape import ShapeError
from gpulse.diagnosis.memory.startup_log import read_log
from tests.diagnosis.memory.models import FULL_LOG, PIPELINE_FLAGS, PIPELINE_LOG, SHAPES
from tools.fuzz.mutations import with_odd_numbers, with_odd_values
from tools.fuzz.targets.launches import COMMANDS

_LAUNCHES = [(PIPELINE_FLAGS, PIPELINE_LOG), ("", FULL_LOG), *((command, "") for command in COMMANDS)]
_VERSIONS = ["0.6.4", "0.11.0", "0.32.0", "0.34.0", ""]


def _input(config: object, arguments: str, log: str, version: str) -> bytes:
    return "\n".join([json.dumps(config), arguments.replace("'", "").replace(": ", ":"), version, log]).encode()


@cache
def seeds() -> list[bytes]:
    configs = list(SHAPES.values())
    return [_input(configs[7 * number % len(configs)], *launch, "0.32.0") for number, launch in enumerate(_LAUNCHES)]


def mutate(data: bytes, choices: random.Random) -> bytes | None:
    if choices.random() < 0.4:
        arguments, log = choices.choice(_LAUNCHES)[0], choices.choice(_LAUNCHES)[1]
        data = _input(choices.choice(list(SHAPES.values())), arguments, log, choices.choice(_VERSIONS))
    return choices.choice([with_odd_numbers, with_odd_values])(data, choices) if choices.random() < 0.8 else None


def check(data: bytes) -> None:
    config, arguments, version, *lines = (data.decode(errors="replace") + "\n\n").split("\n")
    launch, cards = parse_arguments(arguments.split()), named_devices(["H100"])
    try:
        shape = read_shape(parse_config(config))
    except ShapeError:
        shape = None
    ledger = build_breakdown(LaunchEvidence(launch, version, shape, read_log(lines), [AssignedGpu(cards[0])]))
    json.dumps(memory_out(ledger, ConfigFormat.FLAGS).model_dump(), allow_nan=False)
    check_restart(ledger.reconstruction, "0.34.0")
    if shape:
        with contextlib.suppress(LaunchError, GpuSpecError):
            check_launch(launch)
            json.dumps(predict_fit(shape, launch, version, cards, ConfigFormat.FLAGS).model_dump(), allow_nan=False)
