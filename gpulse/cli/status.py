"""`gpulse status`: prints the fleet's status, from the local database or from a server's API."""

import json

from pydantic import ValidationError

from gpulse.cli.remote import api_error, call_api
from gpulse.cli.status_text import format_status
from gpulse.protocol.status import FleetStatus

_EXIT_CODES = {"well": 0, "unwell": 1, "stale": 3}


def run(server: str | None, *, each_gpu: bool, as_json: bool) -> int:
    status = _local_status() if server is None else _remote_status(server)
    # json.dumps escapes every control character, which pydantic's serializer does not.
    print(json.dumps(status.model_dump(mode="json"), indent=2) if as_json else format_status(status, each_gpu=each_gpu))
    return _EXIT_CODES[status.verdict]


def _local_status() -> FleetStatus:
    from gpulse.server.startup import open_database

    open_database(needs_secrets=False)
    from django.utils import timezone

    from gpulse.api.status import fleet_status

    return fleet_status(timezone.now())


def _remote_status(server: str) -> FleetStatus:
    response = call_api(server, "GET", "status", needs="a viewer's")
    try:
        return FleetStatus.model_validate_json(response.body)
    except ValidationError:
        raise api_error(response) from None
