"""`gpulse export`: prints a fleet.yaml, from the local database or from a server's API."""

import sys

from gpulse.cli.remote import api_error, call_api


def run(server: str | None) -> None:
    # Write UTF-8 whatever the locale, since `gpulse apply` does not read the locale's encoding.
    sys.stdout.buffer.write(_export_local() if server is None else _export_remote(server))


def _export_local() -> bytes:
    from gpulse.server.startup import open_database

    open_database()
    from gpulse.fleetfile.export import export_fleet

    return export_fleet().encode()


def _export_remote(server: str) -> bytes:
    response = call_api(server, "GET", "fleet.yaml", needs="an admin's")
    if response.status != 200 or "yaml" not in response.headers.get("content-type", ""):
        raise api_error(response)
    return response.body
