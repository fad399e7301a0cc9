"""Reads launch settings from a Ray Serve config: a whole one, one inside a RayService, or one model's part."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.launch import Launch, LaunchError, merge
from gpulse.diagnosis.launch_files.documents import as_map, as_text, as_variables, load_documents, maps_with
from gpulse.diagnosis.launch_files.parsed_launch import ParsedLaunch
from gpulse.diagnosis.launch_files.vllm_config import launch_of_settings

_MODEL_KEYS = ("engine_kwargs", "model_loading_config")
_MAX_MODELS = 50


def embedded_documents(documents: list[Any]) -> list[Any]:
    """Parse the configs that RayServices hold as strings. They are loaded together, so one size limit covers all."""
    texts = [as_text(service["serveConfigV2"]) for service in maps_with(documents, "serveConfigV2")]
    try:
        return load_documents("\n---\n".join(texts))
    except LaunchError as error:
        raise LaunchError(f"in serveConfigV2, {error}") from None


def read_document(document: object) -> list[ParsedLaunch]:
    applications = list(maps_with(document, "import_path", "args", *_MODEL_KEYS))
    configs = [(config, outer) for outer in applications for config in maps_with(outer, *_MODEL_KEYS)]
    if not configs and any(maps_with(document, "llm_configs")):
        raise LaunchError("llm_configs only names other files: give the one that holds engine_kwargs")
    return [
        ParsedLaunch(
            merge(Launch(environment=_variables(outer.get("runtime_env"))), launch_of_llm_config(config)),
            ConfigFormat.RAY,
        )
        for config, outer in configs[:_MAX_MODELS]
    ]


def launch_of_llm_config(config: Mapping[str, Any]) -> Launch:
    """Return the launch that one entry of `llm_configs` describes."""
    return launch_of_engine_kwargs(*map(config.get, ("engine_kwargs", "model_loading_config", "runtime_env")))


def launch_of_engine_kwargs(
    engine_kwargs: object, model_loading_config: object = None, runtime_env: object = None
) -> Launch:
    """Build a launch from Ray's config blocks, which may have any type.

    The values are not validated, and secrets are not removed.
    """
    loading = as_map(model_loading_config)
    source, served = loading.get("model_source"), as_text(loading.get("model_id"))
    model = as_text(source.get("bucket_uri") if isinstance(source, Mapping) else source) or served
    named = Launch(model or None, {"served-model-name": served} if served != model and served else {})
    return replace(merge(named, launch_of_settings(as_map(engine_kwargs))), environment=_variables(runtime_env))


def _variables(runtime_env: object) -> dict[str, str]:
    return as_variables(as_map(runtime_env).get("env_vars"))
