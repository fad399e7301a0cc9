"""Renames models and fields in Python only. Their tables and columns keep their names."""

from django.db import migrations, models

from gpulse.core.db.row_version import new_row_version


class Migration(migrations.Migration):
    dependencies = [
        ("endpoints", "0004_outage_since"),
        ("core", "0004_remove_quoted_queries"),
        ("alerts", "0004_fill_impact_and_outcome"),
    ]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.AlterModelTable("Spell", "endpoints_spell"),
                migrations.RenameModel("Spell", "UptimeInterval"),
                migrations.AlterField(
                    "endpoint", "stamp", models.BigIntegerField(db_column="stamp", default=new_row_version)
                ),
                migrations.RenameField("endpoint", "stamp", "row_version"),
                migrations.AlterField(
                    "replica", "stamp", models.BigIntegerField(db_column="stamp", default=new_row_version)
                ),
                migrations.RenameField("replica", "stamp", "row_version"),
                migrations.AlterField(
                    "uptimeinterval",
                    "endpoint",
                    models.ForeignKey("endpoints.endpoint", models.CASCADE, related_name="uptime_intervals"),
                ),
            ]
        )
    ]
