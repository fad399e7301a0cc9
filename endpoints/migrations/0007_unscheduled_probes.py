from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("endpoints", "0006_load_tested_at")]

    operations = [
        migrations.AlterField("replica", "check_due_at", models.DateTimeField(db_index=True, null=True)),
        migrations.AlterField("replica", "generation_due_at", models.DateTimeField(db_index=True, null=True)),
    ]
