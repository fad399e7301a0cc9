"""`gpulse health`: a container health check. It runs often, so it does not load Django or open the database."""

from enum import StrEnum
from typing import Annotated

import typer

MAX_LIVENESS_AGE_SECONDS = 30
_TIMEOUT_SECONDS = 5


class ServerRole(StrEnum):
    WEB = "web"
    WORKER = "worker"
    BEAT = "beat"


def health(
    role: Annotated[ServerRole, typer.Argument(metavar="web|worker|beat")],
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port of web, on 127.0.0.1.")] = 8470,
) -> None:
    """Check that a server role on this machine is doing its work. Exits 1 if it is not."""
    problem = _web_problem(port) if role is ServerRole.WEB else _liveness_problem(role)
    print(problem or "ok")
    raise typer.Exit(1 if problem else 0)


def _web_problem(port: int) -> str | None:
    from contextlib import closing
    from http.client import HTTPConnection, HTTPException

    try:
        with closing(HTTPConnection("127.0.0.1", port, timeout=_TIMEOUT_SECONDS)) as connection:
            connection.request("GET", "/healthz")
            response = connection.getresponse()
            body = " ".join(response.read(200).decode(errors="replace").split())
    except (OSError, HTTPException) as error:
        return f"web does not respond on port {port}: {getattr(error, 'strerror', None) or type(error).__name__}"
    return None if response.status == 200 else f"web responds with {response.status}: {body}"


def _liveness_problem(role: ServerRole) -> str | None:
    from gpulse.server.liveness_files import LivenessFile

    # Each check is a file that the role touches, the work after which it does so, and what that work needs.
    if role is ServerRole.BEAT:
        checks = [(LivenessFile.TASK_SENT, "sent a task", "Redis")]
    elif LivenessFile.JOBS_RUN.age_seconds() is None and LivenessFile.BENCH_READY.age_seconds() is not None:
        checks = [(LivenessFile.BENCH_READY, "been ready for a benchmark run", "Redis and the database")]
    else:
        checks = [
            (LivenessFile.JOBS_RUN, "run its jobs", "the database"),
            (LivenessFile.REPORTS_TAKEN, "read the report queue", "Redis and the database"),
        ]
    for file, work, dependencies in checks:
        age = file.age_seconds()
        if age is None or age > MAX_LIVENESS_AGE_SECONDS:
            since = "with this GPULSE_DATA_DIR" if age is None else f"for {age:.0f} s"
            return f"no {role} has {work} {since}; it needs {dependencies}, and its log has the details"
    return None
