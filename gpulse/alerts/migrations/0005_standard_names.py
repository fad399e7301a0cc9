"""Renames models and fields in Python only. Their tables and columns keep their names."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("alerts", "0004_fill_impact_and_outcome"),
        ("core", "0004_remove_quoted_queries"),
    ]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.AlterModelTable("Moment", "alerts_moment"),
                migrations.RenameModel("Moment", "TimelineEntry"),
                migrations.AlterModelTable("Suspicion", "alerts_suspicion"),
                migrations.RenameModel("Suspicion", "PendingAlert"),
                migrations.AlterModelTable("Recollection", "alerts_recollection"),
                migrations.RenameModel("Recollection", "RuleState"),
                migrations.AlterModelTable("Attempt", "alerts_attempt"),
                migrations.RenameModel("Attempt", "DeliveryAttempt"),
                migrations.AlterField(
                    "timelineentry",
                    "incident",
                    models.ForeignKey("alerts.incident", models.CASCADE, related_name="timeline_entries"),
                ),
            ]
        )
    ]
