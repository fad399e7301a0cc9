"""Reads launch settings from a ModelEndpoint of VMware Private AI Services."""

from collections.abc import Mapping
from typing import Any

from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.launch import Launch, LaunchError, merge, read_flags
from gpulse.diagnosis.launch_files.documents import as_list, as_map, as_text, as_variables, maps_with
from gpulse.diagnosis.launch_files.parsed_launch import ParsedLaunch, version_of_image

_CUSTOMIZATION = "inferenceServerCustomization"


def read_document(document: object) -> list[ParsedLaunch]:
    specs = list(maps_with(document, _CUSTOMIZATION, "routingName", "virtualMachineClassName", "cliArgs"))
    engines = [_read(spec) for spec in specs if as_text(spec.get("engine")).lower() in ("", "vllm")]
    if specs and not engines:
        raise LaunchError("the ModelEndpoint's engine is not vLLM, so its settings cannot be read")
    return engines


def _read(spec: Mapping[str, Any]) -> ParsedLaunch:
    custom = as_map(spec.get(_CUSTOMIZATION, spec))
    served = as_text(spec.get("routingName"))
    named = Launch(
        as_text(as_map(spec.get("model")).get("ociRef")) or None,
        {"served-model-name": served} if served else {},
        as_variables(custom.get("envVars")),
    )
    arguments = [as_text(word) for word in as_list(custom.get("cliArgs"))]
    version = version_of_image(as_text(custom.get("engineImage")))
    return ParsedLaunch(merge(named, read_flags(arguments, "vllm")), ConfigFormat.MODEL_ENDPOINT, version)
