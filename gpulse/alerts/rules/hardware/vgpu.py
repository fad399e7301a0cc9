"""`vgpu-unlicensed`: a vGPU has no licence, so the driver slows or refuses CUDA while its readings look normal."""

from datetime import timedelta

from fleet.models import Node
from gpulse.alerts.models import Severity
from gpulse.alerts.rules.base import AlertFinding, NoFinding, RuleContext, RuleVerdict
from gpulse.alerts.rules.hardware.readings import faulty_parts, name_gpus, only_uuid, readable_gpus, reported_gpus


class VgpuUnlicensed:
    name = "vgpu-unlicensed"
    waits_for_pending = True
    pending = timedelta(minutes=5)  # a VM fetches its licence only after it has booted

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        nodes = context.nodes_to_check(self, lambda node: False in [gpu.vgpu_licensed for gpu in reported_gpus(node)])
        return {f"node:{node.pk}": self._verdict(node, context) for node in nodes}

    def _verdict(self, node: Node, context: RuleContext) -> RuleVerdict:
        faults = {
            gpu.uuid: None if reading is None or reading.vgpu_licensed is None else not reading.vgpu_licensed
            for gpu, reading in readable_gpus(node, context)
        }
        if isinstance(unlicensed := faulty_parts(self, f"node:{node.pk}", faults, context), NoFinding):
            return unlicensed
        return AlertFinding(
            "no-licence",
            Severity.WARNING,
            f"There is no vGPU licence for {name_gpus(node, unlicensed)}",
            ["An unlicensed vGPU is slowed down, and CUDA may fail on it."],
            "Check that nvidia-gridd runs, has a valid client token and the right time, and reaches its server.",
            "nvidia-smi -q | grep -i -A2 licens; journalctl -u nvidia-gridd -n 30",
            node=node.name,
            gpu=only_uuid(unlicensed),
        )
