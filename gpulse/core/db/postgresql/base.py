"""The module that Django loads for `ENGINE = "gpulse.core.db.postgresql"`."""

import atexit
from types import SimpleNamespace
from typing import Any

import psycopg
from django.db.backends.postgresql import base
from psycopg_pool import PoolTimeout

from gpulse.core.db.postgresql.connection import DeadlineConnection

_POOL_OPTIONS = {
    "connection_class": DeadlineConnection,
    "min_size": 2,
    "max_size": 8,
    "timeout": 0.05,  # see `get_new_connection`
    "max_idle": 60,
    "max_lifetime": 600,
    "reconnect_timeout": 10,  # the pause between attempts doubles until then
    "num_workers": 1,
}


class DatabaseWrapper(base.DatabaseWrapper):
    # Django has no option for the connection's class. It calls `Database.connect`, and takes the rest from psycopg.
    Database: Any = SimpleNamespace(**vars(psycopg) | {"connect": DeadlineConnection.connect})
    _connection_pools: dict[str, Any] = {}
    uses_pool = False  # set by `gpulse.core.db.pool`

    def __init__(self, settings_dict: dict[str, Any], alias: str) -> None:
        settings_dict["OPTIONS"]["pool"] = _POOL_OPTIONS
        super().__init__(settings_dict, alias)

    @property
    def pool(self) -> Any:
        return super().pool if self.uses_pool else None

    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        """Connect directly if the pool has no connection ready.

        The pool only ever times out, whereas a direct attempt fails at once, and says why, when PostgreSQL is down. The
        limits on concurrent requests bound the number of these connections.
        """
        try:
            return super().get_new_connection(conn_params)
        except PoolTimeout:
            self.uses_pool = False
            return super().get_new_connection(conn_params)

    @classmethod
    def close_pool(cls) -> None:
        """Close the process's pool, whether or not this thread uses it."""
        while cls._connection_pools:
            cls._connection_pools.popitem()[1].close(timeout=1)


atexit.register(DatabaseWrapper.close_pool)
