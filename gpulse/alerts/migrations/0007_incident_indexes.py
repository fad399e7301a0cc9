"""Indexes the incidents by age, endpoint and node, which live pages query every second."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("alerts", "0006_escalations"),
    ]

    operations = [
        migrations.AlterField(
            model_name="incident",
            name="endpoint_pk",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AlterField(
            model_name="incident",
            name="node_pk",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddIndex(
            model_name="incident",
            index=models.Index(fields=["opened_at", "id"], name="incident_by_age"),
        ),
        migrations.AddIndex(
            model_name="incident",
            index=models.Index(fields=["endpoint_pk", "endpoint"], name="incident_by_endpoint"),
        ),
        migrations.AddIndex(
            model_name="incident",
            index=models.Index(fields=["node_pk", "node"], name="incident_by_node"),
        ),
    ]
