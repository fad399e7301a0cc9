"""`nvlink-down`, `pcie-link` and `infiniband-down`: a link is worse than it has been before.

A link that was never up, or was always narrow, is taken to be part of the machine's design.
"""

from collections.abc import Callable
from datetime import timedelta

from pydantic import BaseModel

from fleet.models import Gpu, Node
from gpulse.alerts.models import Severity
from gpulse.alerts.rule_overrides import Threshold
from gpulse.alerts.rules.base import AlertFinding, NoFinding, Rule, RuleContext, RuleVerdict
from gpulse.alerts.rules.hardware.readings import (
    BOOT_MINUTES,
    faulty_parts,
    identify,
    is_booting,
    is_idle,
    readable_gpus,
    report_of,
    reported_gpus,
)
from gpulse.protocol import report as schema

_ALLOWED_DOWN = Threshold(0, "How many may be down, as after one was unplugged on purpose", most=64)
# Utilization is a recent average, so one report may show load although the link has already narrowed to save power.
_REPORTS_TO_CONFIRM = 3


class _BestSeen(BaseModel):
    """The best state seen for each GPU and slot: a bit for each NVLink that was up, or a PCIe width."""

    seen: dict[str, int] = {}


class _NarrowLink(BaseModel):
    """A PCIe link that was seen narrow under load, and has not been at its full width since."""

    width: int
    sequences: list[int] = []  # the sequence numbers of the first few reports that showed it


class _NarrowLinks(BaseModel):
    by_slot: dict[str, _NarrowLink] = {}


class _PortsUp(BaseModel):
    names: list[str] = []


def _slot(gpu: Gpu | schema.Gpu) -> str:
    return f"{gpu.uuid} {gpu.pci_bus_id or ''}"


def _nodes_with_changed_links(
    rule: Rule, context: RuleContext, state_of: Callable[[schema.Gpu], int | None]
) -> list[Node]:
    """Return the nodes to check, leaving out those whose links are all in the best state that was seen."""

    def has_changed(node: Node) -> bool:
        states = {_slot(gpu): state for gpu in reported_gpus(node) if (state := state_of(gpu)) is not None}
        return states != context.rule_state.peek(rule.name, f"node:{node.id}", _BestSeen).seen

    return context.nodes_to_check(rule, has_changed)


def _nvlinks_up(gpu: schema.Gpu) -> int | None:
    """Return a bit for each NVLink that is up, or None if the GPU has none in use."""
    if gpu.mig_enabled or not gpu.nvlinks:
        return None
    bits = 0
    for link in gpu.nvlinks:
        if link.active and link.index < 64:
            bits |= 1 << link.index
    return bits


def _ports_up(report: schema.Report | None) -> set[str]:
    ports = report.host.infiniband if report else None
    return {port.name for port in ports or () if port.state in ("ACTIVE", "ACTIVE_DEFER")}


def _recall_best(rule_name: str, node: Node, context: RuleContext) -> dict[str, int]:
    state = context.rule_state.recall(rule_name, f"node:{node.pk}", _BestSeen)
    slots = set(map(_slot, node.known_gpus))
    state.seen = {slot: best for slot, best in state.seen.items() if slot in slots}
    return state.seen


class NvlinkDown:
    name = "nvlink-down"
    waits_for_pending = True
    thresholds = {"allowed_down": _ALLOWED_DOWN, "boot_minutes": BOOT_MINUTES}

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        verdicts: dict[str, RuleVerdict] = {}
        for node in _nodes_with_changed_links(self, context, _nvlinks_up):
            observation = _recall_best(self.name, node, context)
            for gpu, reading in readable_gpus(node, context):
                verdicts[f"gpu:{gpu.uuid}"] = self._verdict(gpu, reading, observation, context)
        return verdicts

    def _verdict(
        self, gpu: Gpu, reading: schema.Gpu | None, observation: dict[str, int], context: RuleContext
    ) -> RuleVerdict:
        if reading and reading.mig_enabled:  # MIG turns NVLink off
            observation.pop(_slot(gpu), None)
            return NoFinding.CLEAR
        if reading is None or not reading.nvlinks:
            return NoFinding.CANNOT_TELL
        links = {link.index: link.active for link in reading.nvlinks if link.index < 64}
        were_up = observation[_slot(gpu)] = observation.get(_slot(gpu), 0) | (_nvlinks_up(reading) or 0)
        down = [index for index, up in links.items() if not up and were_up >> index & 1]
        if not down or len(down) <= (context.limit(self, "allowed_down", node=gpu.node.name) or 0):
            is_each_read = not were_up & ~sum(1 << index for index in links)
            return NoFinding.CLEAR if is_each_read else NoFinding.CANNOT_TELL
        if reading.fabric_state not in (None, "ready") or is_booting(self, gpu.node, context):
            return NoFinding.CANNOT_TELL
        return AlertFinding(
            "link-down",
            Severity.CRITICAL,
            f"{gpu.node.name} {gpu.label} has lost {len(down)} of its {were_up.bit_count()} NVLinks",
            [identify(gpu), f"Links that were up and are now down: {', '.join(map(str, down))}."],
            "Move work off the node and reset its GPUs, or reboot. If it stays down, have the bridge or board checked.",
            f"nvidia-smi nvlink --status -i {gpu.uuid}",
            figures={"links_down": len(down)},
            node=gpu.node.name,
            gpu=gpu.uuid,
        )


