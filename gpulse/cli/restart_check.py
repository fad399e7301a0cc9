"""`gpulse restart-check`: prints whether each engine would start again, from the local database or a server's API."""

import json
from urllib.parse import urlencode

from pydantic import BaseModel, ValidationError

from gpulse.cli.remote import api_error, call_api
from gpulse.cli.text import hanging_indent
from gpulse.clients.http import one_line
from gpulse.diagnosis.memory.fit import FitVerdict
from gpulse.diagnosis.memory.restart_check import RestartCheckOut

_MAX_TEXT = 2000
_PAGE_SIZE = 1000
_LABELS = {
    FitVerdict.WILL_NOT_START: "will not start",
    FitVerdict.UNCERTAIN: "cannot tell",
    FitVerdict.STARTS: "starts",
}


class _Page(BaseModel):
    items: list[RestartCheckOut]
    count: int


def run(version: str, server: str | None, *, as_json: bool) -> int:
    """Return 0 only if there are engines and all of them would start, 1 if one would not, and otherwise 3."""
    checks = _local(version) if server is None else _remote(version, server)
    print(json.dumps([check.model_dump(mode="json") for check in checks], indent=2) if as_json else _format(checks))
    verdicts = {check.verdict for check in checks}
    return 1 if FitVerdict.WILL_NOT_START in verdicts else 0 if verdicts == {FitVerdict.STARTS} else 3


def _format(checks: list[RestartCheckOut]) -> str:
    lines = []
    for check in checks:
        where = f" on {check.node}" if check.node else ""
        lines.append(one_line(f"{check.name}{where}: {_LABELS[check.verdict]}", _MAX_TEXT))
        texts = (("Why", check.reason), ("Fix", check.fix))
        lines += [hanging_indent(label, one_line(text, _MAX_TEXT), 5) for label, text in texts if text]
    return "\n".join(lines) or "There is no engine or endpoint to check."


def _local(version: str) -> list[RestartCheckOut]:
    from gpulse.server.startup import open_database

    open_database(needs_secrets=False)
    from django.utils import timezone

    from endpoints.memory.restart_checks import check_restarts
    from endpoints.snapshot_loader import load_snapshot

    return [row.describe() for row in check_restarts(load_snapshot(timezone.now()), version)]


def _remote(version: str, server: str) -> list[RestartCheckOut]:
    checks: list[RestartCheckOut] = []
    while True:
        query = urlencode({"version": version, "limit": _PAGE_SIZE, "offset": len(checks)})
        response = call_api(server, "GET", f"restart-check?{query}", needs="a viewer's")
        try:
            page = _Page.model_validate_json(response.body)
        except ValidationError:
            raise api_error(response) from None
        checks += page.items
        if not page.items or len(checks) >= page.count:
            return checks
