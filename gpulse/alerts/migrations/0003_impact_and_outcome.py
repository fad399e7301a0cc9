import datetime

import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("alerts", "0002_recollections_by_subject"),
    ]

    operations = [
        migrations.AddField(
            model_name="incident",
            name="closed_as",
            field=models.CharField(
                choices=[
                    ("recovered", "Recovered"),
                    ("expired", "Expired"),
                    ("superseded", "Superseded"),
                    ("removed", "Removed"),
                    ("rule-disabled", "Disabled"),
                    ("restored", "Restored"),
                    ("receiver-removed", "Receiver Removed"),
                ],
                max_length=16,
                null=True,
            ),
        ),
        migrations.AddField(
            model_name="incident",
            name="ended_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="incident",
            name="endpoint_pk",
            field=models.BigIntegerField(db_index=True, null=True),
        ),
        migrations.AddField(
            model_name="incident",
            name="first_diagnosis",
            field=models.JSONField(default=dict),
        ),
        migrations.AddField(
            model_name="incident",
            name="has_news",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="incident",
            name="node_pk",
            field=models.BigIntegerField(db_index=True, null=True),
        ),
        migrations.AddField(
            model_name="incident",
            name="notified_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="incident",
            name="replicas",
            field=models.JSONField(default=list),
        ),
        migrations.AddField(
            model_name="incident",
            name="resumed_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="incident",
            name="unaffected",
            field=models.DurationField(default=datetime.timedelta(0)),
        ),
        migrations.AddField(
            model_name="moment",
            name="log_lines",
            field=models.JSONField(default=list),
        ),
        migrations.AddField(
            model_name="notification",
            name="dropped_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="notification",
            name="is_claimed",
            field=models.BooleanField(default=False),
        ),
        migrations.AlterField(
            model_name="incident",
            name="resolution",
            field=models.TextField(default=""),
        ),
        migrations.AlterField(
            model_name="notification",
            name="incident",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="notifications",
                to="alerts.incident",
            ),
        ),
    ]
