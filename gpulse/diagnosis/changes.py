"""Writes a change of settings the way its reader launches their engine."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from gpulse.diagnosis.engine_flags import engine_flag_name

SettingValue = str | int | float | bool


class ConfigFormat(StrEnum):
    FLAGS = "flags"
    RAY = "ray"
    KUBERNETES = "kubernetes"
    MODEL_ENDPOINT = "model-endpoint"
    RUNPOD = "runpod"


@dataclass(frozen=True)
class Advice:
    """`text` names no flag, since each engine and platform spells them differently."""

    text: str
    flags: Mapping[str, SettingValue] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    levers: Sequence[str] = ()  # other settings that help, the most useful first
    figures: Mapping[str, float] = field(default_factory=dict)

    def change(self, form: ConfigFormat, engine: str | None = None) -> str:
        """Ready to paste. Empty where the advice is not a setting."""
        flags = {own: value for name, value in self.flags.items() if (own := engine_flag_name(name, engine))}
        environment = dict(self.environment)
        if engine == "ollama":
            flags, environment = {}, environment | {name: str(value) for name, value in flags.items()}
        return _WRITERS[form](flags, environment) if flags or environment else ""

    def fix(self, form: ConfigFormat, engine: str | None = None) -> str:
        sentences = [self.text]
        if change := self.change(form, engine):
            sentences.append(f"Set `{change}`.")
        if levers := [own for name in self.levers if (own := engine_flag_name(name, engine))]:
            spelt = ", ".join(name if engine == "ollama" else _spell_flag(name, form) for name in levers)
            sentences.append(f"Other levers{' in engine_kwargs' if form == ConfigFormat.RAY else ''}: {spelt}.")
        if form == ConfigFormat.MODEL_ENDPOINT and (change or levers):
            sentences.append("A ModelEndpoint cannot be edited: create a new one with this, then delete the old one.")
        return " ".join(sentences)


def _spell_flag(name: str, form: ConfigFormat) -> str:
    if form in (ConfigFormat.RAY, ConfigFormat.RUNPOD):
        return name.replace("-", "_").upper() if form == ConfigFormat.RUNPOD else name.replace("-", "_")
    return f"--{name}"


def respell_flags(text: str, form: ConfigFormat) -> str:
    """Text that names flags, for a reader who sets them as engine_kwargs or variables."""
    return re.sub(r"(?<!\S)--([a-z][a-z-]*)", lambda flag: _spell_flag(flag[1], form), text)


def _arguments(flags: Mapping[str, SettingValue], joint: str) -> list[str]:
    return [f"--{name}" if value is True else f"--{name}{joint}{value}" for name, value in flags.items()]


def _as_flags(flags: Mapping[str, SettingValue], environment: Mapping[str, str]) -> str:
    variables = [f"{name}={value}" for name, value in environment.items()]
    return " ".join([*variables, *["..."] * bool(flags and variables), *_arguments(flags, " ")])


def _as_ray(flags: Mapping[str, SettingValue], environment: Mapping[str, str]) -> str:
    settings = ", ".join(f"{_spell_flag(name, ConfigFormat.RAY)}: {json.dumps(value)}" for name, value in flags.items())
    parts = [f"engine_kwargs: {{{settings}}}"] if flags else []
    return "\n".join(parts + ([f"runtime_env: {{env_vars: {json.dumps(environment)}}}"] if environment else []))


def _container_fields(
    flags: Mapping[str, SettingValue], environment: Mapping[str, str], args: str, env: str
) -> list[str]:
    variables = ", ".join(f"{{name: {name}, value: {json.dumps(value)}}}" for name, value in environment.items())
    parts = [f"{args}: {json.dumps(_arguments(flags, '='))}"] if flags else []
    return parts + ([f"{env}: [{variables}]"] if environment else [])


def _as_kubernetes(flags: Mapping[str, SettingValue], environment: Mapping[str, str]) -> str:
    return "\n".join(_container_fields(flags, environment, "args", "env"))


def _as_model_endpoint(flags: Mapping[str, SettingValue], environment: Mapping[str, str]) -> str:
    return f"inferenceServerCustomization: {{{', '.join(_container_fields(flags, environment, 'cliArgs', 'envVars'))}}}"


def _as_runpod(flags: Mapping[str, SettingValue], environment: Mapping[str, str]) -> str:
    variables = {
        _spell_flag(name, ConfigFormat.RUNPOD): "true" if value is True else value for name, value in flags.items()
    }
    return " ".join(f"{name}={value}" for name, value in {**variables, **environment}.items())


_WRITERS = {
    ConfigFormat.FLAGS: _as_flags,
    ConfigFormat.RAY: _as_ray,
    ConfigFormat.KUBERNETES: _as_kubernetes,
    ConfigFormat.MODEL_ENDPOINT: _as_model_endpoint,
    ConfigFormat.RUNPOD: _as_runpod,
}