class PcieLink:
    name = "pcie-link"
    waits_for_pending = True
    pending = timedelta(minutes=2)
    thresholds = {"accepted_lanes": Threshold(None, "A width that is enough, whatever the GPU had", least=1, most=32)}

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        verdicts: dict[str, RuleVerdict] = {}
        for node in _nodes_with_changed_links(self, context, lambda gpu: gpu.pcie_width or None):
            observation = _recall_best(self.name, node, context)
            narrow = context.rule_state.recall(self.name, f"faulty:node:{node.pk}", _NarrowLinks)
            narrow.by_slot = {slot: link for slot, link in narrow.by_slot.items() if slot in observation}
            for gpu, reading in readable_gpus(node, context):
                verdicts[f"gpu:{gpu.uuid}"] = self._verdict(gpu, reading, observation, narrow.by_slot, context)
        return verdicts

    def _verdict(
        self,
        gpu: Gpu,
        reading: schema.Gpu | None,
        observation: dict[str, int],
        narrow: dict[str, _NarrowLink],
        context: RuleContext,
    ) -> RuleVerdict:
        """Return a verdict from the link's width under load, since an idle GPU may narrow its link to save power."""
        if reading is None or not reading.pcie_width:
            return NoFinding.CANNOT_TELL
        slot, width = _slot(gpu), reading.pcie_width
        widest = observation[slot] = max(width, observation.get(slot, 0))
        enough = min(widest, context.limit(self, "accepted_lanes", node=gpu.node.name) or widest)
        link = narrow.get(slot)
        if width >= enough or (link and is_idle(reading) and link.width >= enough):
            narrow.pop(slot, None)
            return NoFinding.CLEAR
        if not is_idle(reading):
            sequences = list(dict.fromkeys([*(link.sequences if link else []), gpu.node.sequence]))
            narrow[slot] = _NarrowLink(width=width, sequences=sequences[:_REPORTS_TO_CONFIRM])
        elif link and len(link.sequences) >= _REPORTS_TO_CONFIRM:
            width = link.width
        else:
            return NoFinding.CANNOT_TELL
        return AlertFinding(
            "link-narrowed",
            Severity.WARNING,
            f"{gpu.node.name} {gpu.label}'s PCIe link has narrowed from x{widest} to x{width}",
            [
                identify(gpu),
                "It was that narrow under load, so this is not power saving.",
                "Loading weights, and whatever else crosses PCIe, is slower by as much.",
            ],
            "Power the machine off and on. If it stays narrow, have the GPU and its riser reseated.",
            "nvidia-smi --query-gpu=index,pcie.link.width.current,pcie.link.width.max --format=csv",
            figures={"lanes": width, "lanes_before": widest},
            node=gpu.node.name,
            gpu=gpu.uuid,
        )


class InfinibandDown:
    name = "infiniband-down"
    waits_for_pending = True
    thresholds = {"allowed_down": _ALLOWED_DOWN, "boot_minutes": BOOT_MINUTES}

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        nodes = context.nodes_to_check(self, lambda node: self._have_ports_changed(node, context))
        return {f"node:{node.pk}": self._verdict(node, context) for node in nodes}

    def _have_ports_changed(self, node: Node, context: RuleContext) -> bool:
        return _ports_up(node.report) != set(context.rule_state.peek(self.name, f"node:{node.id}", _PortsUp).names)

    def _verdict(self, node: Node, context: RuleContext) -> RuleVerdict:
        report, state = report_of(node, context), context.rule_state.recall(self.name, f"node:{node.pk}", _PortsUp)
        ports = {port.name: port for port in (report.host.infiniband if report else None) or () if port.state}
        up = _ports_up(report)
        state.names = sorted({*state.names, *up})[: 2 * schema.MAX_INFINIBAND_PORTS]
        faults = {name: name not in up if name in ports else None for name in state.names}
        if isinstance(down := faulty_parts(self, f"node:{node.pk}", faults, context), NoFinding):
            return down
        if len(down) <= (context.limit(self, "allowed_down", node=node.name) or 0):
            return NoFinding.CLEAR
        if is_booting(self, node, context):
            return NoFinding.CANNOT_TELL
        if all(ports[name].state == "INIT" for name in down):
            cause, fix = "no-subnet-manager", "The link is up but not configured: check the fabric's subnet manager."
        else:
            cause, fix = "port-down", "Check the cable, the transceivers and the switch's port."
        return AlertFinding(
            cause,
            Severity.WARNING,
            f"InfiniBand on {node.name} is down at {', '.join(down)}",
            [f"{name} was active, and is {ports[name].state} ({ports[name].physical_state or '?'})." for name in down],
            fix,
            "ibstat",
            figures={"ports_down": len(down)},
            node=node.name,
        )
