"""`xid` and `sxid`: the driver reported an error of a GPU, of an application on a GPU, or of an NVSwitch."""

from collections import defaultdict
from functools import partial
from typing import cast

from fleet.models import Event, Gpu, Node
from gpulse.alerts.models import Severity
from gpulse.alerts.rules.base import Facts, Finding, NoFinding, Verdict, clock
from gpulse.alerts.rules.hardware.attribution import MOST_LISTED, by_owner, endpoint_of, events_by_node
from gpulse.alerts.rules.hardware.readings import KERNEL_LOG, cards_of, identify
from gpulse.diagnosis.xids import NAMES_ONLY_THE_CALLER, Side
from gpulse.protocol.report import XidEvent

_GRADES = {Side.HARDWARE: ("hardware-fault", Severity.CRITICAL), Side.UNCLEAR: ("possible-fault", Severity.WARNING)}


class Xid:
    name = "xid"
    waits_for_pending = False

    def evaluate(self, context: Facts) -> dict[str, Verdict]:
        verdicts: dict[str, Verdict] = {}
        by_node = events_by_node(context, "xid")
        for node in context.picture.nodes:
            events = [event for event in by_node[node.pk] if not _xid(event).nvswitch]
            on_card = defaultdict(list)
            for event in events:
                on_card[_xid(event).gpu_uuid].append(event)
            for gpu, reading in cards_of(node, context):
                quiet = NoFinding.CLEAR if reading else NoFinding.CANNOT_TELL
                verdicts[f"gpu:{gpu.uuid}"] = _of_card(node, gpu, on_card.pop(gpu.uuid, [])) or quiet
            # A GPU that failed before the agent started is known only by its PCI address.
            unplaced = on_card[None]
            verdicts[f"node:{node.pk}"] = _of_card(node, None, unplaced) or _quiet(node, context)
            own = [event for event in events if _side(event) == Side.APPLICATION]
            verdicts |= by_owner(self, node, own, context, partial(_of_application, node, context))
        return verdicts


class Sxid:
    name = "sxid"
    waits_for_pending = False

    def evaluate(self, context: Facts) -> dict[str, Verdict]:
        by_node = events_by_node(context, "xid")
        return {
            f"node:{node.pk}": _of_switch(node, by_node[node.pk]) or _quiet(node, context)
            for node in context.picture.nodes
        }


def _of_card(node: Node, gpu: Gpu | None, events: list[Event]) -> Finding | None:
    side = Side.HARDWARE if Side.HARDWARE in map(_side, events) else Side.UNCLEAR
    if not (faults := [event for event in events if _side(event) == side]):
        return None
    first = _xid(faults[0])
    gpu_name = gpu.label if gpu else f"GPU at {first.pci_address or 'an unknown address'}"
    evidence = [*([identify(gpu)] if gpu else []), *_listed(events)]
    if first.owner and first.xid in NAMES_ONLY_THE_CALLER:
        evidence.append(f"The log names {first.owner.description}, which was only the caller and is not the cause.")
    return Finding(
        *_GRADES[side],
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


def _of_application(node: Node, context: Facts, events: list[Event]) -> Finding:
    first = _xid(events[0])
    who = first.owner.description if first.owner else "An unknown program"
    gpu = next((gpu for gpu in node.cards if gpu.uuid == first.gpu_uuid), None)
    unnamed = [] if first.owner or first.line else ["Only the kernel log names the process, and it was not read."]
    return Finding(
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


def _of_switch(node: Node, events: list[Event]) -> Finding | None:
    if not (fatal := [event for event in events if _xid(event).nvswitch and _xid(event).fatal]):
        return None
    first = _xid(fatal[0])
    return Finding(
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


def _quiet(node: Node, context: Facts) -> NoFinding:
    return NoFinding.CLEAR if node.is_live(context.now) else NoFinding.CANNOT_TELL


def _listed(events: list[Event]) -> list[str]:
    """Return one line of evidence for each Xid number, with the time of its first occurrence."""
    firsts = sorted({_xid(event).xid: event for event in reversed(events)}.values(), key=lambda event: event.at)
    return [
        f"At {clock(event.at)}, {_xid(event).title} ({_side(event)}): {_xid(event).explanation.meaning}."
        for event in firsts[:MOST_LISTED]
    ]


def _lines(events: list[Event]) -> list[str]:
    return [line for event in events if (line := _xid(event).line)][:MOST_LISTED]


def _xid(event: Event) -> XidEvent:
    return cast(XidEvent, event.details)


def _side(event: Event) -> Side:
    return _xid(event).explanation.side
