"""`xid` and `sxid`: the driver reported an error of a GPU, of an application on a GPU, or of an NVSwitch."""

from collections import defaultdict
from functools import partial
from typing import cast

from fleet.models import Event, Gpu, Node
from gpulse.alerts.models import Severity
from gpulse.alerts.rules.base import AlertFinding, NoFinding, RuleContext, RuleVerdict, utc_text
from gpulse.alerts.rules.hardware.attribution import MAX_LISTED, by_owner, endpoint_of, events_by_node
from gpulse.alerts.rules.hardware.readings import KERNEL_LOG, identify, readable_gpus
from gpulse.diagnosis.xids import XIDS_NAMING_ONLY_THE_CALLER, FaultSource
from gpulse.protocol.report import XidEvent

_CAUSE_AND_SEVERITY = {
    FaultSource.HARDWARE: ("hardware-fault", Severity.CRITICAL),
    FaultSource.UNCLEAR: ("possible-fault", Severity.WARNING),
}


class XidRule:
    name = "xid"
    waits_for_pending = False
    is_urgent = True

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        verdicts: dict[str, RuleVerdict] = {}
        by_node = events_by_node(context, "xid")
        for node in context.nodes_among(self, by_node):
            events = [event for event in by_node[node.pk] if not _xid(event).nvswitch]
            on_card = defaultdict(list)
            for event in events:
                on_card[_xid(event).gpu_uuid].append(event)
            for gpu, reading in readable_gpus(node, context):
                quiet = NoFinding.CLEAR if reading else NoFinding.CANNOT_TELL
                verdicts[f"gpu:{gpu.uuid}"] = _of_gpu(node, gpu, on_card.pop(gpu.uuid, [])) or quiet
            # A GPU that failed before the agent started is known only by its PCI address.
            unplaced = on_card[None]
            verdicts[f"node:{node.pk}"] = _of_gpu(node, None, unplaced) or _quiet(node, context)
            own = [event for event in events if _side(event) == FaultSource.APPLICATION]
            verdicts |= by_owner(self, node, own, context, partial(_of_application, node, context))
        return verdicts


class SxidRule:
    name = "sxid"
    waits_for_pending = False
    is_urgent = True

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        by_node = events_by_node(context, "xid")
        return {
            f"node:{node.pk}": _of_switch(node, by_node[node.pk]) or _quiet(node, context)
            for node in context.nodes_among(self, by_node)
        }


def _of_gpu(node: Node, gpu: Gpu | None, events: list[Event]) -> AlertFinding | None:
    side = FaultSource.HARDWARE if FaultSource.HARDWARE in map(_side, events) else FaultSource.UNCLEAR
    if not (faults := [event for event in events if _side(event) == side]):
        return None
    first = _xid(faults[0])
    gpu_name = gpu.label if gpu else f"GPU at {first.pci_address or 'an unknown address'}"
    evidence = [*([identify(gpu)] if gpu else []), *_listed(events)]
    if first.owner and first.xid in XIDS_NAMING_ONLY_THE_CALLER:
        evidence.append(f"The log names {first.owner.description}, which was only the caller and is not the cause.")
    return AlertFinding(
        *_CAUSE_AND_SEVERITY[side],
        f"{node.name} {gpu_name} reported {first.title}: {first.explanation.meaning}",
        evidence,
        " ".join(dict.fromkeys(_xid(event).explanation.action for event in faults)),
        KERNEL_LOG,
        figures={"xid": first.xid, "events": len(faults)},
        log_lines=_lines(events),
        node=node.name,
        gpu=gpu.uuid if gpu else None,
        happened_at=faults[-1].at,
    )


def _of_application(node: Node, context: RuleContext, events: list[Event]) -> AlertFinding:
    first = _xid(events[0])
    who = first.owner.description if first.owner else "An unknown program"
    gpu = next((gpu for gpu in node.known_gpus if gpu.uuid == first.gpu_uuid), None)
    unnamed = [] if first.owner or first.line else ["Only the kernel log names the process, and it was not read."]
    return AlertFinding(
        "application-fault",
        Severity.INFO,
        f"{who} caused {first.title} on {node.name}{f' {gpu.label}' if gpu else ''}: {first.explanation.meaning}",
        [*_listed(events), *unnamed],
        first.explanation.action,
        figures={"xid": first.xid, "events": len(events)},
        log_lines=_lines(events),
        endpoint=endpoint_of(first.owner, node, context),
        node=node.name,
        gpu=gpu.uuid if gpu else None,
        happened_at=events[-1].at,
    )


def _of_switch(node: Node, events: list[Event]) -> AlertFinding | None:
    if not (fatal := [event for event in events if _xid(event).nvswitch and _xid(event).fatal]):
        return None
    first = _xid(fatal[0])
    return AlertFinding(
        "nvswitch-fault",
        Severity.CRITICAL,
        f"{node.name}'s NVSwitch at {first.pci_address or 'an unknown address'} reported the fatal {first.title}",
        _listed(fatal),
        first.explanation.action,
        KERNEL_LOG,
        figures={"sxid": first.xid, "events": len(fatal)},
        log_lines=_lines(fatal),
        node=node.name,
        happened_at=fatal[-1].at,
    )


def _quiet(node: Node, context: RuleContext) -> NoFinding:
    return NoFinding.CLEAR if node.is_live(context.now) else NoFinding.CANNOT_TELL


def _listed(events: list[Event]) -> list[str]:
    """Return one line of evidence for each Xid number, with the time of its first occurrence."""
    firsts = sorted({_xid(event).xid: event for event in reversed(events)}.values(), key=lambda event: event.at)
    return [
        f"At {utc_text(event.at)}, {_xid(event).title} ({_side(event)}): {_xid(event).explanation.meaning}."
        for event in firsts[:MAX_LISTED]
    ]


def _lines(events: list[Event]) -> list[str]:
    return [line for event in events if (line := _xid(event).line)][:MAX_LISTED]


def _xid(event: Event) -> XidEvent:
    return cast(XidEvent, event.details)


def _side(event: Event) -> FaultSource:
    return _xid(event).explanation.side
