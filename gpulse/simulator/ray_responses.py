"""Builds parts of the Ray Serve dashboard's responses, in the format of Ray 2.61."""

import hashlib
from typing import Any

Json = dict[str, Any]
ROUTER = "OpenAiIngress"


def actor_id(replica_id: str) -> str:
    return hashlib.sha256(replica_id.encode()).hexdigest()[:32]


def replica(
    name: str, state: str = "RUNNING", *, at: float, address: str | None, pid: int = 4100, version: str = "v1"
) -> Json:
    """Return a replica. One with no address has not been scheduled yet."""
    placed = {"node_ip": address, "pid": pid, "actor_id": actor_id(name)} if address else {}
    return {"replica_id": name, "state": state, "start_time_s": at, "version": version, **placed}


def deployment(name: str, replicas: list[Json], **fields: Any) -> Json:
    return {
        "name": name,
        "status": "HEALTHY",
        "status_trigger": "CONFIG_UPDATE_COMPLETED",
        "message": "",
        "target_num_replicas": 1,
        "target_version": "v1",
        "required_resources": {"CPU": 1},
        "deployment_config": {"health_check_timeout_s": 30.0},
        "replicas": replicas,
        "recent_dead_replicas": [],
    } | fields


def engine_deployment(model: str, replicas: list[Json], **fields: Any) -> Json:
    return deployment("LLMServer:" + model.replace("/", "--").replace(".", "_"), replicas, **fields)


def llm_config(model: str, **engine_kwargs: Any) -> Json:
    return {"model_loading_config": {"model_id": model}, "engine_kwargs": engine_kwargs}


def application(name: str, deployments: list[Json], llm_configs: list[Json], *, at: float, **fields: Any) -> Json:
    present = {deployment["status"] for deployment in deployments}
    statuses = {"DEPLOY_FAILED": "DEPLOY_FAILED", "UNHEALTHY": "UNHEALTHY", "UPDATING": "DEPLOYING"}
    return {
        "name": name,
        "status": next((status for cause, status in statuses.items() if cause in present), "RUNNING"),
        "message": "",
        "last_deployed_time_s": at,
        "deployed_app_config": {"import_path": "ray.serve.llm:build_openai_app", "args": {"llm_configs": llm_configs}},
        "deployments": {deployment["name"]: deployment for deployment in deployments},
    } | fields


def cluster(*applications: Json) -> Json:
    return {
        "controller_info": {"actor_name": "SERVE_CONTROLLER_ACTOR"},
        "proxies": {"head": {"status": "HEALTHY"}},
        "applications": {app["name"]: app for app in applications},
    }


def start_failure(replica_id: str, error: str, retries_left: int) -> str:
    preamble = (
        f"A replica failed to start with exception. Retrying {retries_left} more time(s)."
        if retries_left
        else "The deployment failed to start 3 times in a row. This may be due to a problem with its constructor or"
        " initial health check failing. See controller logs for details."
    )
    return (
        f"{preamble} Error:\n\x1b[36mray::ServeReplica:llm:LLMServer.initialize_and_get_metadata()\x1b[39m"
        f" (pid=4100, actor_id={actor_id(replica_id)})\n"
        "RuntimeError: Traceback (most recent call last):\n"
        '  File "ray/serve/_private/replica.py", line 1870, in initialize\n'
        f"    await self._user_callable_wrapper.initialize_callable()\n{error}"
    )
