"""Changes to a report as `{"gpus/0/index": 4096}`. A path that ends in `+` repeats that item of its list."""

import contextlib
import copy
import json
import random
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from gpulse.protocol.report import Report
from tools.fuzz.mutations import with_odd_numbers

Edits = dict[str, Any]

_WHOLE = [0, 1, -1, 2, 79, 137, 4096, 65535, 2**31, 2**32 - 1, 2**53 + 1, 2**62 - 1, 2**64]
_FRACTIONS = [0, -1, -1e6, 5e-324, 1e-9, 0.999, 100, 3600, 1e9, 2**33, 4e18, -4e18, float("nan"), float("inf")]
_SHIFTS = [-(10**9), -400 * 86400, -7200, -600, -30, 30, 7200, 10**9]
_TEXTS = [
    *(
        "",
        " ",
        "\0",
        "a\0b",
        "\ud800",
        "\n",
        "😀" * 1000,
        "x" * 128,
        "x" * 20_000,
        "9" * 200,
        "<b>'\"{0}%s\\",
        "/",
        "..",
    ),
    *("0", "-1", "nan", "inf", "1e308", "1e-320", "²", "0.0", "1.2.3.4", "²².²", "9" * 150 + ".1", "true", "[]", "{}"),
    *("http://[", "[::", "::1", "0.0.0.0", "a:b", "host", "_at", "0.6.4", "0.34.0", "7.0", "12.8", "470.1", "gpu-2"),
    *("GPU-gpu-1-0", "GPU-gpu-2-0", "MIG-gpu-1", "launch-1", "launch-2", "xid-1", "exit-1"),
]
_WORDS: dict[str, list[Any]] = {
    "status": ["lost", "hung", "unreadable", "missing", "paused", "absent", "not-loaded", "mismatch", "error"],
    "kind": ["sglang", "tgi", "xid", "oom-kill"],
    "engine": ["sglang", "tgi", "ollama", "llama.cpp", "litellm"],
    "health": ["loading", "unclear", "failing", "unreachable", "offline"],
    "outcome": ["answered", "unanswered", "refused", "failed", "unreachable"],
    "flaw": ["wrong-answer", "degenerate-output"],
    "fabric_state": ["not-started", "in-progress", "failed"],
    "state": ["DOWN", "INIT"],
    "throttle_reasons": [["hw_slowdown", "hw_thermal_slowdown", "sw_thermal_slowdown", "hw_power_brake_slowdown"]],
}
_NEW_KEYS = [
    *(f"{kind}-parallel-size" for kind in ("tensor", "pipeline", "data", "decode-context")),
    *("max-num-seqs", "max-num-batched-tokens", "block-size", "kv-cache-memory-bytes", "num-gpu-blocks-override"),
    *("cpu-offload-gb", "dtype", "kv-cache-dtype", "served-model-name", "speculative-config", "hf-overrides"),
    *("mem-fraction-static", "cuda-memory-fraction", "compilation-config", "VLLM_PP_LAYER_PARTITION", "", "\0", "é"),
]
_MAPS = ("flags", "environment", "labels", "cache_settings")


def edited(report: dict[str, Any], edits: Edits) -> dict[str, Any]:
    """Return the report with the edits applied. An edit whose path does not exist is skipped."""
    report = dict(json.loads(json.dumps(report)))
    for path, value in edits.items():
        *steps, last = path.removesuffix("+").split("/")
        with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
            parent: Any = report
            for step in steps:
                parent = parent[int(step) if isinstance(parent, list) else step]
            if path.endswith("+"):
                parent.append(copy.deepcopy(parent[int(last)]))
            else:
                parent[int(last) if isinstance(parent, list) else last] = copy.deepcopy(value)
    return report


def more_edits(report: dict[str, Any], edits: Edits, choices: random.Random) -> Edits:
    """Add many edits, nearly all valid by the schema, since a refused report exercises little code."""
    edits = {path: value for path, value in edits.items() if choices.random() < 0.6}
    places = list(_places(edited(report, edits), ""))
    for path, value in choices.choices(places, k=choices.choice([10, 40, 120])):
        attempt = edits | _edit(path, value, choices)
        if _is_accepted(edited(report, attempt)) or choices.random() < 0.003:
            edits = attempt
    return edits


def _places(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield f"{path}{key}", child
        yield from _places(child, f"{path}{key}/")


def _edit(path: str, value: Any, choices: random.Random) -> Edits:
    name = path.rpartition("/")[2]
    if name in _MAPS:
        return {f"{path}/{choices.choice(_NEW_KEYS)}": choices.choice([*_TEXTS, *map(str, _WHOLE)])}
    if name in _WORDS and choices.random() < 0.6:
        return {path: choices.choice(_WORDS[name])}
    if isinstance(value, dict) and name.isdecimal():
        return {f"{path}+": True}
    if isinstance(value, dict | list) and choices.random() < 0.7:  # or little would be left to judge
        return {}
    return {path: None if choices.random() < 0.15 else _like(value, choices)}


def _like(value: Any, choices: random.Random) -> Any:
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return choices.choice(_WHOLE)
    if isinstance(value, float):
        return value + choices.choice(_SHIFTS) if value > 1e9 and choices.random() < 0.5 else choices.choice(_FRACTIONS)
    if isinstance(value, list | dict):
        return type(value)()
    if isinstance(value, str) and len(value) > 40 and choices.random() < 0.7:  # a log's line, or a model's config
        return with_odd_numbers(value.encode(errors="replace"), choices).decode()
    return choices.choice(_TEXTS)


def _is_accepted(report: dict[str, Any]) -> bool:
    with contextlib.suppress(ValidationError):
        return bool(Report.model_validate_json(json.dumps(report)))
    return False
