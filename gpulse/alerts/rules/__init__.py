"""The alert rules, all enabled by default.

To add one, write its file, list it in `RULES`, and add it to `RULE_DESCRIPTIONS` and the runbook.
"""

from gpulse.alerts.rules.apply_failed import ApplyFailed
from gpulse.alerts.rules.base import Rule
from gpulse.alerts.rules.discovery_failing import DiscoveryFailing
from gpulse.alerts.rules.endpoint_down import EndpointDown
from gpulse.alerts.rules.endpoint_unknown import EndpointUnknown
from gpulse.alerts.rules.error_rate import ErrorRate
from gpulse.alerts.rules.failing_jobs import FailingJobs
from gpulse.alerts.rules.gpu_lost import GpuLost
from gpulse.alerts.rules.hardware import HARDWARE_RULES
from gpulse.alerts.rules.incompatible import Incompatible
from gpulse.alerts.rules.kv_pressure import KvPressure
from gpulse.alerts.rules.latency import Latency
from gpulse.alerts.rules.latency_baseline import LatencyBaseline
from gpulse.alerts.rules.lost_replicas import RolloutStalled
from gpulse.alerts.rules.mass_outage import MassOutage
from gpulse.alerts.rules.memory_growth.rule import MemoryGrowth
from gpulse.alerts.rules.memory_mismatch import MemoryMismatch
from gpulse.alerts.rules.mixed_models import MixedModels
from gpulse.alerts.rules.node_silent import NodeSilent
from gpulse.alerts.rules.orphaned_engine import OrphanedEngine
from gpulse.alerts.rules.probes_failing import ProbesFailing
from gpulse.alerts.rules.regression import RegressionRule
from gpulse.alerts.rules.replica_down import ReplicaDown
from gpulse.alerts.rules.restarts import CrashLoop, EngineRestart, OomRestart
from gpulse.alerts.rules.rule_failing import RuleFailing
from gpulse.alerts.rules.saturation import Saturation
from gpulse.alerts.rules.slo_burn import SloBurn
from gpulse.alerts.rules.slow_replica import SlowReplica
from gpulse.alerts.rules.spend import DailySpend, IdleWorkers
from gpulse.alerts.rules.stuck_queue import StuckQueue
from gpulse.alerts.rules.wrong_output import WrongOutput

RULES: list[Rule] = [
    MemoryMismatch(),
    StuckQueue(),
    WrongOutput(),
    OomRestart(),
    EngineRestart(),
    CrashLoop(),
    MemoryGrowth(),
    OrphanedEngine(),
    Incompatible(),
    NodeSilent(),
    GpuLost(),
    *HARDWARE_RULES,
    EndpointDown(),
    EndpointUnknown(),
    ReplicaDown(),
    RolloutStalled(),
    MixedModels(),
    SlowReplica(),
    RegressionRule(),
    KvPressure(),
    Saturation(),
    SloBurn(),
    Latency(),
    ErrorRate(),
    LatencyBaseline(),
    FailingJobs(),
    DailySpend(),
    IdleWorkers(),
    RuleFailing(),
    ProbesFailing(),
    DiscoveryFailing(),
    ApplyFailed(),
    MassOutage(),
]
