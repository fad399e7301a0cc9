"""The database models of benchmark runs and precomputed results."""

from functools import cached_property

from django.db import models

from endpoints.models import Endpoint
from gpulse.capacity.benchmarks.schemas import RunSetup, RunSpec, RunSummary


class RunState(models.TextChoices):
    QUEUED = "queued"
    RUNNING = "running"
    FINISHED = "finished"
    CANCELLED = "cancelled"
    FAILED = "failed"
    LOST = "lost"  # the run's process died


ACTIVE_STATES = (RunState.QUEUED, RunState.RUNNING)
LARGE_FIELDS = ("result", "charts")


class Run(models.Model):
    """One benchmark or sweep. The row is kept when its endpoint is deleted."""

    endpoint = models.ForeignKey(Endpoint, models.SET_NULL, null=True, related_name="runs")
    endpoint_name = models.CharField(max_length=200, default="")  # the name when the run was created
    is_sweep = models.BooleanField(default=False)
    label = models.CharField(max_length=200, default="")
    state = models.CharField(max_length=16, choices=RunState, default=RunState.QUEUED, db_index=True)
    reason = models.TextField(default="")  # why the run did not finish
    created_by = models.CharField(max_length=200, default="")
    created_at = models.DateTimeField()
    # Both are None for an upload that gives no time, or no time zone.
    started_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)
    dated_at = models.DateTimeField(db_index=True)  # the best estimate of when it ran; used for ordering

    request = models.JSONField(default=dict)  # a RunSpec; empty for an upload
    digest = models.CharField(max_length=64, null=True, unique=True)  # hash of the result and the endpoint
    target_url = models.CharField(max_length=520, default="")
    replicas = models.PositiveIntegerField(null=True)  # how many replicas were behind the target URL
    setup_json = models.JSONField(null=True)

    heartbeat_at = models.DateTimeField(null=True)
    progress = models.JSONField(default=dict)
    cancelled_by = models.CharField(max_length=200, default="")  # who asked to cancel the run

    result = models.JSONField(null=True)
    summary_json = models.JSONField(default=dict)
    charts = models.JSONField(default=dict)  # a History
    charted_at = models.DateTimeField(null=True)  # when `charts` was copied from history, after the run ended

    class Meta:
        ordering = ["-dated_at", "-pk"]
        constraints = [
            models.UniqueConstraint(
                fields=["endpoint"], condition=models.Q(state__in=["queued", "running"]), name="one_run_at_a_time"
            )
        ]

    @cached_property
    def spec(self) -> RunSpec | None:
        return RunSpec.model_validate(self.request) if self.request else None

    @cached_property
    def setup(self) -> RunSetup | None:
        return None if self.setup_json is None else RunSetup.model_validate(self.setup_json)

    @cached_property
    def summary(self) -> RunSummary:
        return RunSummary.model_validate(self.summary_json)

    @property
    def is_active(self) -> bool:
        return self.state in ACTIVE_STATES

    @property
    def is_upload(self) -> bool:
        return not self.request

    @property
    def name(self) -> str:
        """Return the endpoint's current name, or its last known name if it was deleted."""
        return self.endpoint.name if self.endpoint else self.endpoint_name


class PrecomputedResult(models.Model):
    """A result that is slow to compute from history. See `gpulse.capacity.precomputed`."""

    key = models.CharField(max_length=64, primary_key=True)
    input_hash = models.CharField(max_length=32)
    computed_at = models.DateTimeField()
    data = models.BinaryField()
