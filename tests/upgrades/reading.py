"""All that can be read from the database, as plain data. The release that makes a fixture records it."""

import hashlib
import json

from django.apps import apps
from django.db import connection
from django.db.migrations.recorder import MigrationRecorder
from django.db.models import QuerySet
from django.test import Client
from django.utils.html import escape

from gpulse.core.secrets import decrypt

_ROUTES = """
    nodes nodes/gpu-1 gpus events node-keys endpoints endpoints/chat endpoints/burst changes probes uptime
    incidents incident-marks deliveries receivers silences maintenance-windows alert-settings prices cost
    benchmarks benchmarks/1 benchmarks/2/result benchmarks/1/history ledgers users tokens audit
    history/nodes/gpu-1?range=15m history/nodes/gpu-1?range=7d history/nodes/gpu-2?range=90d
    history/endpoints/chat?range=15m history/endpoints/flaky?range=1h history/endpoints/burst?range=7d
"""
_PAGES = {
    "/": ["gpu-1", "flaky"],
    "/nodes/gpu-1": ["NVIDIA H100 80GB HBM3", "580.65.06", "Xid 48", "--max-model-len 8192"],
    "/endpoints/flaky": ["org/model", "0.33.0"],
    "/benchmarks/1": ["chat"],
    "/silences": ["a planned move", "weekly"],
    "/audit": ["on-call"],
}


def questions():
    """They are kept with the answers, so a fixture is always asked what it was first asked."""
    incidents = list(apps.get_model("alerts.Incident").objects.order_by("pk"))
    routes = [f"incidents/{incident.pk}{part}" for incident in incidents for part in ("", "/timeline", "/history")]
    pages = _PAGES | {f"/incidents/{incident.pk}": [incident.summary] for incident in incidents}
    return {"routes": [*_ROUTES.split(), *routes], "pages": pages}


def migrations_applied_at(time):
    return [str(row) for row in MigrationRecorder(connection).migration_qs.filter(applied=time)]


def rows():
    """By table, with secrets opened and long bytes hashed."""
    return {
        model._meta.db_table: [_plain(row) for row in _by_column(model)]
        for model in apps.get_models(include_auto_created=True)
    }


def _by_column(model):
    """A field may be renamed while its column keeps its name."""
    columns = {field.attname: field.column for field in model._meta.concrete_fields}
    return [{columns[name]: value for name, value in row.items()} for row in QuerySet(model).order_by("pk").values()]


def _plain(row):
    opened = {name: decrypt(value) if name.startswith("encrypted_") else value for name, value in row.items()}
    if row.get("name") == "key-check":
        opened["value"] = decrypt(row["value"])
    return json.loads(json.dumps(opened, default=_as_text))


def _as_text(value):
    return hashlib.sha256(value).hexdigest() if isinstance(value, bytes | memoryview) else str(value)


def answers(token, asked):
    """Each route's JSON, and those of each page's phrases that it shows."""
    client = Client(headers={"Authorization": f"Bearer {token}"})

    def get(path):
        answer = client.get(path)
        assert answer.status_code == 200, f"{path} answered {answer.status_code}"
        return answer

    pages = {path: get(path).text for path in asked["pages"]}
    return {
        "routes": {route: get(f"/api/v1/{route}").json() for route in asked["routes"]},
        "pages": {
            path: [phrase for phrase in asked["pages"][path] if escape(phrase) in text] for path, text in pages.items()
        },
    }
