"""What a node says now. A silent or paused node, and a card that cannot be read, say nothing."""

from collections.abc import Iterator, Mapping, Sequence

from pydantic import BaseModel

from fleet.models import Gpu, Node
from gpulse.alerts.rule_overrides import Threshold
from gpulse.alerts.rules.base import Facts, NoFinding, Rule
from gpulse.protocol import report as schema

KERNEL_LOG = "sudo dmesg -T | grep -i -E 'NVRM|Xid'"
BOOT_MINUTES = Threshold(10, "Time after a boot in which it may still be coming up", most=1440)
_MIN_LOAD_PERCENT = 10


class _Faulty(BaseModel):
    names: list[str] = []


def report_of(node: Node, facts: Facts) -> schema.Report | None:
    return node.report if node.is_live(facts.now) and not node.paused_until else None


def cards_of(node: Node, facts: Facts) -> Iterator[tuple[Gpu, schema.Gpu | None]]:
    report = report_of(node, facts)
    readings = {gpu.uuid: gpu for gpu in report.gpus if gpu.status == "ok"} if report else {}
    for gpu in node.cards:
        yield gpu, readings.get(gpu.uuid)


def is_booting(rule: Rule, node: Node, facts: Facts) -> bool:
    uptime = node.report.host.uptime_seconds if node.report else None
    return uptime is not None and uptime < 60 * (facts.limit(rule, "boot_minutes", node=node.name) or 0)


def is_idle(reading: schema.Gpu) -> bool:
    """Whether the GPU is known to be at rest. Under MIG it gives no utilization, and only its idle flag can tell."""
    is_unused = reading.utilization_percent is not None and reading.utilization_percent < _MIN_LOAD_PERCENT
    return is_unused or "idle" in (reading.throttle_reasons or ())


def faulty_parts(rule: Rule, subject: str, faults: Mapping[str, bool | None], facts: Facts) -> list[str] | NoFinding:
    """For one incident about several parts. It is clear only once each part that was at fault is seen to be well."""
    kept = facts.memory.recall(rule.name, f"faulty:{subject}", _Faulty)
    kept.names = sorted(name for name, fault in faults.items() if fault or (fault is None and name in kept.names))
    if faulty := [name for name, fault in faults.items() if fault]:
        return faulty
    return NoFinding.CLEAR if False in faults.values() and not kept.names else NoFinding.CANNOT_TELL


def identify(gpu: Gpu) -> str:
    return f"It is the {gpu.name or 'card'} at {gpu.pci_bus_id or 'an unknown address'}, {gpu.uuid}."


def name_cards(node: Node, uuids: Sequence[str]) -> str:
    return f"{node.name} {', '.join(gpu.label for gpu in node.cards if gpu.uuid in uuids)}"


def only(uuids: Sequence[str]) -> str | None:
    return uuids[0] if len(uuids) == 1 else None
