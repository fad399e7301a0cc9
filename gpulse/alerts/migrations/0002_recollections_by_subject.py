from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("alerts", "0001_initial"),
    ]

    operations = [
        migrations.AlterField(
            model_name="recollection",
            name="subject",
            field=models.CharField(db_index=True, max_length=400),
        ),
    ]
