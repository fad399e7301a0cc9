"""Runs `scontrol show` for a node or a job, and parses its output."""

import re
import subprocess
from dataclasses import dataclass

_DEADLINE_SECONDS = 5
_MAX_INDEX = 1024
_UNAVAILABLE_STATE = re.compile(r"\bState=\S*?(DRAIN|DOWN|FAIL|MAINT|RESERVED)")


@dataclass(frozen=True)
class SlurmNode:
    gpu_count: int  # the GPUs that Slurm manages
    # Allocated GPU indexes; None if Slurm gives only a count, or allocates fractions of GPUs.
    used: frozenset[int] | None
    unavailable_state: str | None  # DRAIN, DOWN and so on


@dataclass(frozen=True)
class SlurmJob:
    user: str | None
    indexes: frozenset[int]


def show(kind: str, name: str) -> str | None:
    try:
        command = ["scontrol", "--details", "--oneliner", "show", kind, name]
        completed = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_DEADLINE_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return completed.stdout.decode(errors="replace") if completed.returncode == 0 else None


def parse_node(text: str) -> SlurmNode | None:
    if not (managed := re.search(r"\bGres=(\S+)", text)):
        return None
    count = sum(number for name, number, _ in _parse_gres(managed[1]) if name == "gpu")
    in_use, unavailable = re.search(r"\bGresUsed=(\S+)", text), _UNAVAILABLE_STATE.search(text)
    taken = [
        gres for gres in _parse_gres(in_use[1] if in_use else "") if gres[0] in ("gpu", "shard", "mps") and gres[1]
    ]
    is_exact = (in_use or not count) and all(
        name == "gpu" and len(indexes) == number for name, number, indexes in taken
    )
    used = frozenset(index for _, _, indexes in taken for index in indexes) if is_exact else None
    return SlurmNode(count, used, unavailable[1] if unavailable else None)


def parse_job(text: str, node: str) -> SlurmJob:
    user = re.search(r"\bUserId=([^\s(]+)", text)
    blocks = re.findall(r"\bNodes=(\S+)\s+CPU_IDs=\S*\s+Mem=\S*\s+GRES=(\S*)", text)
    on_node = [
        gres
        for hosts, given in blocks
        if _hostlist_contains(hosts, node)
        for gres in _parse_gres(given)
        if gres[0] == "gpu"
    ]
    return SlurmJob(user[1] if user else None, frozenset(index for _, _, indexes in on_node for index in indexes))


def _parse_gres(text: str) -> list[tuple[str, int, set[int]]]:
    """Return each resource's name, count and indexes from `gpu:a100:2(IDX:0,3),gpu:(null):0(IDX:N/A),shard:0`."""
    found = re.findall(r"(?:^|,)([a-z]+)(?::[^:,]+)?:(\d{1,6})(?:\(([^)]*)\))?(?=[,(]|$)", text)
    return [(name, int(count), _numbers(more[4:]) if more[:4] == "IDX:" else set()) for name, count, more in found]


def _numbers(text: str) -> set[int]:
    return {number for low, high in _ranges(text) for number in range(low, min(high, _MAX_INDEX) + 1)}


def _ranges(text: str) -> list[tuple[int, int]]:
    return [(int(low), int(high or low)) for low, high in re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", text)]


def _hostlist_contains(hosts: str, node: str) -> bool:
    """Return whether a Slurm host list such as `gpu[01-04,09],big1` includes the node."""
    for host in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", hosts):
        parts = re.split(r"\[([^\]]*)\]", host)
        if match := re.fullmatch(r"(\d{1,9})".join(map(re.escape, parts[::2])), node):
            pairs = zip(map(int, match.groups()), map(_ranges, parts[1::2]), strict=True)
            if all(any(low <= number <= high for low, high in ranges) for number, ranges in pairs):
                return True
    return False
