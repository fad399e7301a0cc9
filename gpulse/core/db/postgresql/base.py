"""The module that Django loads for `ENGINE = "gpulse.core.db.postgresql"`."""

from types import SimpleNamespace
from typing import Any

import psycopg
from django.db.backends.postgresql import base

from gpulse.core.db.postgresql.connection import DeadlineConnection


class DatabaseWrapper(base.DatabaseWrapper):
    # Django has no option for the connection's class. It calls `Database.connect`, and takes the rest from psycopg.
    Database: Any = SimpleNamespace(**vars(psycopg) | {"connect": DeadlineConnection.open})
