"""Writes what was found about a slow replica: where it runs, what differs there, and what to do."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from endpoints.latency.explain.evidence import MAX_NAMED, describe_seconds, listed
from endpoints.latency.outliers.decay import Decay, StartFigures
from endpoints.latency.outliers.differences import Difference, gpu_differences, gpu_states, place_of, setup_differences
from endpoints.latency.outliers.peers import PROBES, Lag
from endpoints.latency.outliers.verdict import LOW_CLOCKS, Measure, SlowReplicaFinding
from endpoints.snapshot import ReplicaView

_GPU_SPAN = timedelta(minutes=3)
_RESTART = "Restart it, when the other replicas or a quiet hour allow."
# By measure: the cause, the figure's name, and what to do if a restart does not help.
_DECAYS = {
    "acceptance": (
        "speculation-decay",
        "acceptance rate of speculative decoding",
        "If the rate stays low, the traffic suits the draft less: use fewer draft tokens.",
    ),
    "hit-rate": (
        "prefix-cache-decay",
        "prefix cache hit rate",
        "If the rate stays low, the prompts or their routing have changed.",
    ),
    "decode-speed": ("decode-decay", "ITL", "If it stays slow, check its GPUs and its node."),
}


def lag_finding(replica: ReplicaView, peers: Sequence[ReplicaView], lag: Lag, now: datetime) -> SlowReplicaFinding:
    """Describe a replica that is slower than these peers. What differs is taken against the first of them."""
    name, peer, span = _name(replica), peers[0], (now - _GPU_SPAN, now)
    others = "its peers" if len(replica.endpoint.replicas) > 2 else "its peer"
    evidence = [*_lag_evidence(lag), f"It is compared with {listed([other.label for other in peers])}."]
    figures = {
        "times_slower": round(lag.ratio, 2),
        f"{lag.latency}_ms": round(1000 * lag.seconds, 1),
        f"peer_{lag.latency}_ms": round(1000 * lag.peer_seconds, 1),
    }
    measure: Measure = lag.latency if lag.basis != "probes" else "probe-itl" if lag.latency == "itl" else "probe-ttft"
    own_gpus, peer_gpus = gpu_states(replica, span), gpu_states(peer, span)
    differences = [*gpu_differences(own_gpus, peer_gpus), *setup_differences(replica, peer)]
    if lag.basis == "unfair-share":
        # A difference may add to the lag, unless it is only the lower clock of a busier GPU.
        evidence += [difference.evidence for difference in differences[:MAX_NAMED] if difference.cause != LOW_CLOCKS]
        summary = f"{name} is slower than {others} because it gets more than its share of the traffic"
        fix = (
            "Fix the load balancing, and leave the replica running. Look for sticky sessions, long-lived connections"
            " and unequal weights, or balance by the number of running requests."
        )
        return _finding(replica, measure, "unfair-share", summary, evidence, fix, figures, lag.ratio)
    summary = f"{name} is {_slower(lag.ratio)} than {others}"
    fix = "Take it out of the load balancer and restart it. If it stays slow, check its node's CPU, GPUs and network."
    if not differences:
        seen = "clocks, throttling, power limit, PCIe link, other programs, driver and flags"
        evidence += [f"Nothing that gpulse can see differs{f': it compared {seen}' * bool(own_gpus and peer_gpus)}."]
    if not (replica.gpus and peer.gpus):
        evidence += [
            "No agent shows the GPUs of both replicas, so they are assumed to be of one type. With an agent on each"
            " node, gpulse would also compare clocks, throttling, power limits and other programs."
        ]
    return _finding(replica, measure, "unknown", summary, evidence, fix, figures, lag.ratio, differences)


def _lag_evidence(lag: Lag) -> list[str]:
    latency = lag.latency.upper()
    against = f"{describe_seconds(lag.seconds)}, against a peer's {describe_seconds(lag.peer_seconds)}"
    if lag.basis == "probes":
        return [f"The median {latency} of its last {PROBES} generation probes is {against}."]
    measured = f"Its mean {latency} in the last {lag.minutes} min is {against}."
    if lag.interval:
        interval = f"95% interval {lag.interval[0]:.2f} to {lag.interval[1]:.2f}"
        return [f"{measured} At like load and request shape, it is {lag.ratio:.2f} times theirs ({interval})."]
    if lag.basis == "unfair-share":
        return [measured, f"It gets {lag.work:.1f} times a peer's traffic, and is not shown to be slower at like load."]
    return [f"{measured} Load does not explain that: it did {lag.work:.1f} times a peer's work."]


def decay_finding(replica: ReplicaView, decay: Decay, start: StartFigures, now: datetime) -> SlowReplicaFinding:
    cause, figure, otherwise = _DECAYS[decay.measure]
    when = "at its start" if start.is_from_launch else "when gpulse first saw it serve"
    name, ratio, differences = _name(replica), None, []
    if decay.measure == "decode-speed":
        ratio = decay.now / decay.at_start
        summary = f"{name} decodes {_slower(ratio)} than {when}"
        evidence = [
            f"Its ITL is {describe_seconds(decay.now)}. At like load, it was {describe_seconds(decay.at_start)}."
        ]
        figures = {"times_slower": round(ratio, 2), "itl_ms": round(1000 * decay.now, 1)}
        differences = gpu_differences(gpu_states(replica, (now - _GPU_SPAN, now)), [])
    else:
        summary = f"The {figure} of {name} has fallen since its start"
        evidence = [f"It is {decay.now:.0%}, against {decay.at_start:.0%} {when}, for requests of like lengths."]
        if decay.at_peers is None:
            evidence += ["It has no serving peer, so a change in what the prompts contain cannot be ruled out."]
        else:
            evidence += [f"A peer still has {decay.at_peers:.0%}."]
        key = decay.measure.replace("-", "_")
        figures = {f"{key}_percent": round(100 * decay.now), f"start_{key}_percent": round(100 * decay.at_start)}
    fix = f"{_RESTART} {otherwise}"
    return _finding(replica, decay.measure, cause, summary, evidence, fix, figures, ratio, differences)


def _finding(
    replica: ReplicaView,
    measure: Measure,
    cause: str,
    summary: str,
    evidence: list[str],
    fix: str,
    figures: dict[str, float],
    ratio: float | None,
    differences: Sequence[Difference] = (),
) -> SlowReplicaFinding:
    """Return the finding. The first of the differences, if there is one, replaces its cause and its fix."""
    first, gpus = next(iter(differences), None), replica.gpus
    gpu = (first and first.gpu) or (gpus[0] if len(gpus) == 1 else None)
    node = gpu.node if gpu else replica.node
    lines = [difference.evidence for difference in differences[: 2 * MAX_NAMED]]
    if first:
        place = place_of(replica) if len(gpus) == 1 else None
        summary += f": {first.clause.replace(place, 'that GPU') if place else first.clause}"
    return SlowReplicaFinding(
        measure=measure,
        cause=first.cause if first else cause,
        summary=summary,
        evidence=[evidence[0], *lines, *evidence[1:]],
        fix=first.fix if first else fix,
        figures=figures,
        ratio=ratio,
        node=node.name if node else None,
        gpu=gpu.uuid if gpu else None,
    )


def _name(replica: ReplicaView) -> str:
    """Name the replica by its place, and by its URL or pod too if the place does not tell it from the others."""
    if not (place := place_of(replica)):
        return replica.name
    return f"{replica.name if replica.label == replica.row.key else replica.endpoint.row.name} on {place}"


def _slower(ratio: float) -> str:
    return f"{ratio - 1:.0%} slower" if ratio < 2 else f"{ratio:.{int(ratio < 10)}f} times slower"
