"""`gpulse status`, from the local database or from a server's API."""

import json

from pydantic import ValidationError

from gpulse.cli.remote import api_error, call_api
from gpulse.cli.status_text import format_status
from gpulse.protocol.status import FleetStatus

_EXIT_CODES = {"well": 0, "unwell": 1, "stale": 3}


def run(server: str | None, *, each_gpu: bool, as_json: bool) -> int:
    status = _status_here() if server is None else _status_there(server)
    # json.dumps escapes every control character, where pydantic's own leaves some.
    print(json.dumps(status.model_dump(mode="json"), indent=2) if as_json else format_status(status, each_gpu=each_gpu))
    return _EXIT_CODES[status.verdict]


def _status_here() -> FleetStatus:
    from gpulse.server.startup import open_database

    open_database(needs_secrets=False)
    from django.utils import timezone

    from gpulse.api.status import fleet_status

    return fleet_status(timezone.now())


def _status_there(server: str) -> FleetStatus:
    answer = call_api(server, "GET", "status", needs="a viewer's")
    try:
        return FleetStatus.model_validate_json(answer.body)
    except ValidationError:
        raise api_error(answer) from None
