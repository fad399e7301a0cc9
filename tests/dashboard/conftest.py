import pytest


@pytest.fixture
def keep_connection(db, monkeypatch):
    """Channels and Django's ASGI handler close the connection between calls, and with it the test's transaction."""
    from django.db import connection

    monkeypatch.setattr(connection, "close_if_unusable_or_obsolete", lambda: None)
