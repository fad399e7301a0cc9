"""A disk that a test can fill: a tmpfs in a mount namespace of its own, or else a cap on the size of files."""

import contextlib
import errno
import resource
import subprocess
from pathlib import Path

import pytest

from tests.support.services import running


class Tmpfs:
    """Commands see it at `path` when they are run behind `prefix`. This process sees it at `seen_from_here`."""

    def __init__(self, path, holder):
        self.path, self.seen_from_here = path, Path(f"/proc/{holder.pid}/root{path}")
        self.prefix = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials", "--wd"]

    def fill(self, writer):
        with (self.seen_from_here / "filler").open("ab", buffering=0) as file, pytest.raises(OSError) as refusal:
            while True:
                file.write(bytes(65536))
        assert refusal.value.errno == errno.ENOSPC

    def empty(self, writer):
        (self.seen_from_here / "filler").unlink()


class CappedFiles:
    prefix = ()

    def __init__(self, path):
        self.path = self.seen_from_here = path

    def fill(self, writer):
        resource.prlimit(writer.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))

    def empty(self, writer):
        resource.prlimit(writer.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))


@contextlib.contextmanager
def small_disk(path, megabytes, *, may_mount=True):
    path.mkdir()
    script = f'mount -t tmpfs -o size={megabytes}m tmpfs "$0" && echo mounted && exec cat'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": path.parent}
    with running(["sh", "-c", 'exec unshare --map-root-user --mount sh -c "$0" "$1"', script, path], **pipes) as holder:
        yield Tmpfs(path, holder) if may_mount and holder.stdout.readline() else CappedFiles(path)
