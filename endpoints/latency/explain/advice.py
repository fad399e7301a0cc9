"""The changes of settings that make a replica faster or let it run more requests, in the engine's own names."""

from collections.abc import Iterable
from dataclasses import replace

from endpoints.latency.explain.inputs import Comparison
from endpoints.latency.explain.signals import CONCURRENCY_FLAG
from endpoints.snapshot import ReplicaView
from gpulse.diagnosis.changes import Advice
from gpulse.diagnosis.engine_flags import ENGINE_FLAG_NAMES

_TARGET_KV = 0.75
_MAX_SUGGESTED_LIMIT = 256

LARGER_KV_CACHE = Advice(
    "Give the KV cache more memory, or add replicas.",
    other_settings=("kv-cache-dtype", "gpu-memory-utilization", "tensor-parallel-size"),
)
FASTER_REPLICA = Advice(
    "Use faster GPUs, more GPUs for each replica or a quantized model, or else relax the objective.",
    other_settings=("tensor-parallel-size", "quantization", "max-num-batched-tokens"),
)


def raise_limit(value: int) -> Advice:
    return Advice(f"Raise the limit on running requests to about {value}.", {CONCURRENCY_FLAG: value})


def suggested_limit(present: int, kv_usage: float | None) -> int:
    """Return the limit that would fill three quarters of the KV cache, but no more than a few times the present one."""
    value = min(present * _TARGET_KV / kv_usage if kv_usage else 2 * present, max(8 * present, 32))
    value = max(min(value, _MAX_SUGGESTED_LIMIT), present + 1)
    return int(value // 4 * 4 if value // 4 * 4 > max(present, 4) else value)


def knows_flags(comparison: Comparison) -> bool:
    return comparison.engine in (None, "vllm", *ENGINE_FLAG_NAMES)


def common_version(replicas: Iterable[ReplicaView]) -> str | None:
    """Return the engine version of the replicas, or None if it is unknown or they differ."""
    versions = {version for replica in replicas if (version := _version(replica))}
    return versions.pop() if len(versions) == 1 else None


def _version(replica: ReplicaView) -> str | None:
    """Return the engine's version, from the server itself, or else from its agent or its platform."""
    sources = (replica.observation.identity, *(engine.details for engine in replica.engines), replica.instance)
    return next((source.version for source in sources if source and source.version), None)


def spell(advice: Advice, comparison: Comparison) -> str:
    """Return the advice's text with its settings, as this release of the engine and its platform spell them."""
    advice = replace(advice, version=comparison.version)
    return advice.fix(comparison.config_format, comparison.engine) if knows_flags(comparison) else advice.text
