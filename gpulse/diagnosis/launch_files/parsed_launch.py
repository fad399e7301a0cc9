"""Defines `ParsedLaunch`, the result of reading launch settings in any format."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gpulse.common.redaction import mask_text
from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.engine_flags import engine_flag_name
from gpulse.diagnosis.launch import CHECKED_FLAGS, Launch, engine_of_image
from gpulse.diagnosis.launch_redaction import KEPT_VARIABLES

# Marks the place of a variable that the file does not define. No real argument can contain a NUL.
UNRESOLVED = "\0"
_MAX_NOTES = 8
# An unknown value of one of these changes how memory is used. That of a port or a key does not.
_MEMORY_FLAGS = (*CHECKED_FLAGS, "config", "enforce-eager", "hf-overrides", "quantization", "speculative-config")


@dataclass(frozen=True)
class ParsedLaunch:
    """A launch, the format that it was written in, and notes on what was assumed or left out.

    The launch still holds its secrets: pass it through `safe_launch` before storing or showing it.
    """

    launch: Launch
    form: ConfigFormat = ConfigFormat.FLAGS
    version: str | None = None
    notes: list[str] = field(default_factory=list)
    unresolved: frozenset[str] = frozenset()  # flags that are set, but whose value the file does not give
    is_conditional: bool = False  # whether it runs depends on a condition that the file does not settle

    @property
    def is_empty(self) -> bool:
        return self.launch.model is None and not self.launch.flags

    def with_notes(self, *notes: str) -> "ParsedLaunch":
        return replace(self, notes=list(dict.fromkeys([*self.notes, *notes])))

    def with_unknown_arguments(self) -> "ParsedLaunch":
        note = "Some arguments come from a variable that is not in the file, and were left out."
        return replace(self, launch=replace(self.launch, has_unknown_arguments=True)).with_notes(note)

    def without_unresolved(self) -> "ParsedLaunch":
        """Return a copy without the values that depend on an undefined variable, with a note for each."""
        launch = self.launch
        flags = {name: value for name, value in launch.flags.items() if UNRESOLVED not in name + value}
        environment = {name: value for name, value in launch.environment.items() if UNRESOLVED not in value}
        model = None if UNRESOLVED in (launch.model or "") else launch.model
        unresolved = [name for name in launch.flags if name not in flags and re.fullmatch(r"[\w.-]{1,60}", name)]
        names = ["the model"] * (model != launch.model) + [f"--{mask_text(name)}" for name in unresolved]
        names += sorted(KEPT_VARIABLES.intersection(launch.environment).difference(environment))
        notes = [f"The value of {name} is not in the file, so it was left out." for name in names[:_MAX_NOTES]]
        memory_flags = {engine_flag_name(name, launch.engine) for name in _MEMORY_FLAGS}
        dropped = launch.flags.keys() - flags.keys()
        is_unknown = any(UNRESOLVED in name or name.partition(".")[0] in memory_flags for name in dropped)
        resolved = Launch(model, flags, environment, launch.engine, launch.has_unknown_arguments or is_unknown)
        return replace(self, launch=resolved, unresolved=frozenset(unresolved)).with_notes(*notes)


def merge_alternatives(engines: list[ParsedLaunch]) -> list[ParsedLaunch]:
    """Join the launches of one model in a script's branches. A setting on which the branches differ is unknown."""
    merged: list[ParsedLaunch] = []
    for engine in engines:
        last = merged[-1] if merged else None
        if (
            last
            and last.is_conditional
            and (last.launch.engine, last.launch.model) == (engine.launch.engine, engine.launch.model)
        ):
            launch = replace(
                last.launch,
                flags=_agreed(last.launch.flags, engine.launch.flags),
                environment=_agreed(last.launch.environment, engine.launch.environment),
                has_unknown_arguments=last.launch.has_unknown_arguments or engine.launch.has_unknown_arguments,
            )
            notes = ["The script's branches start the engine differently, and the file does not say which one runs."]
            last = replace(last, launch=launch, is_conditional=engine.is_conditional)
            merged[-1] = last.with_notes(*engine.notes, *notes * (launch != engine.launch))
        else:
            merged.append(engine)
    return merged


def _agreed(first: Mapping[str, str], second: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value if first.get(name) == second.get(name) else UNRESOLVED
        for name, value in {**first, **second}.items()
    }


def version_of_image(image: str) -> str | None:
    """Return the engine version in an image's tag, or None.

    A vendor's own numbering, as in nvcr.io/nvidia/vllm:25.09 or LMCache's images, is not an engine version.
    """
    engine = engine_of_image(image)
    tag = image.partition("@")[0].rpartition("/")[2].partition(":")[2]
    major = {"tgi": "[0-3]", "sglang": "[01]"}.get(engine or "", "0")
    match = re.search(rf"(?:^v?|vllm[_-]?v?)({major}\.[0-9]{{1,3}}\.[0-9]{{1,3}})(?![0-9])", tag)
    return match[1] if engine and match and "lmcache/" not in image else None
