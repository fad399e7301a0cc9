"""Adds the count of an incident's escalations."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("alerts", "0005_standard_names")]

    operations = [migrations.AddField(model_name="incident", name="escalations", field=models.IntegerField(default=0))]
