"""The rules that ship on. To add one, write its file and list it here."""

from alerts.rules.base import Rule
from alerts.rules.endpoint_down import EndpointDown
from alerts.rules.endpoint_unknown import EndpointUnknown
from alerts.rules.error_rate import ErrorRate
from alerts.rules.failing_jobs import FailingJobs
from alerts.rules.gpu_lost import GpuLost
from alerts.rules.hardware import HARDWARE_RULES
from alerts.rules.incompatible import Incompatible
from alerts.rules.kv_pressure import KvPressure
from alerts.rules.latency import Latency
from alerts.rules.latency_baseline import LatencyBaseline
from alerts.rules.mass_outage import MassOutage
from alerts.rules.memory_mismatch import MemoryMismatch
from alerts.rules.node_silent import NodeSilent
from alerts.rules.orphaned_engine import OrphanedEngine
from alerts.rules.replica_down import ReplicaDown
from alerts.rules.restarts import CrashLoop, EngineRestart, OomRestart
from alerts.rules.saturation import Saturation
from alerts.rules.spend import DailySpend, IdleWorkers
from alerts.rules.stuck_queue import StuckQueue
from alerts.rules.troubles import RolloutStalled
from alerts.rules.wrong_output import WrongOutput

RULES: list[Rule] = [
    MemoryMismatch(),
    StuckQueue(),
    WrongOutput(),
    OomRestart(),
    EngineRestart(),
    CrashLoop(),
    OrphanedEngine(),
    Incompatible(),
    NodeSilent(),
    GpuLost(),
    *HARDWARE_RULES,
    EndpointDown(),
    EndpointUnknown(),
    ReplicaDown(),
    RolloutStalled(),
    KvPressure(),
    Saturation(),
    Latency(),
    ErrorRate(),
    LatencyBaseline(),
    FailingJobs(),
    DailySpend(),
    IdleWorkers(),
    MassOutage(),
]
