import contextlib

import psutil
import pytest

from gpulse.agent.collector import Collector
from gpulse.agent.optional_features import OptionalFeatures
from gpulse.agent.procfs import HostPaths, ProcFs
from tests.agent.stub_server import StubServer
from tests.support.nvml import FakeNvml
from tests.support.vllm_process import VllmProcess


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def install_nvml(tmp_path, monkeypatch):
    def install(**options):
        nvml = FakeNvml(tmp_path / "nvml", **options)
        for name, value in nvml.env.items():
            monkeypatch.setenv(name, value)
        return nvml

    return install


@pytest.fixture
def nvml(install_nvml):
    return install_nvml()


@pytest.fixture
def collector(stack, tmp_path):
    """Makes collectors that share a state directory. They read the real /proc, but no real kernel log or cgroup."""

    def make(deadline=5, logs=(), roots=None, **features):
        state = tmp_path / "state"
        state.mkdir(exist_ok=True)
        roots = roots or HostPaths(cgroup=tmp_path / "cgroup", kmsg=tmp_path / "kmsg")
        made = Collector(
            "node-1", 1, deadline, [str(pattern) for pattern in logs], state, roots, OptionalFeatures(**features)
        )
        stack.callback(made.close)
        return made

    return make


@pytest.fixture
def vllm(stack, tmp_path):
    return lambda *flags, **options: stack.enter_context(VllmProcess(tmp_path, *flags, **options))


@pytest.fixture
def server():
    with StubServer() as server:
        yield server


@pytest.fixture
def only_our_processes(monkeypatch):
    """Any other vLLM on this machine would be probed, or be a rival for a log that names no engine."""
    family = psutil.Process()
    monkeypatch.setattr(
        ProcFs, "pids", lambda _: {family.pid, *(child.pid for child in family.children(recursive=True))}
    )
