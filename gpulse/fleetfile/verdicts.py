"""What `gpulse check` answers."""

from collections.abc import Iterable

from pydantic import BaseModel, ConfigDict, computed_field

from endpoints.models import State
from endpoints.snapshot import EndpointView
from endpoints.state.status import READY
from gpulse.alerts.models import Incident, Severity

HEALTHY = (*READY, State.SCALED_TO_ZERO, State.STARTING)
_BY_URGENCY = [Severity.CRITICAL, Severity.WARNING, Severity.INFO]


class FindingOut(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    rule: str
    cause: str
    severity: str
    summary: str
    evidence: list[str]
    fix: str
    snippet: str
    figures: dict[str, int | float | str | None]


class ReplicaOut(BaseModel):
    name: str
    url: str | None
    state: str
    reason: str | None


class EndpointOut(BaseModel):
    name: str
    engine: str | None
    state: str
    reason: str | None
    ttft_ms: float | None
    replicas: list[ReplicaOut]
    findings: list[FindingOut]
    skipped: bool  # the file itself says not to probe it

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        is_critical = any(finding.severity == Severity.CRITICAL for finding in self.findings)
        return (self.state in HEALTHY or self.skipped) and not is_critical


class NodeOut(BaseModel):
    name: str
    problem: str | None
    findings: list[FindingOut]


class Verdicts(BaseModel):
    endpoints: list[EndpointOut]
    nodes: list[NodeOut]


def findings_of(incidents: Iterable[Incident | FindingOut]) -> list[FindingOut]:
    findings = [FindingOut.model_validate(incident) for incident in incidents]
    return sorted(findings, key=lambda finding: _BY_URGENCY.index(Severity(finding.severity)))


def describe(view: EndpointView, incidents: Iterable[Incident], *, skipped: bool) -> EndpointOut:
    return EndpointOut(
        name=view.row.name,
        engine=view.engine,
        state=view.row.state,
        reason=view.row.state_reason or None,
        ttft_ms=view.latency("ttft_ms"),
        replicas=[
            ReplicaOut(name=row.key, url=row.url or None, state=row.state, reason=row.state_reason or None)
            for row in (replica.row for replica in view.replicas)
        ],
        findings=findings_of(incident for incident in incidents if incident.endpoint == view.row.name),
        skipped=skipped,
    )
