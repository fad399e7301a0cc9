"""The status of an endpoint whose pods are gone, when nothing shows whether they were deleted or lost."""

from datetime import datetime, timedelta

from endpoints.models import Endpoint, State
from endpoints.state.status import Status, UnknownCause
from gpulse.clients.platforms.base import Disappearance, PlatformProblem

_KEPT = timedelta(hours=1)
_KEPT_IF_URGENT = timedelta(days=1)
ACCEPT_HINT = "If that was intended, choose Accept the loss on the endpoint's page."


def is_urgent(gone: Disappearance) -> bool:
    """Return whether the pods went abruptly, while users were sending requests."""
    return bool(gone.was_in_use) and not gone.terminated_together


def doubtful_disappearance(row: Endpoint, now: datetime) -> Disappearance | None:
    """Return the disappearance of a discovered endpoint's pods, for as long as it may be an outage."""
    snapshot = row.platform.snapshot
    if not (row.discovery_key and snapshot and (gone := snapshot.disappearance)):
        return None
    # Deleting one pod by hand looks just like deleting its workload, so that takes more evidence.
    was_needed = gone.was_in_use if gone.terminated_together > 1 else gone.was_used_that_day
    if gone.terminated_together and not was_needed:
        return None
    return gone if now - gone.at < (_KEPT_IF_URGENT if is_urgent(gone) else _KEPT) else None


def vanished_status(gone: Disappearance) -> Status:
    summary = "its pods are gone: either its workload was deleted or scaled to zero, or it cannot replace them"
    use = "in the last 15 minutes" if gone.was_in_use else "in the last day" if gone.was_used_that_day else ""
    evidence = [
        f"It served requests {use}." if use else "No user's request was seen in the last day.",
        f"Unless its pods return, it retires {'a day' if is_urgent(gone) else 'an hour'} after they went.",
    ]
    problem = _problem(gone, summary, evidence)
    return Status(State.UNKNOWN, summary, problem.cause, trouble=problem, since=gone.at)


def without_prefill_status(gone: Disappearance) -> Status:
    summary = "its prefill pods are gone: their workload was deleted or scaled to zero, or it cannot replace them"
    evidence = [
        "The other pods have taken requests since." if gone.has_served_since else "The other pods can serve alone.",
        "Unless the prefill pods return, it counts as unsplit an hour after they went.",
    ]
    problem = _problem(gone, summary, evidence)
    return Status(State.DEGRADED, "no pod is left", problem.cause, trouble=problem, since=gone.at)


def how_to_settle(gone: Disappearance) -> str:
    if gone.owner_kind in ("Deployment", "StatefulSet"):
        return "With the right to list deployments and statefulsets, gpulse could tell which."
    return f"gpulse cannot tell which, since it does not read their owner, of the kind {gone.owner_kind}."


def _problem(gone: Disappearance, summary: str, evidence: list[str]) -> PlatformProblem:
    how = "terminated gracefully" if gone.terminated_together else "were not seen to terminate together"
    return PlatformProblem(
        cause=UnknownCause.PODS_VANISHED,
        summary=summary,
        evidence=[f"The last pods {how}, and none has replaced them.", *evidence, how_to_settle(gone)],
        fix=(
            f"See whether their {gone.owner_kind} still exists. If so, read its events for a quota or an admission"
            f" webhook that refuses its pods. If not, choose Accept the loss on the endpoint's page."
        ),
    )
