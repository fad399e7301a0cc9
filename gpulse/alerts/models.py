"""The tables of alerting: incidents, their timelines, silences, rule state, receivers and notifications."""

import uuid
from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import cached_property

from django.db import models
from django.utils import timezone

from gpulse.alerts.matchers import Matcher
from gpulse.alerts.rule_kinds import EXIT_RULES
from gpulse.alerts.wording import adds_to_title, command_in, describe_cause, first_action_of, title_of


class Severity(models.TextChoices):
    INFO = "info"
    WARNING = "warning"
    CRITICAL = "critical"

    @property
    def rank(self) -> int:
        return list(Severity).index(self)


class ClosedAs(models.TextChoices):
    """Why an incident closed. Only RECOVERED means that the problem is over."""

    RECOVERED = "recovered"
    EXPIRED = "expired"  # it was about an event, such as an Xid, which has not recurred
    SUPERSEDED = "superseded"  # it no longer describes the problem, but no full recovery was seen
    REMOVED = "removed"  # its node, GPU or endpoint is gone, or no longer watched
    DISABLED = "rule-disabled"
    RESTORED = "restored"  # a backup replaced the database
    RECEIVER_REMOVED = "receiver-removed"  # used only in the last message to a removed receiver


class Incident(models.Model):
    """One problem of one subject, such as a node, a GPU or an endpoint.

    It stores the names of what it is about, so it stays readable after they are removed. Its impact lasts from
    `began_at` to `ended_at`. It is detected at `opened_at`, and closed at `resolved_at`.
    """

    rule = models.CharField(max_length=64)
    subject = models.CharField(max_length=400)
    cause = models.CharField(max_length=64)
    severity = models.CharField(max_length=16, choices=Severity)
    key = models.UUIDField(default=uuid.uuid4)  # receivers' deduplication key; unlike the id, unique across databases
    began_at = models.DateTimeField()
    resumed_at = models.DateTimeField(null=True)  # when its impact last began again, after having ended
    ended_at = models.DateTimeField(null=True)
    unaffected = models.DurationField(default=timedelta(0))  # the total time between an impact ending and resuming
    opened_at = models.DateTimeField()
    happened_at = models.DateTimeField(null=True)  # the time of its latest event; None for an incident about a state
    resolved_at = models.DateTimeField(null=True, db_index=True)
    closed_as = models.CharField(max_length=16, choices=ClosedAs, null=True)
    resolution = models.TextField(default="")
    endpoint = models.CharField(max_length=200, null=True)
    node = models.CharField(max_length=128, null=True)
    gpu = models.CharField(max_length=128, null=True)
    # The ids are stored because names can be changed and reused. They are not foreign keys, since an incident outlives
    # those rows.
    endpoint_pk = models.BigIntegerField(null=True)
    node_pk = models.BigIntegerField(null=True)
    replicas = models.JSONField(default=list)  # the keys of the listed replicas that it is about
    summary = models.TextField()
    evidence = models.JSONField(default=list)
    fix = models.TextField()
    snippet = models.TextField(default="")  # the part of the fix that is worth copying
    figures = models.JSONField(default=dict)
    log_lines = models.JSONField(default=list)
    first_diagnosis = models.JSONField(default=dict)  # see `gpulse.alerts.incidents.record`
    changes = models.JSONField(default=list)  # the endpoint's recent changes, which are also appended to the evidence
    labels = models.JSONField(default=dict)  # the labels of its node and its endpoint
    charts = models.JSONField(default=dict)  # a copy of the history around it, which outlives that history

    # The incident that inhibits this one, or the `mass-outage` incident that it is grouped under.
    parent = models.ForeignKey("self", models.SET_NULL, null=True, related_name="children")
    took_down = models.JSONField(default=list)  # the names of the endpoints that it made fail
    told = models.JSONField(default=dict)  # receiver's id -> the cause, severity and time last sent to it as firing
    # When the incident was last routed to receivers as new or changed, even if none matched. Repeats do not count.
    notified_at = models.DateTimeField(null=True)
    has_news = models.BooleanField(default=False)  # it must be sent again, although its cause and severity are the same
    # How often it was sent again as worse than before, or as a relapse. Each time must alert people anew.
    escalations = models.IntegerField(default=0)
    is_flapping = models.BooleanField(default=False)
    clear_since = models.DateTimeField(null=True)
    silenced_until = models.DateTimeField(null=True)
    acknowledged_at = models.DateTimeField(null=True)
    acknowledged_by = models.CharField(max_length=200, default="")

    class Meta:
        ordering = ["-opened_at", "-pk"]
        indexes = [
            models.Index(fields=["opened_at", "id"], name="incident_by_age"),
            models.Index(fields=["endpoint_pk", "endpoint"], name="incident_by_endpoint"),
            models.Index(fields=["node_pk", "node"], name="incident_by_node"),
        ]
        constraints = [
            models.UniqueConstraint(
                fields=["rule", "subject"], condition=models.Q(resolved_at=None), name="one_open_incident_per_subject"
            )
        ]

    @property
    def title(self) -> str:
        return title_of(self.summary, self.endpoint, self.node)

    @property
    def summary_adds_to_title(self) -> bool:
        return adds_to_title(self.summary, self.title)

    @property
    def text_to_copy(self) -> str:
        return self.snippet or command_in(self.fix)

    @property
    def first_action(self) -> str:
        return first_action_of(self.fix)

    @property
    def cause_in_words(self) -> str:
        return describe_cause(self.cause)

    @property
    def state(self) -> str:
        return "open" if self.resolved_at is None else "resolved"

    @property
    def is_ongoing(self) -> bool:
        return self.resolved_at is None and self.ended_at is None

    @property
    def is_recovered(self) -> bool:
        return self.closed_as == ClosedAs.RECOVERED

    @property
    def is_event_only(self) -> bool:
        """Return whether it is about an event, such as an Xid, whose impact gpulse cannot follow."""
        return self.happened_at is not None and self.rule not in EXIT_RULES

    @property
    def onset(self) -> datetime:
        """Return when its latest impact began."""
        return self.resumed_at or self.began_at

    @property
    def impact_seconds(self) -> int | None:
        """Return how long its impact lasted in all, or None if the impact was not seen to end."""
        return round(self.impact_until(self.ended_at).total_seconds()) if self.ended_at else None

    @cached_property
    def last_child_closed_at(self) -> datetime | None:
        closed_at: datetime | None = self.children.aggregate(last=models.Max("resolved_at"))["last"]
        return closed_at

    def impact_until(self, end: datetime) -> timedelta:
        return max(end - self.began_at - self.unaffected, timedelta(0))

    def is_about_endpoint(self, pk: int, name: str) -> bool:
        return self.endpoint_pk == pk if self.endpoint_pk is not None else self.endpoint == name

    def is_about_node(self, pk: int, name: str) -> bool:
        return self.node == name and self.node_pk in (None, pk)

    def change(self, **fields: object) -> set[str]:
        """Save those of the given fields whose values differ, and return their names.

        Other columns are not written, so that a concurrent acknowledgement is not lost.
        """
        changed = {name for name, value in fields.items() if getattr(self, name) != value}
        for name in changed:
            setattr(self, name, fields[name])
        if changed:
            self.save(update_fields=changed if self.pk else None)
        return changed

    def record(
        self, kind: str, text: str, at: datetime, actor: str = "", details: Sequence[str] = ()
    ) -> "TimelineEntry":
        return TimelineEntry.objects.create(
            incident=self, at=at, kind=kind, text=text, actor=actor, details=list(details)
        )


