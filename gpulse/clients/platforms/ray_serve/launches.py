"""Finds which deployments run an engine, and converts their `engine_kwargs` into launch commands."""

from collections.abc import Iterator, Mapping
from typing import Any

from gpulse.clients.platforms.ray_serve.objects import ServeApplication, ServeDeployment
from gpulse.diagnosis.launch import Launch, LaunchError, format_command, merge
from gpulse.diagnosis.launch_files.documents import as_map, as_text, maps_with
from gpulse.diagnosis.launch_files.ray import launch_of_engine_kwargs, launch_of_llm_config
from gpulse.diagnosis.launch_redaction import safe_launch

_ENGINE_PREFIXES = ("LLMServer:", "LLMDeployment:", "DPServer:", "Prefill:", "Decode:", "SGLangServer:")
_ROLES = {"prefill_config": "Prefill:", "decode_config": "Decode:"}  # both roles serve the same model
_MODEL_KEYS = ("engine_kwargs", "model_loading_config")


def runs_engine(deployment: ServeDeployment) -> bool:
    return deployment.name.startswith(_ENGINE_PREFIXES) or "GPU" in deployment.needs


def launches_of(application: ServeApplication) -> dict[str, str]:
    """Return each deployment's launch command, with secrets masked.

    Ray shows no settings for an application that `serve.run` created, or for settings that are in a separate file.
    """
    app_config = as_map(application.deployed_app_config)
    configs = list(_configs(as_map(app_config.get("args"))))
    chosen = {
        name: config
        for prefix, config in configs
        for name in application.deployments
        if name.startswith(prefix) and name.partition(":")[2] == _deployment_name(config)
    }
    engines = [name for name, deployment in application.deployments.items() if runs_engine(deployment)]
    engines = engines or list(application.deployments)
    if not chosen and len(configs) == len(engines) == 1:
        chosen = {engines[0]: configs[0][1]}
    commands = {name: _command(config, app_config.get("runtime_env")) for name, config in chosen.items()}
    return {name: command for name, command in commands.items() if command}


def _configs(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if any(key in arguments for key in _MODEL_KEYS):
        yield "", arguments
        return
    for name, value in arguments.items():
        yield from ((_ROLES.get(name, ""), config) for config in maps_with(value, *_MODEL_KEYS))


def _deployment_name(config: Mapping[str, Any]) -> str:
    model = as_text(as_map(config.get("model_loading_config")).get("model_id"))
    return as_text(as_map(config.get("deployment_config")).get("name")) or model.replace("/", "--").replace(".", "_")


def _command(config: Mapping[str, Any], shared_runtime_env: object) -> str | None:
    if "sglang" in as_text(config.get("server_cls")).lower():  # its engine_kwargs are not vLLM's
        return None
    try:
        shared = Launch(environment=launch_of_engine_kwargs(None, None, shared_runtime_env).environment)
        return format_command(safe_launch(merge(shared, launch_of_llm_config(config))))
    except LaunchError:
        return None
