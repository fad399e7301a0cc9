"""The fields of `/api/serve/applications/` that gpulse reads. All other fields are dropped during parsing."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

Resources = dict[str, float]
Message = Annotated[str, BeforeValidator(lambda text: text or ""), Field(repr=False)]  # not masked yet
Seconds = Annotated[float, Field(ge=0, lt=1e11)]  # Unix time, on Ray's clock


class _ServeObject(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, hide_input_in_errors=True)


class ServeReplica(_ServeObject):
    replica_id: str
    state: Literal["STARTING", "UPDATING", "RECOVERING", "RUNNING", "STOPPING", "STOPPED", "PENDING_MIGRATION"]
    pid: int | None = None
    node_ip: str | None = None
    actor_id: str | None = None
    start_time_s: Seconds = 0
    version: str | None = None

    @property
    def is_serving(self) -> bool:
        return self.state in ("RUNNING", "PENDING_MIGRATION")

    @property
    def is_stopping(self) -> bool:
        return self.state in ("STOPPING", "STOPPED")


class Autoscaling(_ServeObject):
    min_replicas: int = 1


class DeploymentConfig(_ServeObject):
    autoscaling_config: Autoscaling | None = None
    health_check_timeout_s: float | None = None


class ServeDeployment(_ServeObject):
    name: str
    status: Literal["UPDATING", "HEALTHY", "UNHEALTHY", "DEPLOY_FAILED", "UPSCALING", "DOWNSCALING"]
    status_trigger: str = ""
    message: Message = ""
    target_num_replicas: Annotated[int, Field(ge=0)]
    target_version: str | None = None
    required_resources: dict[str, Any] = {}
    deployment_config: DeploymentConfig = DeploymentConfig()
    replicas: list[ServeReplica]
    recent_dead_replicas: list[ServeReplica] = []

    @property
    def has_failed(self) -> bool:
        return self.status in ("UNHEALTHY", "DEPLOY_FAILED")

    @property
    def needs(self) -> Resources:
        """Return the resources of one replica.

        Ray omits the replica's placement group, which is where an LLM replica requests its GPUs.
        """
        own = {name: count for name, count in self.required_resources.items() if isinstance(count, int | float)}
        return sum_resources([own])

    def is_current(self, replica: ServeReplica) -> bool:
        return replica.version == self.target_version


class ServeApplication(_ServeObject):
    name: str
    status: Literal["NOT_STARTED", "DEPLOYING", "DEPLOY_FAILED", "RUNNING", "UNHEALTHY", "DELETING"]
    message: Message = ""
    last_deployed_time_s: Seconds = 0
    deployed_app_config: dict[str, Any] | None = Field(None, repr=False)  # contains secrets; never stored
    deployments: dict[str, ServeDeployment]

    @property
    def failed_to_build(self) -> bool:
        """Return whether the latest config failed to build. The previous config's deployments may still run."""
        return self.status == "DEPLOY_FAILED" and not any(
            deployment.has_failed for deployment in self.deployments.values()
        )


class ServeProxy(_ServeObject):
    status: str = ""


class ControllerHealth(_ServeObject):
    timestamp: Seconds | None = None


class ServeCluster(_ServeObject):
    applications: dict[str, dict[str, Any]] = Field(repr=False)  # only the watched application is validated
    proxies: dict[str, ServeProxy]
    controller_info: dict[str, Any] = {}
    controller_health_metrics: ControllerHealth | None = None


def sum_resources(bundles: list[Resources]) -> Resources:
    names = dict.fromkeys(name for bundle in bundles for name, count in bundle.items() if count > 0)
    return {name: sum(bundle.get(name, 0) for bundle in bundles) for name in names}
