"""What one request or command cost."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cost:
    name: str
    cpu_seconds: float  # gpulse's and PostgreSQL's
    repeat_cpu_seconds: float | None  # of the same request, made again at once
    peak_mb: float  # for a request, above what the process held before it
    size: int  # bytes of the response as compressed for a browser, or of the command's output
    is_bulk: bool  # a command, or a whole-fleet export or import, to which the target for a page does not apply
    failure: str = ""
