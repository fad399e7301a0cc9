"""Finds the Deployments and StatefulSets behind a selector, which give the desired replica count."""

import re
from collections.abc import Mapping

from gpulse.clients.platforms.kubernetes.api import KubernetesApi
from gpulse.clients.platforms.kubernetes.messages import filter_status_message
from gpulse.clients.platforms.kubernetes.objects import KubernetesWorkload

_TERMS = re.compile(r"(?:[^,(]|\([^)]*\))+")
_TERM = re.compile(r"(!)?\s*([\w./-]+)(?:\s*(==?|!=)\s*([\w.-]*)|\s+(in|notin)\s*\(([^)]*)\))?")


def matches(selector: str, labels: Mapping[str, str]) -> bool:
    """Return whether labels match a selector. The API cannot select workloads by their pod template's labels."""
    return all(_term_matches(term.strip(), labels) for term in _TERMS.findall(selector))


def _term_matches(term: str, labels: Mapping[str, str]) -> bool:
    if not (parts := _TERM.fullmatch(term)):
        return False
    negated, name, operator, value, set_operator, values = parts.groups()
    if operator:
        return (labels.get(name) == value) != (operator == "!=")
    if set_operator:
        return (labels.get(name) in [item.strip() for item in values.split(",")]) != (set_operator == "notin")
    return (name in labels) != bool(negated)


async def find_owners(api: KubernetesApi, selector: str) -> list[KubernetesWorkload] | None:
    """Return the workloads whose pods match. Return None if none matched but a list could not be read."""
    lists = [await api.optional_list(KubernetesWorkload, resource, {}) for resource in ("deployments", "statefulsets")]
    found = [
        workload
        for listed in lists
        for workload in listed or []
        if matches(selector, workload.spec.template.metadata.labels)
    ]
    return found or (None if None in lists else [])


def replica_failure_notes(owners: list[KubernetesWorkload]) -> list[str]:
    return [
        f"{owner.metadata.name} cannot make its pods: {filter_status_message(condition.message)}"
        for owner in owners
        for condition in owner.status.conditions
        if (condition.type, condition.status) == ("ReplicaFailure", "True")
    ]
