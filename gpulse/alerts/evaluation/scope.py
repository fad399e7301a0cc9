"""Says which subjects an evaluation pass covers.

A subject is a string such as `node:ID`, `gpu:UUID`, `engine:NODE_ID:SLOT`, `endpoint:ID` or `replica:ID`. Each belongs
to one node or one endpoint, its owner.
"""

from functools import cached_property
from typing import Literal

from endpoints.snapshot import FleetSnapshot
from fleet.cached_rows import node_id_of_gpu

SubjectOwner = tuple[Literal["node", "endpoint"], int]


class EvaluationScope:
    def __init__(self, part: FleetSnapshot) -> None:
        self._part, self._whole = part, part.full
        self._owners = owners_in(part)

    def covers(self, subject: str) -> bool:
        """Return whether this pass evaluates the subject.

        Every pass covers a subject whose owner was removed, so that its incident is closed.
        """
        kind, _, name = subject.partition(":")
        owner = self.owner_of(subject)
        return owner is None or (name in self._gpu_uuids if kind == "gpu" else owner in self._owners)

    def owner_of(self, subject: str) -> SubjectOwner | None:
        kind, _, name = subject.removeprefix("faulty:").partition(":")
        pk = int(number) if (number := name.partition(":")[0]).isdecimal() else 0
        owner: SubjectOwner
        match kind:
            case "node" | "engine":
                owner = "node", pk
            case "gpu":
                owner = "node", node_id_of_gpu(name) or 0
            case "replica":
                owner = "endpoint", self._endpoints_of_replicas.get(pk, 0)
            case _:
                owner = "endpoint", pk if kind == "endpoint" else 0
        return owner if owner[1] in self._existing[owner[0]] else None

    @property
    def state_subjects(self) -> list[str]:
        """Return the subjects under which rules may have stored state for the owners in this pass."""
        return [f"{prefix}{kind}:{pk}" for kind, pk in self._owners for prefix in ("", "faulty:")]

    @cached_property
    def _existing(self) -> dict[str, set[int]]:
        nodes, endpoints = self._whole.nodes, self._whole.endpoints
        return {"node": {node.id for node in nodes}, "endpoint": {view.row.id for view in endpoints}}

    @cached_property
    def _gpu_uuids(self) -> set[str]:
        return {gpu.uuid for node in self._part.nodes for gpu in node.known_gpus}

    @cached_property
    def _endpoints_of_replicas(self) -> dict[int, int]:
        return {replica.row.id: view.row.id for view in self._whole.endpoints for replica in view.servers}


def owners_in(snapshot: FleetSnapshot) -> set[SubjectOwner]:
    nodes: set[SubjectOwner] = {("node", node.id) for node in snapshot.nodes}
    return nodes | {("endpoint", view.row.id) for view in snapshot.endpoints}