class TimelineEntry(models.Model):
    """One entry of an incident's timeline."""

    incident = models.ForeignKey(Incident, models.CASCADE, related_name="timeline_entries")
    at = models.DateTimeField()
    kind = models.CharField(max_length=16)
    text = models.TextField()
    actor = models.CharField(max_length=200, default="")  # the user or token that acted; empty for gpulse itself
    details = models.JSONField(default=list)  # the evidence at that time
    log_lines = models.JSONField(default=list)  # the end of the log, in an entry for an engine's exit

    class Meta:
        db_table = "alerts_moment"
        ordering = ["at", "pk"]


class Silence(models.Model):
    matcher_json = models.JSONField()
    starts_at = models.DateTimeField()
    ends_at = models.DateTimeField(db_index=True)
    created_by = models.CharField(max_length=200)
    comment = models.CharField(max_length=200, default="")

    class Meta:
        ordering = ["-ends_at", "-pk"]

    @property
    def matcher(self) -> Matcher:
        return Matcher.model_validate(self.matcher_json)


class RuleState(models.Model):
    """What one rule remembers of one subject between passes. See `gpulse.alerts.evaluation.rule_state`."""

    rule = models.CharField(max_length=64)
    subject = models.CharField(max_length=400, db_index=True)
    value_json = models.TextField()

    class Meta:
        db_table = "alerts_recollection"
        constraints = [models.UniqueConstraint(fields=["rule", "subject"], name="one_recollection_per_subject")]


