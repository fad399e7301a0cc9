"""`orphaned-engine`: an engine's server is gone, but its workers still hold GPU memory. Each node has one incident."""

from collections import defaultdict

from fleet.models import Node
from fleet.naming import describe_process
from gpulse.alerts.models import Severity
from gpulse.alerts.rules.base import AlertFinding, NoFinding, RuleContext, RuleVerdict
from gpulse.alerts.rules.hardware.readings import reported_gpus
from gpulse.common.sizes import describe_size, gib
from gpulse.protocol.report import Gpu, GpuProcess

_MAX_NAMED = 16
_Holding = tuple[Gpu, GpuProcess]


class OrphanedEngine:
    name = "orphaned-engine"
    waits_for_pending = True

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        return {f"node:{node.pk}": _verdict(node, context) for node in context.nodes_to_check(self, _has_orphans)}


def _has_orphans(node: Node) -> bool:
    return any(process.orphaned for gpu in reported_gpus(node) for process in gpu.processes or ())


def _verdict(node: Node, context: RuleContext) -> RuleVerdict:
    if node.report is None or not node.is_live(context.now) or node.report.driver.status != "ok":
        return NoFinding.CANNOT_TELL
    gpus = [gpu for gpu in node.listed_gpus if gpu.uuid not in node.contested_gpus]
    # Leave pid 0 out of the suggested command, since `kill 0` signals the user's own process group.
    held = [(gpu, process) for gpu in gpus for process in gpu.processes or () if process.orphaned and process.pid]
    if held:
        return _finding(node, held)
    return NoFinding.CANNOT_TELL if any(gpu.processes is None for gpu in gpus) else NoFinding.CLEAR


def _finding(node: Node, held: list[_Holding]) -> AlertFinding:
    by_pid = defaultdict(list)
    for gpu, process in held:
        by_pid[process.pid].append((gpu, process))
    evidence = [f"{describe_process(own[0][1])} holds {_share(own)}." for own in by_pid.values()][:_MAX_NAMED]
    if len(by_pid) > _MAX_NAMED:
        evidence.append(f"There are {len(by_pid) - _MAX_NAMED} more.")
    who = "A worker of an engine that has ended still holds"
    if len(by_pid) > 1:
        who = f"{len(by_pid)} workers whose engine has ended still hold"
    command = f"sudo kill -9 {' '.join(map(str, sorted(by_pid)))}"
    where = "itself, outside any container" if any(process.container_id for _, process in held) else ""
    size, gpu_names = _bytes(held), {gpu.uuid for gpu, _ in held}
    return AlertFinding(
        cause="server-gone",
        severity=Severity.WARNING,
        summary=f"{who} {_share(held)} on {node.name}",
        evidence=[*evidence, "With no server nothing can use that memory, and the next launch will not have it."],
        fix=f"Run `{command}` on {f'{node.name} {where}'.strip()}. Stop an engine by its process group or its"
        " container, so that its workers go with it.",
        snippet=command,
        figures={"processes": len(by_pid), "held_gib": None if size is None else gib(size)},
        node=node.name,
        gpu=gpu_names.pop() if len(gpu_names) == 1 else None,
    )


def _bytes(held: list[_Holding]) -> int | None:
    sizes = [process.memory_used_bytes for _, process in held]
    return None if None in sizes else sum(filter(None, sizes))


def _share(held: list[_Holding]) -> str:
    size = _bytes(held)
    gpu_names = dict.fromkeys(gpu.uuid if gpu.index is None else str(gpu.index) for gpu, _ in held)
    return f"{'an unknown amount' if size is None else describe_size(size)} of GPU {', '.join(gpu_names)}"
