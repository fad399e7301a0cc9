"""Finds what sets a slow replica's GPUs and launch apart from a peer's, or from its own earlier readings."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from endpoints.changes.traits import differing_settings, traits_of
from endpoints.latency.explain.causes import SHARED_FIX, THROTTLED_FIX
from endpoints.latency.explain.evidence import listed
from endpoints.latency.explain.gpu_history import Span, gpu_histories
from endpoints.latency.explain.inputs import GpuHistory, GpuReadings
from endpoints.latency.explain.signals import clock_drop
from endpoints.latency.outliers.verdict import GPU_THROTTLED, LOW_CLOCKS, NARROW_LINK
from endpoints.snapshot import ReplicaView
from fleet.gpu_activity import GpuActivity, gpu_activity
from fleet.gpu_contention import THROTTLE_CAUSES
from fleet.models import Gpu, Node
from gpulse.protocol import report as schema

_MAX_NODES = 4  # of one replica, whose history is read
_MIN_FACTOR = 1.1  # between two clocks or power limits
_MIN_THROTTLED_SHARE = 0.2
_TRAIT_NAMES = {"version": "engine version", "image": "image", "driver": "driver"}


@dataclass(frozen=True)
class Difference:
    cause: str
    clause: str  # continues a summary, as in "GPU 0 of gpu-1 is throttled"
    evidence: str
    fix: str
    gpu: Gpu | None = None


@dataclass(frozen=True)
class GpuState:
    gpu: Gpu
    reading: schema.Gpu  # the newest
    history: GpuHistory  # with the span's means as `during`


def gpu_states(replica: ReplicaView, span: Span) -> list[GpuState]:
    """Return the replica's GPUs that are being reported, each with its mean readings in the span."""
    by_node: dict[Node, list[Gpu]] = defaultdict(list)
    for gpu in replica.gpus:
        if gpu.node.is_live(span[1]):
            by_node[gpu.node].append(gpu)
    launches, states = {engine.launch_id for engine in replica.launches}, []
    for node, gpus in list(by_node.items())[:_MAX_NODES]:
        histories = gpu_histories(node, {gpu.uuid for gpu in gpus}, launches, None, span)
        states += [GpuState(gpu, gpu.reading, histories[gpu.uuid]) for gpu in gpus if gpu.reading]
    return states


def gpu_differences(own: Sequence[GpuState], peers: Sequence[GpuState]) -> list[Difference]:
    """Return what slows these GPUs and not the peer's, the likeliest cause first. With no peer, only plain faults."""
    # A replica is as slow as its slowest GPU.
    peer = min(peers, key=lambda state: state.history.during.sm_clock_mhz or math.inf, default=None)
    checks = (_throttling, _neighbour, _power_limit, _clocks, _link)
    return [found for check in checks for state in own if (found := check(state, peer))]


def _throttling(own: GpuState, peer: GpuState | None) -> Difference | None:
    during, usual = own.history.during, peer.history.during if peer else GpuReadings()
    if during.throttled_share - usual.throttled_share < _MIN_THROTTLED_SHARE:
        return None
    reasons = ", ".join(reason for reason in own.history.throttle_reasons if reason in THROTTLE_CAUSES)
    evidence = f"{own.history.label} was throttled in {during.throttled_share:.0%} of its readings"
    evidence += f" ({reasons})" if reasons else ""
    evidence += "." if during.temperature_celsius is None else f", at {during.temperature_celsius:.0f} °C."
    return Difference(GPU_THROTTLED, f"{own.history.label} is throttled", evidence, THROTTLED_FIX, own.gpu)


def _neighbour(own: GpuState, peer: GpuState | None) -> Difference | None:
    label, neighbours = own.history.label, own.history.neighbours
    if len(neighbours) <= (len(peer.history.neighbours) if peer else 0):
        return None
    evidence = f"{label} also runs {listed(neighbours)}."
    return Difference("gpu-shared", f"another program shares {label}", evidence, SHARED_FIX, own.gpu)


