"""Decides what gpulse may send to an endpoint. Watching must cost its owner nothing unless they opt in."""

from endpoints.models import Replica
from gpulse.clients.addresses import is_billed
from gpulse.clients.engines.generic import PlainHttp


def why_not_checked(replica: Replica) -> str | None:
    """Return why nothing at all may be sent to this replica, or None if it gets health checks."""
    spec, url = replica.endpoint.spec, replica.url
    if replica.hold:
        return replica.hold
    if spec.probe == "off":
        return "probing is off"
    if is_billed(url) and spec.probe != "generate":
        return "not probed, since any request to RunPod can wake a billed worker; `probe: generate` opts in"
    return None


def is_timed_by_checks(replica: Replica) -> bool:
    """Return whether this is a plain HTTP server, whose health check's response time stands in for a probe's."""
    spec, identity = replica.endpoint.spec, replica.observation.identity
    is_plain = identity is not None and identity.engine == PlainHttp.name
    return is_plain and not replica.is_gateway and not (spec.probe == "generate" and spec.model)


def why_no_generation(replica: Replica) -> str | None:
    """Return the permanent reason why the replica's latency is not measured, or None.

    `model_to_probe` handles the temporary reasons.
    """
    spec, observation = replica.endpoint.spec, replica.observation
    if is_timed_by_checks(replica):
        return why_not_checked(replica)
    if replica.is_gateway and spec.probe == "auto" and not spec.ray_serve:
        return why_not_checked(replica) or "its replicas are probed instead; `probe: generate` also goes through it"
    snapshot = replica.endpoint.platform.snapshot if replica.is_gateway and spec.probe == "auto" else None
    if snapshot and snapshot.scales_to_zero:
        return why_not_checked(replica) or "a probe would keep it from scaling to zero; `probe: generate` opts in"
    if replica.is_gateway and spec.probe == "auto" and snapshot is None:
        return why_not_checked(replica) or "its platform has not said whether it scales to zero"
    if spec.probe == "passive":
        return "`probe: passive` sends no requests for tokens"
    identity = observation.identity
    if spec.probe == "auto" and identity and identity.loads_on_demand:
        return why_not_checked(replica) or (
            "a probe would load a model or keep it loaded, so a hung one does not show; `probe: generate` opts in"
        )
    if spec.probe == "auto" and not (identity and (identity.is_free_to_probe or spec.ray_serve)):
        return why_not_checked(replica) or "`probe: auto` generates only on a detected self-hosted engine"
    if not spec.model and not (identity and identity.models):
        return why_not_checked(replica) or "the server lists no model to probe: set `model`, or `api_key`"
    return why_not_checked(replica)


def model_to_probe(replica: Replica) -> str | None:
    """Return the model to send a generation probe to now, or None if none should be sent."""
    spec, observation = replica.endpoint.spec, replica.observation
    if why_no_generation(replica) or is_timed_by_checks(replica) or not observation.is_answering:
        return None
    if observation.metrics and observation.metrics.asleep:
        return None
    return spec.model or (observation.identity.models[0] if observation.identity else None)
