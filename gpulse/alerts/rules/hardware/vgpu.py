"""`vgpu-unlicensed`: a vGPU has no licence, so the driver slows or refuses CUDA while its readings look normal."""

from datetime import timedelta

from fleet.models import Node
from gpulse.alerts.models import Severity
from gpulse.alerts.rules.base import Facts, Finding, NoFinding, Verdict
from gpulse.alerts.rules.hardware.readings import cards_of, faulty_parts, name_cards, only


class VgpuUnlicensed:
    name = "vgpu-unlicensed"
    waits_for_pending = True
    pending = timedelta(minutes=5)  # a guest fetches its lease after it has booted

    def evaluate(self, context: Facts) -> dict[str, Verdict]:
        return {f"node:{node.pk}": self._verdict(node, context) for node in context.picture.nodes}

    def _verdict(self, node: Node, context: Facts) -> Verdict:
        faults = {
            gpu.uuid: None if reading is None or reading.vgpu_licensed is None else not reading.vgpu_licensed
            for gpu, reading in cards_of(node, context)
        }
        if isinstance(unlicensed := faulty_parts(self, f"node:{node.pk}", faults, context), NoFinding):
            return unlicensed
        return Finding(
            "no-licence",
            Severity.WARNING,
            f"There is no vGPU licence for {name_cards(node, unlicensed)}",
            ["An unlicensed vGPU is slowed down, and CUDA may fail on it."],
            "Check that nvidia-gridd runs, has a valid client token and the right time, and reaches its server.",
            "nvidia-smi -q | grep -i -A2 licens; journalctl -u nvidia-gridd -n 30",
            node=node.name,
            gpu=only(unlicensed),
        )
