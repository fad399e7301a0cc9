"""Defines `Launch`: the model, flags and environment variables that an engine is started with."""

import math
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal

from gpulse.diagnosis.engine_flags import REPLACEMENTS, TGI_VARIABLES, canonical_flag, engine_flag_name

UTILIZATION = "gpu-memory-utilization"
LAYER_PARTITION = "VLLM_PP_LAYER_PARTITION"
UNKNOWN_ARGUMENTS = " $UNKNOWN_ARGS"  # ends the command of a launch that `has_unknown_arguments`
_SWITCHES = {"true": True, "false": False}
_COUNT = re.compile(r"(\d[\d_]{0,20})(\.\d{1,9})?([kmgtKMGT]?)", re.ASCII)


class LaunchError(ValueError):
    """Raised for launch settings that cannot be parsed or are invalid. The message says why."""


@dataclass(frozen=True)
class Launch:
    """An engine's launch settings.

    Flags are keyed by their long name, with dashes and no leading `--`. A boolean flag is "true" or "false". The
    methods that read a flag accept either vLLM's name for it or the engine's own.
    """

    model: str | None = None
    flags: Mapping[str, str] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    engine: str = "vllm"  # vllm, sglang or tgi; `flags` uses that engine's own names
    has_unknown_arguments: bool = False  # some come from an undefined variable, and were left out

    @property
    def is_complete(self) -> bool:
        """Return whether a missing flag means its default. A `--config` file or a variable may hold any flag."""
        return not self.has_unknown_arguments and "config" not in self.flags

    def value(self, flag: str) -> str | None:
        if self.engine == "vllm":
            return self.flags.get(flag)
        name = engine_flag_name(flag, self.engine) or flag
        renamed = REPLACEMENTS.get(self.engine, {}).get(name, (name,))[0]
        return self.flags.get(name, self.flags.get(renamed))

    def number(self, flag: str) -> float | None:
        try:
            value = float(self.value(flag) or "")
        except ValueError:
            return None
        return value if math.isfinite(value) else None

    def count(self, flag: str) -> int | None:
        """Return a flag as a whole number, where `32k` is 32,000 and `32K` is 32,768."""
        if not (text := self.value(flag)):
            return None
        if len(text) < 20 and text.isascii() and text.isdigit():
            return int(text)
        match = _COUNT.fullmatch(text.strip())
        if match is None:
            return None
        whole, decimals, unit = match[1].replace("_", ""), match[2] or "", match[3]
        if unit.isupper():
            return None if decimals else int(whole) << 10 * ("KMGT".index(unit) + 1)
        scaled = Decimal(whole + decimals) * 1000 ** ("kmgt".index(unit) + 1 if unit else 0)
        return int(scaled) if unit or scaled == int(scaled) else None

    def switch(self, flag: str) -> bool | None:
        return _SWITCHES.get(text.lower()) if (text := self.value(flag)) else None

    def changed(self, flags: Mapping[str, object], environment: Mapping[str, str] | None = None) -> "Launch":
        """Return a copy with these flags, given by their vLLM names, and these variables overridden."""
        renamed = {
            engine_flag_name(name, self.engine) or name: str(value).lower() if isinstance(value, bool) else str(value)
            for name, value in flags.items()
        }
        return replace(self, flags={**self.flags, **renamed}, environment={**self.environment, **(environment or {})})

    @property
    def utilization(self) -> float | None:
        value = self.number(UTILIZATION)
        return value if value is not None and 0 < value <= 1 else None

    @property
    def served_names(self) -> list[str]:
        if self.engine == "llama.cpp":
            return self.flags.get("alias", posixpath.basename(self.model or "")).replace(",", " ").split()
        return self.flags.get("served-model-name", self.model or "").split()

    @property
    def gpu_count(self) -> int:
        # SGLang's data-parallel attention divides the tensor-parallel GPUs instead of adding more.
        kinds = ["tensor", "pipeline", "prefill-context", *([] if self.switch("enable-dp-attention") else ["data"])]
        return math.prod(int(self.number(f"{kind}-parallel-size") or 1) for kind in kinds)


def merge(base: Launch, override: Launch) -> Launch:
    """Combine two launches. `override` wins, as a command line wins over its `--config` file."""
    engine = base.engine if override.engine == "vllm" else override.engine
    flags = {
        canonical_flag(name if launch.engine == engine else engine_flag_name(name, engine) or name, engine): value
        for launch in (base, override)
        for name, value in launch.flags.items()
    }
    environment = {**base.environment, **override.environment}
    is_unknown = base.has_unknown_arguments or override.has_unknown_arguments
    return Launch(override.model or base.model, flags, environment, engine, is_unknown)


def with_environment(launch: Launch, environment: Mapping[str, str]) -> Launch:
    """Return the launch with these variables added. Variables that TGI reads as flags become flags."""
    named = TGI_VARIABLES if launch.engine == "tgi" else {}
    flags = {named[name]: value for name, value in environment.items() if name in named and value}
    rest = {name: value for name, value in environment.items() if name not in named}
    return merge(Launch(flags.pop("model", None), flags, rest, launch.engine), launch)
