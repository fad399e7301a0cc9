"""Reads the node's RAM, disks, IP addresses and InfiniBand ports."""

import contextlib
import ipaddress
import os
import re
import socket
from pathlib import Path

import psutil

from gpulse.agent.background import BackgroundCall
from gpulse.agent.infiniband import read_ports
from gpulse.agent.procfs import ProcFs, container_of, read_counter, read_text
from gpulse.protocol.report import Disk, Host, InfinibandPort

_MAX_DISKS = 32
_MAX_ADDRESSES = 64
_ALWAYS_FULL = {"squashfs", "iso9660", "erofs"}
_READ_ONLY_DEVICE = re.compile(r"^\d+ \d+ (\d+):(\d+) .* - \S+ \S+ ro(?:,|$)", re.MULTILINE)
_OVERLAY_ROOT = re.compile(r"^(?:\S+ ){4}/ .* - overlay ", re.MULTILINE)


class HostReader:
    def __init__(self, proc: ProcFs, infiniband: Path, deadline_seconds: float) -> None:
        self._proc = proc
        self._disks = BackgroundCall[list[Disk]]("the disks", deadline_seconds)
        self._infiniband = infiniband
        self._ports = BackgroundCall[list[InfinibandPort] | None]("the InfiniBand ports", deadline_seconds)
        self._in_container = _in_container(proc.root / "self")

    def read(self) -> Host:
        uptime = read_text(self._proc.root / "uptime").partition(".")[0]
        return Host(
            hostname=socket.gethostname(),
            boot_id=self._proc.boot_id,
            addresses=_addresses(),
            memory_total_bytes=self._memory_bytes("MemTotal"),
            memory_available_bytes=self._memory_bytes("MemAvailable"),
            disks=self._disks.run(lambda: _disks(read_text(self._proc.root / "self/mountinfo"))) or [],
            oom_kills=read_counter(self._proc.root / "vmstat", "oom_kill"),
            uptime_seconds=int(uptime) if uptime.isdecimal() else None,
            in_container=self._in_container,
            infiniband=self._ports.run(lambda: read_ports(self._infiniband)),
        )

    def _memory_bytes(self, name: str) -> int | None:
        kib = read_counter(self._proc.root / "meminfo", name)
        return None if kib is None else kib * 1024


def _in_container(proc_self: Path) -> bool | None:
    if not (mounts := read_text(proc_self / "mountinfo")):
        return None
    has_marker_file = any(os.access(proc_self / "root" / name, os.F_OK) for name in (".dockerenv", "run/.containerenv"))
    return has_marker_file or bool(_OVERLAY_ROOT.search(mounts) or container_of(read_text(proc_self / "cgroup")))


def _addresses() -> list[str]:
    found = []
    with contextlib.suppress(OSError):
        for entries in psutil.net_if_addrs().values():
            for entry in entries:
                if entry.family in (socket.AF_INET, socket.AF_INET6):
                    address = ipaddress.ip_address(entry.address.partition("%")[0])
                    if not address.is_loopback and not address.is_link_local:
                        found.append(str(address))
    return list(dict.fromkeys(found))[:_MAX_ADDRESSES]


def _disks(mounts: str) -> list[Disk]:
    """Return each local file system once, under its shortest mount path.

    The path / is always included, because a container's root is not on a device.
    """
    paths = {"/"}
    with contextlib.suppress(OSError):
        paths |= {mount.mountpoint for mount in psutil.disk_partitions() if mount.fstype not in _ALWAYS_FULL}
    read_only = {os.makedev(int(major), int(minor)) for major, minor in _READ_ONLY_DEVICE.findall(mounts)}
    disks: dict[int, Disk] = {}
    for path in sorted(paths, key=lambda path: (len(path), path)):
        with contextlib.suppress(OSError):
            device = Path(path).stat().st_dev
            if device not in disks and Path(path).is_dir() and (usage := psutil.disk_usage(path)).total:
                disks[device] = Disk(
                    path=path,
                    total_bytes=usage.total,
                    free_bytes=usage.free,
                    read_only=device in read_only if mounts else None,
                )
    return list(disks.values())[:_MAX_DISKS]
