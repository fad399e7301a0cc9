"""How many pods the Deployments and StatefulSets behind a selector are meant to have."""

import re
from collections.abc import Mapping

from gpulse.clients.platforms.kubernetes.api import KubernetesApi
from gpulse.clients.platforms.kubernetes.messages import filter_status_message
from gpulse.clients.platforms.kubernetes.objects import KubernetesWorkload

_TERMS = re.compile(r"(?:[^,(]|\([^)]*\))+")
_TERM = re.compile(r"(!)?\s*([\w./-]+)(?:\s*(==?|!=)\s*([\w.-]*)|\s+(in|notin)\s*\(([^)]*)\))?")


def matches(selector: str, labels: Mapping[str, str]) -> bool:
    """The API can select a workload by its own labels, but not by those that it gives its pods."""
    return all(_term_matches(term.strip(), labels) for term in _TERMS.findall(selector))


def _term_matches(term: str, labels: Mapping[str, str]) -> bool:
    if not (parts := _TERM.fullmatch(term)):
        return False
    negated, name, operator, value, set_operator, values = parts.groups()
    if operator:
        return (labels.get(name) == value) != (operator == "!=")
    if set_operator:
        return (labels.get(name) in [one.strip() for one in values.split(",")]) != (set_operator == "notin")
    return (name in labels) != bool(negated)


async def find_owners(api: KubernetesApi, selector: str) -> list[KubernetesWorkload] | None:
    """None where there may be some that could not be read."""
    lists = [await api.optional_list(KubernetesWorkload, resource, {}) for resource in ("deployments", "statefulsets")]
    found = [one for listed in lists for one in listed or [] if matches(selector, one.spec.template.metadata.labels)]
    return found or (None if None in lists else [])


def replica_failure_notes(owners: list[KubernetesWorkload]) -> list[str]:
    return [
        f"{owner.metadata.name} cannot make its pods: {filter_status_message(condition.message)}"
        for owner in owners
        for condition in owner.status.conditions
        if (condition.type, condition.status) == ("ReplicaFailure", "True")
    ]
