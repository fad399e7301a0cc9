"""The response to a request that exceeds a limit. Building it needs no database."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from django.http import HttpResponse, JsonResponse
from django.template.loader import render_to_string

Message = Mapping[str, Any]
Send = Callable[[Message], Awaitable[None]]
_TITLES = {400: "Not understood", 408: "Too slow", 413: "Too large", 429: "Too many at once"}


@dataclass(frozen=True)
class LimitResponse:
    status: HTTPStatus
    detail: str
    wait_seconds: int = 0

    def response(self, path: str) -> HttpResponse:
        """Return JSON for the paths that programs call, and an HTML page for the others."""
        status, headers = self.status.value, {"Retry-After": self.wait_seconds} if self.wait_seconds else {}
        if path.startswith(("/api/", "/ws/", "/metrics", "/healthz")):
            return JsonResponse({"detail": self.detail}, status=status, headers=headers)
        page = render_to_string("refused.html", {"title": _TITLES[status], "detail": self.detail})
        return HttpResponse(page, status=status, headers=headers)

    async def send(self, scope: Message, send: Send, *, more_body: bool = False) -> None:
        """Send the response directly over ASGI, with `Connection: close`. This also rejects a WebSocket handshake."""
        response = self.response(scope["path"])
        headers = {**response.headers, "Content-Length": len(response.content), "Connection": "close"}
        pairs = [(name.lower().encode(), str(value).encode()) for name, value in headers.items()]
        kind = "http.response" if scope["type"] == "http" else "websocket.http.response"
        await send({"type": f"{kind}.start", "status": response.status_code, "headers": pairs})
        await send({"type": f"{kind}.body", "body": response.content, "more_body": more_body})


def too_many_requests(detail: str, wait_seconds: int) -> LimitResponse:
    return LimitResponse(HTTPStatus.TOO_MANY_REQUESTS, f"{detail}; try again in {wait_seconds} s", wait_seconds)
