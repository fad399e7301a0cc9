"""A loopback HTTP server that stands in for a platform's API, and the interface of the demo's platform scenarios."""

import json
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Protocol
from urllib.parse import parse_qsl, urlsplit

from gpulse.simulator.node import SimulatedNode

# Maps a GET's path and query to text, to a value that is sent as JSON, or to None for 404.
Responder = Callable[[str, Mapping[str, str]], object]


class PlatformScenario(Protocol):
    endpoints: list[dict[str, Any]]  # request bodies for the endpoints API
    nodes: list[SimulatedNode]

    def advance(self, second: int, now: float) -> None:
        """Update the scenario to `second`, counted from the start of the demo's cycle."""
        ...


def serve(respond: Responder) -> str:
    """Start a server that runs until the process exits, and return its URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            parts = urlsplit(self.path)
            content = respond(parts.path, dict(parse_qsl(parts.query)))
            body = (content if isinstance(content, str) else json.dumps(content)).encode()
            with suppress(OSError):
                self.send_response(404 if content is None else 200)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_address[1]}"
