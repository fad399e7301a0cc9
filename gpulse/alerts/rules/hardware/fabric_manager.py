"""`fabric-manager`: GPUs behind NVSwitches have not joined their fabric, so CUDA cannot start on them."""

from datetime import timedelta

from fleet.models import Node
from gpulse.alerts.models import Severity
from gpulse.alerts.rules.base import AlertFinding, NoFinding, RuleContext, RuleVerdict
from gpulse.alerts.rules.hardware.readings import (
    BOOT_MINUTES,
    faulty_parts,
    is_booting,
    name_gpus,
    only_uuid,
    readable_gpus,
    reported_gpus,
)

_START = "Start nvidia-fabricmanager. If it will not, read its log: its version must be exactly the driver's."
_RESET = "Read Fabric Manager's log. Then stop it, reset the GPUs with nvidia-smi -r and start it again, or reboot."
# Ordered from the most severe state.
_STATES = {
    "failed": ("registration-failed", "failed to join", _RESET),
    "not-started": ("not-started", "did not begin to join", _START),
    "in-progress": ("registration-stuck", "did not finish joining", _START),
}


class FabricManager:
    name = "fabric-manager"
    waits_for_pending = True
    pending = timedelta(minutes=2)
    thresholds = {"boot_minutes": BOOT_MINUTES}

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        nodes = context.nodes_to_check(
            self, lambda node: any(gpu.fabric_state in _STATES for gpu in reported_gpus(node))
        )
        return {f"node:{node.pk}": self._verdict(node, context) for node in nodes}

    def _verdict(self, node: Node, context: RuleContext) -> RuleVerdict:
        states = {gpu.uuid: reading.fabric_state if reading else None for gpu, reading in readable_gpus(node, context)}
        faults = {uuid: state in _STATES if state else None for uuid, state in states.items()}
        if isinstance(outside := faulty_parts(self, f"node:{node.pk}", faults, context), NoFinding):
            return outside
        state = next(state for state in _STATES if state in states.values())
        if state != "failed" and is_booting(self, node, context):
            return NoFinding.CANNOT_TELL
        cause, what, fix = _STATES[state]
        return AlertFinding(
            cause,
            Severity.CRITICAL,
            f"Fabric Manager is not ready on {node.name}",
            [f"{name_gpus(node, outside)} {what} the NVLink fabric.", "CUDA fails there with error 802."],
            fix,
            "systemctl status nvidia-fabricmanager; sudo tail /var/log/fabricmanager.log",
            node=node.name,
            gpu=only_uuid(outside),
        )
