"""How far `gpulse fit` is from public start-up logs. Prints the tables of docs/accuracy.md; --all lists every launch.

data/launches.jsonl holds each log's settings and figures, and data/shapes.json each model's shape.
"""

import json
import statistics
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpulse.common.sizes import GIB
from gpulse.diagnosis.launch import parse_command
from gpulse.diagnosis.memory.config import read_shape
from gpulse.diagnosis.memory.fit import predict
from gpulse.diagnosis.memory.gpus import GpuDevice, named_devices, sized_device
from gpulse.diagnosis.memory.sizing import LaunchScenario

DATA = Path(__file__).parent / "data"
SHAPES = json.loads((DATA / "shapes.json").read_text())
TARGET = 0.03


@dataclass(frozen=True)
class Result:
    row: dict[str, Any]
    from_memory: float | None  # the error in tokens, given the memory that the log says was left for them
    from_settings: float | None  # the error with nothing but the GPU, the config and the flags
    is_in_range: bool = True


def _devices(row: dict[str, Any]) -> list[GpuDevice]:
    named = named_devices([row.get("gpu", "")])
    if "total_gib" not in row:
        return named
    sized = sized_device(round(row["total_gib"] * GIB))
    return [replace(sized, name=card.name, capability=card.capability) for card in named] or [sized]


def measure(row: dict[str, Any]) -> Result:
    launch, devices = parse_command(row["launch"]), _devices(row)
    devices *= launch.gpu_count if len(devices) == 1 else 1
    scenario = LaunchScenario(read_shape(SHAPES[row["model"]]), launch, row["version"], devices)
    layout, settings, from_memory = scenario.layout, scenario.settings, None
    if "kv_tokens" in row and "kv_gib" in row:
        blocks = int(row["kv_gib"] * GIB / layout.block_bytes(0))
        length = layout.longest(blocks, settings.context) if settings.fits_context else settings.context
        from_memory = layout.tokens(blocks, length) / row["kv_tokens"] - 1
    if "unknown" in row:
        return Result(row, from_memory, None)
    found = predict(scenario)
    outcomes = (found.worst, found.likely, found.best)
    if "kv_tokens" in row:
        low, expected, high = (outcome.tokens / row["kv_tokens"] for outcome in outcomes)
    else:
        low, expected, high = (outcome.ranks[0].available / GIB / row["kv_gib"] for outcome in outcomes)
    return Result(row, from_memory, expected - 1, low <= 1 <= high)


def results() -> list[Result]:
    return [measure(json.loads(line)) for line in (DATA / "launches.jsonl").read_text().splitlines()]


def _table(chosen: list[Result]) -> None:
    print("| Model | GPU | vLLM | Logged | From its KV memory | From its settings |\n|---|---|---|---|---|---|")
    for result in chosen:
        row = result.row
        logged = f"{row['kv_tokens']:,}" if "kv_tokens" in row else f"{row['kv_gib']} GiB"
        first = "" if result.from_memory is None else f"{result.from_memory:+.1%}"
        second = f"unknown: {row.get('unknown')}" if result.from_settings is None else f"{result.from_settings:+.1%}"
        second += ", outside the range" * (not result.is_in_range)
        card = row.get("gpu") or (f"{row['total_gib']} GiB" if "total_gib" in row else "")
        print(f"| {row['model'].rpartition('/')[2]} | {card} | {row['version']} | {logged} | {first} | {second} |")
    print()


def main() -> None:
    found = results()
    for name in ("from_memory", "from_settings"):
        errors = [abs(error) for result in found if (error := getattr(result, name)) is not None]
        hits = sum(error <= TARGET for error in errors)
        print(f"{name}: {hits} of {len(errors)} within {TARGET:.0%}, median {statistics.median(errors):.1%}")
    print(f"outside the range: {sum(not result.is_in_range for result in found)}\n")
    _table([result for result in found if result.row["set"] == "reference"])
    _table(
        [
            result
            for result in found
            if result.row["set"] != "reference"
            and ("--all" in sys.argv or max(abs(result.from_settings or 0), abs(result.from_memory or 0)) > TARGET)
        ]
    )


if __name__ == "__main__":
    main()
