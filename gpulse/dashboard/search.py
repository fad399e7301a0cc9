"""Searches a snapshot of the fleet by part of a name, or by the start of an id."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Literal, get_args
from urllib.parse import quote

from django.urls import reverse
from django.utils import timezone
from pydantic import BaseModel

from endpoints.snapshot import EndpointView, FleetSnapshot
from endpoints.snapshot_loader import load_snapshot
from fleet.models import Engine, Gpu, Node
from fleet.report_summary import gpu_rows_of
from gpulse.common.names import TextLine
from gpulse.dashboard.health import natural_key

SearchKind = Literal["node", "endpoint", "model", "gpu", "user", "pod", "container", "job", "process"]
KINDS: tuple[SearchKind, ...] = get_args(SearchKind)
_MIN_ID_LENGTH = 4
_BY_ALIAS = 4  # the match rank of an alias, which is the loosest
_SHORT_CONTAINER_ID = 12


class SearchHit(BaseModel):
    kind: SearchKind
    name: str
    detail: str
    node: str | None
    gpu: str | None
    endpoint: str | None
    url: str  # the page that shows the result


@dataclass(slots=True)
class Searchable:
    """Something that a search can find, with the node, GPU or endpoint whose page shows it."""

    kind: SearchKind
    name: str | None
    detail: str
    node: str | None = None
    gpu: str | None = None
    endpoint: str | None = None
    aliases: Sequence[str | None] = ()
    ids: Sequence[str] = ()
    order: str = field(default="", init=False)  # set by `find`

    def match_rank(self, text: str) -> int | None:
        """Return 0 if `text` is the exact name, a higher number for a looser match, and None for no match."""
        name = (self.name or "").casefold()
        if text == name:
            return 0
        for identifier in self.ids if len(text) >= _MIN_ID_LENGTH else ():
            if identifier.casefold().startswith(text):
                return 1
        if text in name and self.kind != "container":
            return 2 if name.startswith(text) else 3
        return _BY_ALIAS if self.aliases and self.alias_with(text) else None

    def alias_with(self, text: str) -> str | None:
        for alias in self.aliases:
            if alias and text in alias.casefold():
                return alias
        return None

    def as_hit(self) -> SearchHit:
        if self.endpoint:
            url = reverse("endpoint", args=[self.endpoint])
        else:
            url = reverse("node", args=[self.node]) + (f"#{quote(self.gpu)}" if self.gpu else "")
        place = {"node": self.node, "gpu": self.gpu, "endpoint": self.endpoint}
        return SearchHit(kind=self.kind, name=self.name or "", detail=self.detail, url=url, **place)


def find(snapshot: FleetSnapshot, text: str) -> list[Searchable]:
    """Return everything that matches `text`, best match first."""
    text = " ".join(text.casefold().split())
    matches = []
    for item in _candidates(snapshot, text) if text else ():
        if item.name and (match_rank := item.match_rank(text)) is not None:
            if match_rank == _BY_ALIAS and (alias := item.alias_with(text) or "") not in item.detail:
                item.detail += f", {alias}"  # show why it matched
            item.order = f"{match_rank} {KINDS.index(item.kind):02} {natural_key(item.name)}"
            matches.append(item)
    ties = groupby(sorted(matches, key=attrgetter("order")), attrgetter("order"))
    return [item for _, items in ties for item in _break_tie(list(items))]


def _break_tie(items: list[Searchable]) -> list[Searchable]:
    """Sort items of one kind and name by their details, and drop duplicates."""
    if len(items) == 1:
        return items
    unique = {(natural_key(item.detail), item.name, item.endpoint or "", item.gpu or ""): item for item in items}
    return [unique[key] for key in sorted(unique)]


def _candidates(snapshot: FleetSnapshot, text: str) -> Iterator[Searchable]:
    for view in snapshot.endpoints:
        yield from _of_endpoint(view)
    for engine in snapshot.engines:
        if engine.ended_at is None:
            yield from _of_engine(engine)
    # Split at spaces and `=`: a searchable name may join several of a report's values with these, and so not appear
    # whole in the raw report.
    words = re.split("[ =]", text)
    for node in snapshot.nodes:
        if _may_match(node, words):
            yield _node(node)
            for gpu in node.known_gpus:
                yield from _of_gpu(gpu)


def _may_match(node: Node, words: Sequence[str]) -> bool:
    """Return False if the node's raw report lacks one of the words, which saves parsing the report.

    A report with a JSON escape may spell a word differently, so such a report is always parsed.
    """
    columns = " ".join([node.name, *[f"{gpu.label} {gpu.uuid} {gpu.name}" for gpu in gpu_rows_of(node)]]).casefold()
    if not (missing := [word for word in words if word not in columns]):
        return True
    report = node.stored_report_json().decode().casefold()
    return "\\" in report or all(word in report for word in missing)


def _pairs(labels: dict[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in labels.items()]


def _container(container_id: str | None, detail: str, image: str | None = None, **place: str | None) -> Searchable:
    full_id = container_id or ""
    return Searchable("container", full_id[:_SHORT_CONTAINER_ID], detail, aliases=[image], ids=[full_id], **place)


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
    if not engine.gpu_uuids:  # otherwise _of_gpu yields its user and container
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
    ids = [gpu.uuid, *[device.uuid for device in reading.mig_devices]] if reading else [gpu.uuid]
    ids += [uuid[4:] for uuid in ids if uuid.startswith(("GPU-", "MIG-"))]
    yield Searchable(
        "gpu", place, f"{gpu.name} {gpu.uuid}".strip(), node, gpu.uuid, aliases=(gpu.name,), ids=tuple(ids)
    )
    if reading is None:
        return
    for process in reading.processes or []:
        detail = f"{process.name or 'a process'} (pid {process.pid}) on {place}"
        yield Searchable("user", process.user, detail, node, gpu.uuid)
        if process.slurm_job:
            yield Searchable("job", process.slurm_job, detail, node, gpu.uuid)
        yield Searchable(
            "process", process.name, f"pid {process.pid} on {place}", node, gpu.uuid, ids=(str(process.pid),)
        )
        if process.container_id:
            yield _container(process.container_id, detail, node=node, gpu=gpu.uuid)
    for allocation in reading.allocations or []:
        detail = f"{allocation.scheduler} has allocated {place} to it"
        yield Searchable(
            "pod" if allocation.scheduler == "kubernetes" else "job", allocation.holder, detail, node, gpu.uuid
        )
        yield Searchable("user", allocation.user, detail, node, gpu.uuid)


class SearchQuery(BaseModel):
    q: TextLine = ""
    kind: SearchKind | None = None

    def search_all(self) -> list[Searchable]:
        return find(load_snapshot(timezone.now()), self.q) if self.q.strip() else []

    def filter_by_kind(self, items: list[Searchable]) -> list[Searchable]:
        return [item for item in items if self.kind in (None, item.kind)]
