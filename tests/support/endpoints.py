"""Stores endpoints for a test."""

from django.db import transaction
from django.utils import timezone

from endpoints.edits import edited_rows, write_rows
from endpoints.models import Endpoint
from endpoints.service import plan_edit


@transaction.atomic
def save_endpoint(spec):
    """Create or update an endpoint, as if a fleet file on the server gave it."""
    stored = Endpoint.objects.filter(name=spec.name).first()
    _, edit = plan_edit(spec, stored, from_file=True)
    if edit:
        write_rows([edited_rows(edit, stored, list(stored.replicas.all()) if stored else [], timezone.now())])