def _power_limit(own: GpuState, peer: GpuState | None) -> Difference | None:
    limit, usual = own.reading.power_limit_watts, peer.reading.power_limit_watts if peer else None
    if not (limit and usual and usual >= _MIN_FACTOR * limit):
        return None
    label = own.history.label
    evidence = f"{label} has a power limit of {limit:.0f} W, against its peer's {usual:.0f} W."
    fix = f"Raise the power limit of {label}. On NVIDIA, run `nvidia-smi -i {own.gpu.uuid} -pl {usual:.0f}`."
    return Difference("power-limit", f"{label} has a lower power limit", evidence, fix, own.gpu)


def _clocks(own: GpuState, peer: GpuState | None) -> Difference | None:
    if peer is None:
        return None
    history, label = replace(own.history, before=peer.history.during), own.history.label
    memory, usual_memory = own.reading.memory_clock_mhz, peer.reading.memory_clock_mhz
    if clock_drop(history) >= math.log(_MIN_FACTOR):
        name, clock, usual = "SM", history.during.sm_clock_mhz, history.before.sm_clock_mhz
    elif memory and usual_memory and usual_memory >= _MIN_FACTOR * memory and _is_working(own):
        name, clock, usual = "memory", memory, usual_memory
    else:
        return None
    reasons = ", ".join(reason for reason in history.throttle_reasons if reason != "idle")
    evidence = f"{label} runs its {name} clock at {clock:,.0f} MHz, against its peer's {usual:,.0f} MHz."
    evidence += f" It reports {reasons}." if reasons else ""
    fix = "Look for locked clocks with `nvidia-smi -q -d CLOCK,PERFORMANCE`; `nvidia-smi -rgc` and `-rmc` unlock them."
    return Difference(LOW_CLOCKS, f"{label} runs at a lower clock", evidence, fix, own.gpu)


def _link(own: GpuState, peer: GpuState | None) -> Difference | None:
    if peer is None or not _is_working(own):  # an idle GPU narrows its link to save power
        return None
    label = own.history.label
    for form, value, usual in (
        ("x{}", own.reading.pcie_width, peer.reading.pcie_width),
        ("generation {}", own.reading.pcie_generation, peer.reading.pcie_generation),
    ):
        if value and usual and value < usual:
            evidence = f"{label} has a PCIe link of {form.format(value)}, against its peer's {form.format(usual)}."
            fix = f"Check the slot and the riser of {label}, and power the machine off and on."
            return Difference(NARROW_LINK, f"{label} has a slower PCIe link", evidence, fix, own.gpu)
    return None


def _is_working(state: GpuState) -> bool:
    return gpu_activity(state.reading) is not GpuActivity.IDLE


def setup_differences(replica: ReplicaView, peer: ReplicaView) -> Iterator[Difference]:
    """Yield the flags, version, image and driver that are known of both replicas, and differ."""
    own, theirs = traits_of(replica), traits_of(peer)
    pairs = ((theirs[kind], own[kind]) for kind in ("flags", "cache"))
    settings = [setting for usual, value in pairs if usual and value for setting in differing_settings(usual, value)]
    if settings:
        names = listed([name for name, _, _ in settings])
        values = listed([f"{name} is {value} (its peer has {usual})" for name, usual, value in settings])
        fix = f"Start it with the same {names} as {peer.label}."
        yield Difference("different-flags", f"it has other flags ({names})", f"Its flags differ: {values}.", fix)
    for trait, name in _TRAIT_NAMES.items():
        if own[trait] and theirs[trait] and own[trait] != theirs[trait]:
            evidence = f"Its {name} is {own[trait]}, against its peer's {theirs[trait]}."
            fix = f"Give it the {name} of {peer.label}, {theirs[trait]}."
            yield Difference(f"different-{trait}", f"it has another {name}", evidence, fix)


def place_of(replica: ReplicaView) -> str | None:
    """Return the replica's GPUs, as in "GPU 0 of gpu-1", or else its node, or None if neither is known."""
    if gpus := replica.gpus:
        return listed([f"{gpu.label} of {gpu.node.name}" for gpu in gpus])
    members = replica.instance.members if replica.instance else []
    return replica.node.name if replica.node else listed([member.node for member in members if member.node]) or None
