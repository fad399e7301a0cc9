"""Runs the restart check over the fleet, and lists the engines and endpoints that it cannot check."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from endpoints.memory.breakdowns import EngineMemory, FleetMemory
from endpoints.snapshot import EndpointView, FleetSnapshot, ReplicaView
from fleet.naming import describe_engine
from gpulse.common.errors import InputError
from gpulse.diagnosis.launch import UTILIZATION, LaunchError
from gpulse.diagnosis.launch.llama import LLAMA_ENGINES
from gpulse.diagnosis.memory.fit import FitVerdict
from gpulse.diagnosis.memory.fit_request import checked_version
from gpulse.diagnosis.memory.reconstruction import reconstruct
from gpulse.diagnosis.memory.reported_defaults import GivenSettings
from gpulse.diagnosis.memory.restart_check import RestartCheck, RestartCheckOut, check_restart
from gpulse.diagnosis.memory.settings import NEWEST_VLLM

_WORST_FIRST = [FitVerdict.WILL_NOT_START, FitVerdict.UNCERTAIN, FitVerdict.STARTS]


@dataclass(frozen=True)
class CheckedEngine:
    engine: EngineMemory
    check: RestartCheck
    kv_tokens: int | None  # before the restart
    version_after: str | None  # the release that the restart would run

    @property
    def name(self) -> str:
        return self.engine.occupant.tenant.name

    @property
    def verdict(self) -> FitVerdict:
        return self.check.verdict

    def describe(self) -> RestartCheckOut:
        engine, check, tenant = self.engine, self.check, self.engine.occupant.tenant
        advice = replace(check.advice, version=self.version_after) if check.advice else None
        safe_utilization = advice.flags.get(UTILIZATION) if advice else None
        return RestartCheckOut(
            name=tenant.name,
            endpoint=engine.endpoint_name,
            node=engine.node.name,
            engine=tenant.engine,
            version=tenant.version,
            verdict=check.verdict,
            cause=check.cause,
            reason=check.reason,
            fix=advice.text if advice else None,
            change=(advice.change(engine.config_format, tenant.engine) if advice else None) or None,
            safe_utilization=safe_utilization if isinstance(safe_utilization, float) else None,
            kv_tokens=self.kv_tokens,
            kv_tokens_after=check.kv_tokens,
        )


@dataclass(frozen=True)
class UncheckedEngine:
    """An endpoint, a replica or an engine whose GPUs gpulse cannot see."""

    name: str
    endpoint: EndpointView | None
    node: str | None
    reason: str
    verdict = FitVerdict.UNCERTAIN

    def describe(self) -> RestartCheckOut:
        return RestartCheckOut(
            name=self.name,
            endpoint=self.endpoint.row.name if self.endpoint else None,
            node=self.node,
            engine=self.endpoint.engine if self.endpoint else None,
            verdict=self.verdict,
            reason=f"Cannot tell: {self.reason}.",
        )


def check_restarts(snapshot: FleetSnapshot, version_text: str) -> list[CheckedEngine | UncheckedEngine]:
    """Check whether each engine would start again, worst first. `version_text` names a vLLM upgrade."""
    try:
        version = checked_version(version_text) or (NEWEST_VLLM if version_text.strip() else None)
    except LaunchError as error:
        raise InputError(str(error)) from None
    engines = FleetMemory(snapshot).engines
    rows: list[CheckedEngine | UncheckedEngine] = [_check_engine(engine, version) for engine in engines]
    rows += _unchecked(snapshot, engines)
    return sorted(rows, key=lambda row: (_WORST_FIRST.index(row.verdict), isinstance(row, UncheckedEngine), row.name))


def _check_engine(engine: EngineMemory, version: str | None) -> CheckedEngine:
    # `engine.reconstruction` would keep every engine's until the end, for the garbage collector to scan.
    reconstruction = reconstruct(engine.evidence())
    tenant, process, replica = engine.occupant.tenant, engine.occupant.engine, engine.occupant.replica
    knows_settings = tenant.settings_known or reconstruction.record.launch.utilization is not None
    declared = replica.declared_launch if replica else None
    is_complete = bool((process and process.details.flags_complete) or (declared and declared.is_complete))
    given = GivenSettings(tenant.launch, is_complete)
    check = check_restart(reconstruction, version, knows_settings=knows_settings, given=given)
    target = version if reconstruction.record.launch.engine == "vllm" else None
    return CheckedEngine(engine, check, reconstruction.reported_tokens, target or tenant.version)


def _unchecked(snapshot: FleetSnapshot, checked: Sequence[EngineMemory]) -> Iterator[UncheckedEngine]:
    checked_replicas = {engine.occupant.replica.row.pk for engine in checked if engine.occupant.replica}
    for endpoint in snapshot.endpoints:
        replicas = [replica for replica in endpoint.replicas if replica.runs_engine]
        if not replicas:
            yield UncheckedEngine(endpoint.row.name, endpoint, None, "it has no replica that an agent could see")
        for replica in replicas:
            if replica.row.pk not in checked_replicas:
                node = replica.node.name if replica.node else None
                yield UncheckedEngine(replica.name, endpoint, node, _why_unchecked(replica, snapshot))
    linked = snapshot.replicas_by_engine()
    for engine in snapshot.engines:
        if engine.ended_at is None and engine.pk not in linked and not engine.node.is_live(snapshot.now):
            yield UncheckedEngine(describe_engine(engine.details), None, engine.node.name, "its node is not reporting")


def _why_unchecked(replica: ReplicaView, snapshot: FleetSnapshot) -> str:
    if (engine := replica.endpoint.engine) in LLAMA_ENGINES:
        return f"it runs {engine}, whose memory gpulse does not model"
    if replica.node is None:
        return "no agent sees its engine, so its GPUs are not known. Run `gpulse agent` on its node"
    if not replica.node.is_live(snapshot.now):
        return "its node is not reporting"
    if replica.launches and not replica.engines:
        return "the engine that the agent last saw has exited"
    return "the agent on its node does not see it on a GPU"
