"""Rejects the memory settings that the engine itself would reject."""

import re

from gpulse.diagnosis.engine_flags import DTYPES, KV_CACHE_DTYPES, engine_flag_name
from gpulse.diagnosis.launch.values import LAYER_PARTITION, UTILIZATION, Launch, LaunchError

# Settings by their vLLM names. Only the scaled counts accept a suffix such as `k`.
_SCALED_COUNTS = ("max-model-len", "max-num-batched-tokens", "kv-cache-memory-bytes")
_WHOLE_NUMBERS = (
    *(f"{kind}-parallel-size" for kind in ("tensor", "pipeline", "data", "decode-context", "prefill-context")),
    *("max-num-seqs", "block-size", "num-gpu-blocks-override"),
)
_AUTOMATIC = {"max-model-len": ("auto", "-1"), "chunked-prefill-size": ("-1",), "kv-cache-memory-bytes": ("0",)}
CHECKED_FLAGS = (UTILIZATION, *_SCALED_COUNTS, *_WHOLE_NUMBERS, "cpu-offload-gb", "dtype", "kv-cache-dtype")


def validate_launch(launch: Launch) -> None:
    """Raise `LaunchError` if a memory setting has a value that the engine would reject."""
    for setting in CHECKED_FLAGS:
        flag = engine_flag_name(setting, launch.engine)
        if flag is None or flag not in launch.flags:
            continue
        if wanted := _expected_value(launch, setting, flag):
            raise LaunchError(f"--{flag} {_describe_value(launch.flags[flag])}, but must be {wanted}")
    partition = launch.environment.get(LAYER_PARTITION)
    if partition is not None and not all(re.fullmatch(r" *[0-9]{1,6} *", part) for part in partition.split(",")):
        raise LaunchError(f"{LAYER_PARTITION} {_describe_value(partition)}, but must be counts of layers such as 40,20")


def _expected_value(launch: Launch, setting: str, flag: str) -> str | None:
    """Describe the value that a flag should have, or return None if its value is valid."""
    value = launch.flags[flag].strip()
    if value.lower() in _AUTOMATIC.get(flag, ()):
        return None
    if setting == UTILIZATION:
        return None if launch.utilization else f"a fraction such as {_fraction_meant(value):g}"
    if setting in _SCALED_COUNTS:
        if launch.count(flag) and not ("." in value and value[-1].isdigit()):
            return None
        if re.fullmatch(r"[0-9]{1,9}\.[0-9]{1,9}[KMGT]", value):
            return f"{value.lower()} or a whole number: an upper-case suffix takes no decimals"
        return f"a whole number such as {'20G' if setting.endswith('bytes') else '8192 or 32k'}"
    if setting in _WHOLE_NUMBERS:
        return None if re.fullmatch(r"[0-9]{1,9}", value) and int(value) else "a whole number, 1 or more"
    if setting == "cpu-offload-gb":
        return None if (size := launch.number(flag)) is not None and size >= 0 else "a number of GiB such as 10"
    choices = DTYPES if setting == "dtype" else KV_CACHE_DTYPES.get(launch.engine, (value,))
    return None if value in choices else f"one of {', '.join(choices[:7])}{' and the like' * (len(choices) > 7)}"


def _fraction_meant(value: str) -> float:
    match = re.fullmatch(r"([0-9]{1,3}(?:\.[0-9]{1,4})?) ?%?", value.replace(",", "."))
    number = float(match[1]) if match else 0
    return number if 0 < number <= 1 else number / 100 if 10 <= number <= 100 else 0.9


def _describe_value(value: str) -> str:
    if value.strip() in ("", "true"):
        return "has no value"
    # Quote only short values, because a longer one may be a key that was pasted in the wrong place.
    is_harmless = re.fullmatch(r"[\w.,;:%$+ -]{1,16}|[0-9.,; -]{1,60}", value) and not value.startswith(("hf_", "sk-"))
    return f"is {value}" if is_harmless else "is something else"
