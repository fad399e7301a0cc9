import uuid

import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Silence",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("matcher_json", models.JSONField()),
                ("starts_at", models.DateTimeField()),
                ("ends_at", models.DateTimeField(db_index=True)),
                ("created_by", models.CharField(max_length=200)),
                ("comment", models.CharField(default="", max_length=200)),
            ],
            options={
                "ordering": ["-ends_at", "-pk"],
            },
        ),
        migrations.CreateModel(
            name="Incident",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("rule", models.CharField(max_length=64)),
                ("subject", models.CharField(max_length=400)),
                ("cause", models.CharField(max_length=64)),
                (
                    "severity",
                    models.CharField(
                        choices=[("info", "Info"), ("warning", "Warning"), ("critical", "Critical")], max_length=16
                    ),
                ),
                ("key", models.UUIDField(default=uuid.uuid4)),
                ("began_at", models.DateTimeField()),
                ("opened_at", models.DateTimeField()),
                ("happened_at", models.DateTimeField(null=True)),
                ("resolved_at", models.DateTimeField(db_index=True, null=True)),
                ("resolution", models.CharField(default="", max_length=200)),
                ("endpoint", models.CharField(max_length=200, null=True)),
                ("node", models.CharField(max_length=128, null=True)),
                ("gpu", models.CharField(max_length=128, null=True)),
                ("summary", models.TextField()),
                ("evidence", models.JSONField(default=list)),
                ("fix", models.TextField()),
                ("snippet", models.TextField(default="")),
                ("figures", models.JSONField(default=dict)),
                ("log_lines", models.JSONField(default=list)),
                ("changes", models.JSONField(default=list)),
                ("labels", models.JSONField(default=dict)),
                ("charts", models.JSONField(default=dict)),
                ("took_down", models.JSONField(default=list)),
                ("told", models.JSONField(default=dict)),
                ("is_flapping", models.BooleanField(default=False)),
                ("clear_since", models.DateTimeField(null=True)),
                ("silenced_until", models.DateTimeField(null=True)),
                ("acknowledged_at", models.DateTimeField(null=True)),
                ("acknowledged_by", models.CharField(default="", max_length=200)),
                (
                    "parent",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="children",
                        to="alerts.incident",
                    ),
                ),
            ],
            options={
                "ordering": ["-opened_at", "-pk"],
            },
        ),
        migrations.CreateModel(
            name="Moment",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("at", models.DateTimeField()),
                ("kind", models.CharField(max_length=16)),
                ("text", models.TextField()),
                ("actor", models.CharField(default="", max_length=200)),
                ("details", models.JSONField(default=list)),
                (
                    "incident",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="moments", to="alerts.incident"
                    ),
                ),
            ],
            options={
                "ordering": ["at", "pk"],
            },
        ),
        migrations.CreateModel(
            name="Receiver",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=200)),
                ("kind", models.CharField(max_length=32)),
                ("encrypted_target", models.TextField()),
                (
                    "min_severity",
                    models.CharField(
                        choices=[("info", "Info"), ("warning", "Warning"), ("critical", "Critical")],
                        default="warning",
                        max_length=16,
                    ),
                ),
                ("labels", models.JSONField(default=dict)),
                ("next_attempt_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("next_ping_at", models.DateTimeField(null=True)),
                ("failures", models.IntegerField(default=0)),
                ("last_error", models.TextField(default="")),
                ("last_delivery_at", models.DateTimeField(null=True)),
                ("retired_at", models.DateTimeField(null=True)),
            ],
            options={
                "ordering": ["name"],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("retired_at", None)), fields=("name",), name="one_receiver_per_name"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Notification",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", models.UUIDField(default=uuid.uuid4)),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("firing", "Firing"),
                            ("changed", "Changed"),
                            ("repeat", "Repeat"),
                            ("resolved", "Resolved"),
                        ],
                        max_length=16,
                    ),
                ),
                ("payload", models.JSONField()),
                ("created_at", models.DateTimeField()),
                ("due_at", models.DateTimeField()),
                ("sent_at", models.DateTimeField(null=True)),
                ("refusals", models.IntegerField(default=0)),
                ("refused_at", models.DateTimeField(null=True)),
                (
                    "incident",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="notifications", to="alerts.incident"
                    ),
                ),
                (
                    "receiver",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="notifications", to="alerts.receiver"
                    ),
                ),
            ],
            options={
                "ordering": ["pk"],
            },
        ),
        migrations.CreateModel(
            name="Attempt",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("at", models.DateTimeField()),
                ("message", models.CharField(max_length=200)),
                (
                    "outcome",
                    models.CharField(
                        choices=[("accepted", "accepted"), ("failed", "failed"), ("refused", "refused, and given up")],
                        max_length=16,
                    ),
                ),
                ("error", models.TextField(default="")),
                (
                    "receiver",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="attempts", to="alerts.receiver"
                    ),
                ),
            ],
            options={
                "ordering": ["-pk"],
            },
        ),
        migrations.CreateModel(
            name="Recollection",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("rule", models.CharField(max_length=64)),
                ("subject", models.CharField(max_length=400)),
                ("value_json", models.TextField()),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("rule", "subject"), name="one_recollection_per_subject")
                ],
            },
        ),
        migrations.CreateModel(
            name="Suspicion",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("rule", models.CharField(max_length=64)),
                ("subject", models.CharField(max_length=400)),
                ("since", models.DateTimeField()),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("rule", "subject"), name="one_suspicion_per_subject")],
            },
        ),
        migrations.AddConstraint(
            model_name="incident",
            constraint=models.UniqueConstraint(
                condition=models.Q(("resolved_at", None)),
                fields=("rule", "subject"),
                name="one_open_incident_per_subject",
            ),
        ),
        migrations.AddIndex(
            model_name="notification",
            index=models.Index(condition=models.Q(("sent_at", None)), fields=["receiver", "due_at"], name="unsent"),
        ),
    ]
