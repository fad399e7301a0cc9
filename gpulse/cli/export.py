"""`gpulse export`, from the local database or from a server's API."""

import sys

from gpulse.cli.remote import api_error, call_api


def run(server: str | None) -> None:
    # As UTF-8 whatever the locale, since that is how `apply` reads it.
    sys.stdout.buffer.write(_export_here() if server is None else _export_there(server))


def _export_here() -> bytes:
    from gpulse.server.startup import open_database

    open_database()
    from gpulse.fleetfile.export import export_fleet

    return export_fleet().encode()


def _export_there(server: str) -> bytes:
    answer = call_api(server, "GET", "fleet.yaml", needs="an admin's")
    if answer.status != 200 or "yaml" not in answer.headers.get("content-type", ""):
        raise api_error(answer)
    return answer.body
