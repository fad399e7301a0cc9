"""Requests through the real ASGI handler."""

import asyncio
import json
import threading

from django.db.models.signals import pre_save

from gpulse.core.auth.principals import create_token
from gpulse.core.models import AuditEntry, Role, Token
from gpulse.server.request_handler import RequestHandler


def test_a_change_whose_client_disconnects_is_finished_and_audited(transactional_db):
    headers = {"authorization": f"Bearer {create_token('t', Role.ADMIN)}", "content-type": "application/json"}
    scope = {"type": "http", "method": "POST", "path": "/api/v1/tokens", "query_string": b"", "server": ("gpulse", 80)}
    scope["headers"] = [(name.encode(), value.encode()) for name, value in headers.items()]
    messages = [{"type": "http.request", "body": json.dumps({"name": "new", "role": "viewer"}).encode()}]
    is_saving, has_left = threading.Event(), threading.Event()

    def pause(**_):
        is_saving.set()
        has_left.wait(30)

    async def receive():
        if messages:
            return messages.pop()
        await asyncio.to_thread(is_saving.wait, 30)
        asyncio.get_running_loop().call_later(0.05, has_left.set)
        return {"type": "http.disconnect"}

    pre_save.connect(pause, sender=Token)
    try:
        asyncio.run(RequestHandler()(scope, receive, None))
    finally:
        pre_save.disconnect(pause, sender=Token)
    assert Token.objects.filter(name="new").exists() and AuditEntry.objects.count() == 1