class PendingAlert(models.Model):
    """A finding that has not yet lasted for its rule's `pending` time, after which it becomes an incident."""

    rule = models.CharField(max_length=64)
    subject = models.CharField(max_length=400)
    since = models.DateTimeField()

    class Meta:
        db_table = "alerts_suspicion"
        constraints = [models.UniqueConstraint(fields=["rule", "subject"], name="one_suspicion_per_subject")]


class _InService(models.Manager["Receiver"]):
    def get_queryset(self) -> models.QuerySet["Receiver"]:
        return super().get_queryset().filter(retired_at=None)


class Receiver(models.Model):
    name = models.CharField(max_length=200)
    kind = models.CharField(max_length=32)
    encrypted_target = models.TextField()
    min_severity = models.CharField(max_length=16, choices=Severity, default=Severity.WARNING)
    labels = models.JSONField(default=dict)  # it gets only the incidents that have all of these labels
    # No delivery starts before this time. It is a lease while a delivery is in flight, and a back-off after a failure.
    next_attempt_at = models.DateTimeField(default=timezone.now)
    next_ping_at = models.DateTimeField(null=True)  # when the next heartbeat ping, or resend to Alertmanager, is due
    failures = models.IntegerField(default=0)
    last_error = models.TextField(default="")
    last_delivery_at = models.DateTimeField(null=True)
    # A removed receiver keeps its row, so that timelines can name it. Its settings are erased once its alerts are
    # resolved.
    retired_at = models.DateTimeField(null=True)

    objects = _InService()
    with_retired = models.Manager["Receiver"]()

    class Meta:
        ordering = ["name"]
        constraints = [
            models.UniqueConstraint(fields=["name"], condition=models.Q(retired_at=None), name="one_receiver_per_name")
        ]

    @property
    def severity(self) -> str:
        return self.min_severity

    @property
    def takes_incidents(self) -> bool:
        return self.kind != "heartbeat"


class Notification(models.Model):
    """One message about one incident, queued for one receiver in the transaction that changed the incident."""

    class Kind(models.TextChoices):
        FIRING = "firing"
        CHANGED = "changed"
        REPEAT = "repeat"
        RESOLVED = "resolved"

    WAITING = models.Q(sent_at=None, refused_at=None, dropped_at=None)

    key = models.UUIDField(default=uuid.uuid4)  # the same at every attempt, so that receivers can drop duplicates
    kind = models.CharField(max_length=16, choices=Kind)
    receiver = models.ForeignKey(Receiver, models.CASCADE, related_name="notifications")
    # None for a notification that resolves an incident which a restore has discarded.
    incident = models.ForeignKey(Incident, models.CASCADE, null=True, related_name="notifications")
    payload = models.JSONField()
    created_at = models.DateTimeField()
    due_at = models.DateTimeField()
    is_claimed = models.BooleanField(default=False)  # a delivery has claimed it, so the receiver may already have it
    sent_at = models.DateTimeField(null=True)
    refusals = models.IntegerField(default=0)
    refused_at = models.DateTimeField(null=True)  # when gpulse gave up, after repeated refusals
    dropped_at = models.DateTimeField(null=True)  # when it became obsolete before being sent

    class Meta:
        ordering = ["pk"]
        indexes = [models.Index(fields=["receiver", "due_at"], condition=models.Q(sent_at=None), name="unsent")]


class DeliveryAttempt(models.Model):
    """One line of a receiver's delivery log."""

    class Outcome(models.TextChoices):
        ACCEPTED = "accepted", "accepted"
        FAILED = "failed", "failed"
        REFUSED = "refused", "refused, and given up"

    receiver = models.ForeignKey(Receiver, models.CASCADE, related_name="attempts")
    at = models.DateTimeField()
    message = models.CharField(max_length=200)
    outcome = models.CharField(max_length=16, choices=Outcome)
    error = models.TextField(default="")

    class Meta:
        db_table = "alerts_attempt"
        ordering = ["-pk"]

    @property
    def receiver_name(self) -> str:
        return self.receiver.name
