"""The periodic jobs, each with the seconds between its runs. In embedded mode the web process acts as the worker.

Every job must be safe to skip, and to run twice at once.
"""

from collections.abc import Callable

from endpoints.changes import job as verdicts
from endpoints.latency.outliers import job as outliers
from endpoints.node_retirement import expire_retired_nodes, retire_nodes
from endpoints.state import uptime
from endpoints.tasks import expire_endpoint_history
from fleet.tasks import expire_events
from gpulse.alerts import baselines
from gpulse.alerts.incidents.charts import keep_incident_charts
from gpulse.alerts.rules.memory_growth import history_job
from gpulse.alerts.tasks import dispatch_notifications, evaluate_fleet
from gpulse.capacity.benchmarks.tasks import maintain_runs
from gpulse.capacity.cost import gpu_time
from gpulse.capacity.figures import jobs as figures
from gpulse.capacity.figures import traffic, trend_job
from gpulse.capacity.tasks import precompute_capacity
from gpulse.core.audit.log import expire_audit_log
from gpulse.core.auth.sign_in_throttle import expire_sign_in_attempts
from gpulse.core.tasks import expire_sessions, pack_history
from probes import backfills, discovery
from probes.tasks import dispatch_probes, record_polls

# Every worker runs these jobs, and claims its share of their work.
WORKER_JOBS: dict[Callable[[], None], float] = {
    dispatch_probes: 1,
    record_polls: 0.2,
    dispatch_notifications: 1,
}

# Only the leader runs these, because it has the fleet in its cache.
LEADER_JOBS: dict[Callable[[], None], float] = {
    evaluate_fleet: 1,
    retire_nodes: 5,
    discovery.run_discovery: discovery.EVERY_SECONDS,
    backfills.run_backfills: backfills.EVERY_SECONDS,
    uptime.record_uptime: uptime.EVERY_SECONDS,
    maintain_runs: 5,
    verdicts.judge_changes: verdicts.EVERY_SECONDS,
    outliers.find_slow_replicas: outliers.EVERY_SECONDS,
    baselines.learn_baselines: baselines.EVERY_SECONDS,
    history_job.read_memory_history: history_job.EVERY_SECONDS,
    gpu_time.record_holdings: gpu_time.EVERY_SECONDS,
    figures.store_traffic_figures: traffic.EVERY_SECONDS,
    trend_job.store_trend_point: trend_job.EVERY_SECONDS,
}

# The leader also runs these, on which no alert depends. In distributed mode beat schedules them. `gpulse health beat`
# and `gpulse doctor` rely on the shortest interval being at most 10 s.
HOUSEKEEPING_JOBS: dict[Callable[[], None], float] = {
    keep_incident_charts: 10,
    pack_history: 60,
    precompute_capacity: 60,
    figures.store_history_figures: 60,
    expire_retired_nodes: 3600,
    expire_events: 3600,
    expire_endpoint_history: 3600,
    expire_sessions: 3600,
    expire_sign_in_attempts: 3600,
    expire_audit_log: 3600,
}
