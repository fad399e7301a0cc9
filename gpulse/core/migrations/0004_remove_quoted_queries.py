"""Removes the query of a `health_path` from the stored texts that quote a failed health check."""

import json
import re
from typing import Any

from django.db import migrations, models

# A health check's detail starts with the path, as in "/health?key=1 answered 503" or "/health?key=1: no answer".
_QUOTED_QUERY = re.compile(r"((?<![\w/:])/[^\s?]*)\?\S+?(?=: | answered \d| is not read)")
_APPS = ("endpoints", "alerts", "capacity")
# What users wrote or set, and what is not text.
_UNTOUCHED = ("settings", "matcher_json", "labels", "request", "result", "charts", "platform_json")


def _without_queries(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_queries(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_queries(item) for item in value]
    return _QUOTED_QUERY.sub(r"\1", value) if isinstance(value, str) else value


def remove_quoted_queries(apps: Any, schema_editor: Any) -> None:
    for model in (model for label in _APPS for model in apps.get_app_config(label).get_models()):
        for field in model._meta.concrete_fields:
            if isinstance(field, models.TextField | models.JSONField) and field.name not in _UNTOUCHED:
                _clean_column(model._base_manager.all(), field.name)
    if schema_editor.connection.vendor == "postgresql":
        # A restore runs every migration in one transaction, and a table with checks outstanding cannot be altered.
        schema_editor.connection.check_constraints()


def _clean_column(rows: Any, column: str) -> None:
    for pk, stored in list(rows.filter(**{f"{column}__icontains": "?"}).values_list("pk", column)):
        is_json_text = column.endswith("_json") and isinstance(stored, str)
        value = json.loads(stored) if is_json_text else stored
        if (cleaned := _without_queries(value)) != value:
            rows.filter(pk=pk).update(**{column: json.dumps(cleaned) if is_json_text else cleaned})


class Migration(migrations.Migration):
    dependencies = [
        ("core", "0003_packed_points"),
        ("endpoints", "0003_stamps"),
        ("alerts", "0002_recollections_by_subject"),
        ("capacity", "0001_initial"),
    ]
    operations = [migrations.RunPython(remove_quoted_queries, migrations.RunPython.noop)]
