"""An engine's build, number format or model cannot run where it is placed."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from endpoints.memory.gpu_occupancy import engine_subject, replica_subject
from endpoints.snapshot import ReplicaView, declared_gpus
from endpoints.state.status import READY
from fleet.hardware import hardware_of
from fleet.models import Engine, Gpu, Node
from fleet.naming import describe_engine
from gpulse.alerts.models import Severity
from gpulse.alerts.rules.base import Facts, Finding, NoFinding, Verdict
from gpulse.diagnosis.changes import Form
from gpulse.diagnosis.compatibility import Build, Hardware, Problem, Workload, problems
from gpulse.diagnosis.launch import Launch


@dataclass(frozen=True)
class _Plan:
    """A launch that is running, has just failed, or is only written down."""

    name: str
    node: Node | None
    engine: Engine | None
    replica: ReplicaView | None

    @property
    def launch(self) -> Launch:
        declared = (self.replica.declared_launch if self.replica else None) or Launch()
        if self.engine is None:
            return declared
        own = self.engine.launch
        return own if self.engine.details.flags_complete else replace(own, flags={**declared.flags, **own.flags})

    def what_runs(self) -> tuple[Build, Workload]:
        """The tables of models and number formats are vLLM's, so of another engine only the build is judged."""
        build, workload = self._as_described()
        kind = self.engine.details.kind if self.engine else self.replica and self.replica.engine_kind
        return (build, workload) if kind == "vllm" else (replace(build, vllm=None), Workload())

    def _as_described(self) -> tuple[Build, Workload]:
        """A process that has opened its port has proved its build and its model, whatever our tables say."""
        details = self.engine.details if self.engine else None
        identity = self.replica.observation.identity if self.replica else None
        build = Build(vllm=(details.version if details else None) or (identity.version if identity else None))
        workload = Workload(self.launch.flags.get("dtype"), self.launch.flags.get("quantization"))
        if details and self.engine and self.engine.listening_since is None:
            build = replace(build, torch=details.torch_version, cuda=details.cuda_version)
            workload = Workload(workload.dtype, workload.quantization or details.quantization, details.architecture)
        if spec := self.replica.endpoint.row.spec if self.replica else None:
            declared = asdict(spec.build.build()) if spec.build else {}
            build = replace(build, **{name: value for name, value in declared.items() if value})
            workload = replace(workload, architecture=spec.architecture or workload.architecture)
        return build, workload

    def gpus(self) -> tuple[list[Gpu], bool]:
        """The cards, and whether it is known to use all of them rather than some."""
        if self.node is None:
            return [], False
        if self.engine and (held := [gpu for gpu in self.node.cards if gpu.uuid in self.engine.gpu_uuids]):
            return held, True
        # Inside a container, CUDA_VISIBLE_DEVICES counts only the cards that it was given.
        is_contained = bool(self.engine and self.engine.details.container_id)
        if not is_contained and (chosen := declared_gpus(self.node, self.launch)):
            return chosen, True
        return self.node.cards, False


class Incompatible:
    name = "incompatible"
    waits_for_pending = False  # it is a matter of fact, and the launch may fail sooner than `pending`

    def evaluate(self, facts: Facts) -> dict[str, Verdict]:
        return {subject: _verdict(plan, facts) for subject, plan in _plans(facts)}


def _plans(facts: Facts) -> Iterator[tuple[str, _Plan]]:
    linked = facts.picture.replicas_by_engine()
    for engine in facts.picture.engines:  # oldest first, so a slot's newest launch has the last word
        is_recent = engine.ended_at is None or facts.now - engine.ended_at < facts.settings.stable_after
        if is_recent and engine.pk not in linked:
            yield (
                engine_subject(engine.node_id, engine.slot),
                _Plan(describe_engine(engine.details), engine.node, engine, None),
            )
    for replica in facts.picture.replicas:
        last = replica.launches[-1] if replica.launches else None
        if last and last.ended_at and replica.row.state in READY:  # something that no agent sees has taken over
            last = None
        if replica.engine_kind:
            yield (
                replica_subject(replica),
                _Plan(replica.name, last.node if last else replica.named_node, last, replica),
            )


def _verdict(plan: _Plan, facts: Facts) -> Verdict:
    build, workload = plan.what_runs()
    is_on_cpu = plan.launch.environment.get("VLLM_TARGET_DEVICE") == "cpu" or "cpu" in (build.vllm or "")
    gpus, uses_all = ([], False) if is_on_cpu else plan.gpus()
    cards: dict[Hardware, Gpu | None] = {hardware_of(gpu): gpu for gpu in reversed(gpus)} or {Hardware(): None}
    fatal = {card: [p for p in problems(build, workload, card) if p.is_fatal] for card in cards}
    if (any if uses_all else all)(fatal.values()):
        card = next(card for card, found in fatal.items() if found)
        return _finding(plan, build, card, fatal[card], cards[card] if uses_all else None)
    is_blind = plan.node is not None and (
        not plan.node.is_live(facts.now) or any(not card.capability for card in cards if card.name)
    )
    return NoFinding.CANNOT_TELL if is_blind else NoFinding.CLEAR


def _finding(plan: _Plan, build: Build, card: Hardware, found: list[Problem], gpu: Gpu | None) -> Finding:
    first, where = found[0], f" on {plan.node.name}" if plan.node else ""
    form = (plan.replica.endpoint.form if plan.replica else None) or Form.FLAGS
    parts = [
        f"{label} {value}"
        for label, value in (("vLLM", build.vllm), ("PyTorch", build.torch), ("CUDA", build.cuda))
        if value
    ]
    evidence = [f"{problem.summary}." for problem in found]
    if parts:
        evidence.append(f"Its build is {', '.join(parts)}.")
    if card.capability:
        evidence.append(f"The card is compute capability {card.capability}, on driver {card.driver or 'unknown'}.")
    return Finding(
        cause=first.cause,
        severity=Severity.WARNING,
        summary=f"{plan.name} cannot run{where}. {first.summary.partition(': ')[0]}",
        evidence=evidence,
        fix=" ".join(problem.advice.fix(form) for problem in found),
        snippet=next(filter(None, (problem.advice.change(form) for problem in found)), ""),
        endpoint=plan.replica.endpoint.row.name if plan.replica else None,
        node=plan.node.name if plan.node else None,
        gpu=gpu.uuid if gpu else None,
    )
