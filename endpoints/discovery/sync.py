"""Brings a rule's endpoints in step with what it has found. If nothing has changed, nothing is written."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from operator import attrgetter
from typing import Any

from pydantic import ValidationError

from endpoints.discovery.findings import MAX_LISTED, Findings, Skipped
from endpoints.discovery.retirement import REMOVED_BY_HAND, retire_endpoints
from endpoints.edits import EndpointEdit, edited_rows, write_rows
from endpoints.models import DiscoveryRule, Endpoint, Replica
from endpoints.snapshot_loader import ENDPOINTS
from endpoints.spec import EndpointSpec
from gpulse.common.errors import describe_validation_error
from gpulse.core.db.row_cache import RowCache

_MAX_LABELS = 50
_RETIRED = RowCache(Endpoint, attrgetter("name"), is_steady=True)


@dataclass(frozen=True)
class Target:
    """A workload or an engine that a rule has found."""

    key: str  # the same at every run
    name: str
    qualifier: str  # its namespace or node, which is added to a name that is not unique
    settings: dict[str, Any]  # its own settings, which override the rule's
    row: Endpoint | None = None  # the endpoint that it has, or had
    skipped_because: str = ""

    @property
    def title(self) -> str:
        return f"{self.qualifier}/{self.name}"


@dataclass
class Listing:
    """The outcome of one run. An endpoint of the rule that it does not mention is left as it is."""

    targets: list[Target] = field(default_factory=list)
    gone: dict[int, str] = field(default_factory=dict)  # the reason, by endpoint id
    missing: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_every_endpoint() -> Mapping[int, Endpoint]:
    """Return the shared rows of all endpoints, retired ones included."""
    return {**ENDPOINTS.read(), **_RETIRED.read(Endpoint.with_retired.exclude(retired_at=None))}


def sync_endpoints(rule: DiscoveryRule, listing: Listing, rows: Mapping[int, Endpoint], now: datetime) -> Findings:
    """Add, update, restore and retire the rule's endpoints. `rows` has every endpoint, retired ones included."""
    gone, skipped, edits, watched = dict(listing.gone), [], [], 0
    wanted = [target for target in listing.targets if not _why_skipped(rule, target)]
    names = _new_names(wanted, {row.name for row in rows.values()})
    shared, credentials = rule.settings.get("settings", {}), rule.credentials
    for target in listing.targets:
        row = target.row
        if reason := _why_skipped(rule, target):
            skipped.append(Skipped(name=target.title, reason=reason))
            if row and row.discovery_rule_id == rule.pk and not row.retired_at:
                gone[row.pk] = reason
            continue
        try:
            spec = EndpointSpec(name=row.name if row else names[target.key], **_merged(shared, target.settings))
        except ValidationError as error:
            problem = error.errors()[0]
            reason = f"its {'.'.join(map(str, problem['loc'])) or 'endpoint'} {describe_validation_error(problem)}"
            skipped.append(Skipped(name=target.title, reason=reason))
            continue
        watched += 1
        settings = spec.model_dump(mode="json", exclude={"name"}, exclude_defaults=True)
        is_same = row and not row.retired_at and (row.settings, row.discovery_key) == (settings, target.key)
        if not (row and is_same and _has_credentials_of(rule, row)):
            edits.append((target, EndpointEdit(spec, settings, credentials.seal(), rule.pk, target.key)))
    if edits:
        _write(edits, now)
    for reason in set(gone.values()):
        ids = [pk for pk, why in gone.items() if why == reason]
        # A user may have taken one of them over since `rows` was read.
        retire_endpoints(list(rule.endpoints.filter(pk__in=ids).values_list("pk", flat=True)), reason, now)
    counts = {"endpoints": watched, "skipped": len(skipped)}
    return Findings(
        counts=counts, skipped=skipped[:MAX_LISTED], notes=listing.notes[:MAX_LISTED], missing=listing.missing
    )


def _why_skipped(rule: DiscoveryRule, target: Target) -> str:
    row = target.row
    if target.skipped_because or row is None:
        return target.skipped_because
    if row.retired_at:
        return REMOVED_BY_HAND if row.retired_because == REMOVED_BY_HAND else ""
    return "" if row.discovery_rule_id in (rule.pk, None) else f"another rule already watches it, as {row.name}"


def _has_credentials_of(rule: DiscoveryRule, row: Endpoint) -> bool:
    return row.discovery_rule_id == rule.pk and row.credentials == rule.credentials


def _merged(shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Return an endpoint's settings. Its own objectives override the rule's, and the rule's labels override its own."""
    merged = shared | own
    if objectives := shared.get("objectives", {}) | (own.get("objectives") or {}):
        merged["objectives"] = objectives
    labels = shared.get("labels", {}) | own.get("labels", {}) | shared.get("labels", {})
    return merged | {"labels": dict(itertools.islice(labels.items(), _MAX_LABELS))}


def _new_names(targets: Sequence[Target], taken: set[str]) -> dict[str, str]:
    """Return an unused name for each target that has no endpoint yet, by key."""
    new = [target for target in targets if target.row is None]
    namesakes, names = Counter(target.name for target in new), {}
    for target in new:
        candidates = _candidate_names(target, is_unique=namesakes[target.name] == 1)
        names[target.key] = next(name for name in candidates if name not in taken)
        taken.add(names[target.key])
    return names


def _candidate_names(target: Target, *, is_unique: bool) -> Iterator[str]:
    stem = name_stem(target.name)
    if is_unique:
        yield stem
    yield (qualified := f"{stem}.{name_stem(target.qualifier)[:90]}")
    yield from (f"{qualified}-{number}" for number in itertools.count(2))


def name_stem(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text).strip("-.")[:100] or "endpoint"


def _write(edits: Sequence[tuple[Target, EndpointEdit]], now: datetime) -> None:
    """Write the edits, except those of endpoints that a user has just taken over or removed."""
    ids = [target.row.pk for target, _ in edits if target.row]
    locked = Endpoint.with_retired.select_for_update().filter(pk__in=ids).order_by("pk")
    stored = {row.pk: row for row in locked if row.discovery_key and row.retired_because != REMOVED_BY_HAND}
    replicas = defaultdict(list)
    for replica in Replica.objects.select_for_update().filter(endpoint__in=stored):
        replicas[replica.endpoint_id].append(replica)
    changed = []
    for target, edit in edits:
        if target.row is None:
            changed.append(edited_rows(edit, None, [], now))
        elif row := stored.get(target.row.pk):
            changed.append(edited_rows(edit, row, replicas[row.pk], now))
    write_rows(changed)
