"""The driver reported an error: a card's own, an application's on a card, or an NVSwitch's."""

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

    def evaluate(self, facts: Facts) -> dict[str, Verdict]:
        verdicts: dict[str, Verdict] = {}
        by_node = events_by_node(facts, "xid")
        for node in facts.picture.nodes:
            events = [event for event in by_node[node.pk] if not _xid(event).nvswitch]
            on_card = defaultdict(list)
            for event in events:
                on_card[_xid(event).gpu_uuid].append(event)
            for gpu, reading in cards_of(node, facts):
                quiet = NoFinding.CLEAR if reading else NoFinding.CANNOT_TELL
                verdicts[f"gpu:{gpu.uuid}"] = _of_card(node, gpu, on_card.pop(gpu.uuid, [])) or quiet
            # A card that failed before the agent first looked is known only by its address.
            unplaced = on_card[None]
            verdicts[f"node:{node.pk}"] = _of_card(node, None, unplaced) or _quiet(node, facts)
            own = [event for event in events if _side(event) == Side.APPLICATION]
            verdicts |= by_owner(self, node, own, facts, partial(_of_application, node, facts))
        return verdicts


class Sxid:
    name = "sxid"
    waits_for_pending = False

    def evaluate(self, facts: Facts) -> dict[str, Verdict]:
        by_node = events_by_node(facts, "xid")
        return {
            f"node:{node.pk}": _of_switch(node, by_node[node.pk]) or _quiet(node, facts) for node in facts.picture.nodes
        }


def _of_card(node: Node, gpu: Gpu | None, events: list[Event]) -> Finding | None:
    side = Side.HARDWARE if Side.HARDWARE in map(_side, events) else Side.UNCLEAR
    if not (faults := [event for event in events if _side(event) == side]):
        return None
    first = _xid(faults[0])
    card = gpu.label if gpu else f"GPU at {first.pci_address or 'an unknown address'}"
    evidence = [*([identify(gpu)] if gpu else []), *_listed(events)]
    if first.owner and first.xid in NAMES_ONLY_THE_CALLER:
        evidence.append(f"The log names {first.owner.description}, which was only the caller and is not the cause.")
    return Finding(
        *_GRADES[side],
        f"{node.name} {card} reported {first.title}: {first.explanation.meaning}",
        evidence,
        " ".join(dict.fromkeys(_xid(event).explanation.action for event in faults)),
        KERNEL_LOG,
        figures={"xid": first.xid, "events": len(faults)},
        log_lines=_lines(events),
        node=node.name,
        gpu=gpu.uuid if gpu else None,
        happened_at=faults[-1].at,
    )


def _of_application(node: Node, facts: Facts, events: list[Event]) -> Finding:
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
        endpoint=endpoint_of(first.owner, node, facts),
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


def _quiet(node: Node, facts: Facts) -> NoFinding:
    return NoFinding.CLEAR if node.is_live(facts.now) else NoFinding.CANNOT_TELL


def _listed(events: list[Event]) -> list[str]:
    """Each Xid once, at the time that it first came."""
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
