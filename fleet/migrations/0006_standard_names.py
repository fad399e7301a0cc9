"""Renames models and fields in Python only. Their tables and columns keep their names."""

from django.db import migrations, models

from gpulse.core.db.row_version import new_row_version


class Migration(migrations.Migration):
    dependencies = [
        ("fleet", "0005_revoked_claims"),
        ("alerts", "0004_fill_impact_and_outcome"),
    ]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.AlterField(
                    "node", "stamp", models.BigIntegerField(db_column="stamp", default=new_row_version)
                ),
                migrations.RenameField("node", "stamp", "row_version"),
                migrations.AlterField(
                    "gpu", "stamp", models.BigIntegerField(db_column="stamp", default=new_row_version)
                ),
                migrations.RenameField("gpu", "stamp", "row_version"),
                migrations.AlterField(
                    "engine", "stamp", models.BigIntegerField(db_column="stamp", default=new_row_version)
                ),
                migrations.RenameField("engine", "stamp", "row_version"),
            ]
        )
    ]
