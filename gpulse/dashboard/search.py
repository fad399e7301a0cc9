"""Finds things in one Picture by a piece of their name, or by the start of their id."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, get_args
from urllib.parse import quote

from django.urls import reverse
from django.utils import timezone
from pydantic import BaseModel

from endpoints.snapshot import EndpointView, FleetSnapshot, load_snapshot
from fleet.models import Engine, Gpu, Node
from fleet.report_summary import gpu_rows_of, stored_report_json
from gpulse.common.names import TextLine
from gpulse.dashboard.health import natural_key

SearchKind = Literal["node", "endpoint", "model", "gpu", "user", "pod", "container", "job", "process"]
KINDS: tuple[SearchKind, ...] = get_args(SearchKind)
_MIN_ID_LENGTH = 4
_BY_ALIAS = 4
_SHORT_CONTAINER_ID = 12


class SearchHit(BaseModel):
    kind: SearchKind
    name: str
    detail: str
    node: str | None
    gpu: str | None
    endpoint: str | None
    url: str  # of the page that shows it


@dataclass(slots=True)
class Searchable:
    kind: SearchKind
    name: str | None
    detail: str
    node: str | None = None
    gpu: str | None = None
    endpoint: str | None = None
    aliases: Sequence[str | None] = ()
    ids: Sequence[str] = ()

    def closeness(self, text: str) -> int | None:
        """0 for its very name, and more for a looser match. None for no match."""
        name = (self.name or "").casefold()
        if text == name:
            return 0
        if len(text) >= _MIN_ID_LENGTH and any(one.casefold().startswith(text) for one in self.ids):
            return 1
        if text in name and self.kind != "container":
            return 2 if name.startswith(text) else 3
        return _BY_ALIAS if self.alias_with(text) else None

    def alias_with(self, text: str) -> str | None:
        return next((alias for alias in self.aliases if alias and text in alias.casefold()), None)

    def as_hit(self) -> SearchHit:
        if self.endpoint:
            url = reverse("endpoint", args=[self.endpoint])
        else:
            url = reverse("node", args=[self.node]) + (f"#{quote(self.gpu)}" if self.gpu else "")
        place = {"node": self.node, "gpu": self.gpu, "endpoint": self.endpoint}
        return SearchHit(kind=self.kind, name=self.name or "", detail=self.detail, url=url, **place)


def find(picture: FleetSnapshot, text: str) -> list[Searchable]:
    """The closest first."""
    text = " ".join(text.casefold().split())
    found = {}
    for thing in _candidates(picture, text) if text else ():
        if thing.name and (closeness := thing.closeness(text)) is not None:
            if closeness == _BY_ALIAS and (alias := thing.alias_with(text) or "") not in thing.detail:
                thing.detail += f", {alias}"  # so that it shows why it was found
            order = (closeness, KINDS.index(thing.kind), natural_key(thing.name), natural_key(thing.detail))
            found[*order, thing.name, thing.endpoint or "", thing.gpu or ""] = thing
    return [found[key] for key in sorted(found)]


def _candidates(picture: FleetSnapshot, text: str) -> Iterator[Searchable]:
    for view in picture.endpoints:
        yield from _of_endpoint(view)
    for engine in picture.engines:
        if engine.ended_at is None:
            yield from _of_engine(engine)
    words = re.split("[ =]", text)  # at what this file puts between two texts to make a name
    for node in picture.nodes:
        if _may_match(node, words):
            yield _node(node)
            for gpu in node.known_gpus:
                yield from _of_gpu(gpu)


def _may_match(node: Node, words: Sequence[str]) -> bool:
    """Spares the parsing of a report. One in which JSON has escaped something does not hold its texts as they are."""
    cards = (f"{gpu.label} {gpu.uuid} {gpu.name}" for gpu in gpu_rows_of(node))
    known = " ".join([stored_report_json(node).decode(), node.name, *cards]).casefold()
    return "\\" in known or all(word in known for word in words)


def _pairs(labels: dict[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in labels.items()]


def _container(identity: str | None, detail: str, image: str | None = None, **place: str | None) -> Searchable:
    whole = identity or ""
    return Searchable("container", whole[:_SHORT_CONTAINER_ID], detail, aliases=[image], ids=[whole], **place)


def _of_endpoint(view: EndpointView) -> Iterator[Searchable]:
    name, spec = view.row.name, view.row.spec
    aliases = [spec.url, *(replica.row.url for replica in view.replicas), *_pairs(spec.labels)]
    yield Searchable("endpoint", name, view.row.state, endpoint=name, aliases=aliases)
    for model in (spec.model, *view.models):
        yield Searchable("model", model, f"served by {name}", endpoint=name)
    for instance in filter(None, (replica.instance for replica in view.replicas)):
        for member in instance.members:
            detail = f"of {name}, on {member.node}" if member.node else f"of {name}"
            yield Searchable("pod", member.name, detail, member.node, endpoint=name, aliases=[instance.key])
            yield _container(member.container_id, detail, instance.image, node=member.node, endpoint=name)


def _of_engine(engine: Engine) -> Iterator[Searchable]:
    details, node = engine.details, engine.node.name
    detail = f"{details.kind} on {node}"
    yield Searchable("model", details.model, detail, node, aliases=engine.launch.served_names)
    if not engine.gpu_uuids:  # otherwise its processes are found, with their GPUs
        yield Searchable("user", details.user, detail, node)
        yield _container(details.container_id, detail, details.image, node=node)


def _node(node: Node) -> Searchable:
    host, count = node.report.host if node.report else None, len(node.known_gpus)
    aliases = [*([host.hostname, *host.addresses] if host else []), *_pairs(node.labels)]
    detail = ", ".join([f"{count} GPU{'s' * (count != 1)}", *_pairs(node.labels)])
    return Searchable("node", node.name, detail, node.name, aliases=aliases)


def _of_gpu(gpu: Gpu) -> Iterator[Searchable]:
    node, reading = gpu.node.name, gpu.reading
    place = f"{node} {gpu.label}"
    uuids = [gpu.uuid, *(device.uuid for device in (reading.mig_devices if reading else []))]
    ids = [*uuids, *(uuid[4:] for uuid in uuids if uuid.startswith(("GPU-", "MIG-")))]
    yield Searchable("gpu", place, f"{gpu.name} {gpu.uuid}".strip(), node, gpu.uuid, aliases=[gpu.name], ids=ids)
    if reading is None:
        return
    for process in reading.processes or []:
        detail = f"{process.name or 'a process'} (pid {process.pid}) on {place}"
        yield Searchable("user", process.user, detail, node, gpu.uuid)
        yield Searchable("job", process.slurm_job, detail, node, gpu.uuid)
        yield Searchable(
            "process", process.name, f"pid {process.pid} on {place}", node, gpu.uuid, ids=[str(process.pid)]
        )
        yield _container(process.container_id, detail, node=node, gpu=gpu.uuid)
    for given in reading.allocations or []:
        detail = f"{given.scheduler} has given it {place}"
        yield Searchable("pod" if given.scheduler == "kubernetes" else "job", given.holder, detail, node, gpu.uuid)
        yield Searchable("user", given.user, detail, node, gpu.uuid)


class SearchQuery(BaseModel):
    q: TextLine = ""
    kind: SearchKind | None = None

    def of_any_kind(self) -> list[Searchable]:
        return find(load_snapshot(timezone.now()), self.q) if self.q.strip() else []

    def narrowed(self, things: list[Searchable]) -> list[Searchable]:
        return [thing for thing in things if self.kind in (None, thing.kind)]
