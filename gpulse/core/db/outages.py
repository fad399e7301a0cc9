"""Distinguishes an outage of the database or of Redis from a bug, and keeps the outage from flooding the log."""

import logging
import sqlite3
import sys
import time
from enum import StrEnum

from django.core.signals import got_request_exception
from django.db import Error as DatabaseError
from django.db import InterfaceError, OperationalError
from django.dispatch import receiver

from gpulse.common.log_filters import LogSummary

_DISK_FULL = "53100"
# How long the disk counts as full after a failed write. This is just over the default interval of reports and health
# checks, each of which is a write that would fail again.
_FULL_FOR_SECONDS = 12
# SQLSTATE prefixes: the connection failed or timed out as idle, or the server lacks resources, is shutting down, or has
# become a standby.
_UNAVAILABLE_STATES = ("08", "25P03", "53", "57P", "25006")


class Outage(StrEnum):
    DATABASE_AWAY = "the database is not responding"
    DISK_FULL = "the database's disk is full or failing"
    REDIS_AWAY = "Redis is not responding"
    REDIS_FULL = "Redis is full"
    OVERLOADED = "the web process is behind with reports"


def classify_outage(error: BaseException | None) -> Outage | None:
    """Return the outage that caused this error, or None if the error is not from an outage."""
    if isinstance(error, DatabaseError):
        return _classify_database_error(error)
    if redis := sys.modules.get("redis"):  # never imported in embedded mode
        if isinstance(error, redis.exceptions.OutOfMemoryError):
            return Outage.REDIS_FULL
        if isinstance(error, redis.ConnectionError | redis.TimeoutError):
            return Outage.REDIS_AWAY
    return None


def _classify_database_error(error: DatabaseError) -> Outage | None:
    if code := getattr(error.__cause__, "sqlite_errorcode", None):
        if code & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            return Outage.DISK_FULL
        return Outage.DATABASE_AWAY if code & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_CANTOPEN) else None
    if (state := getattr(error.__cause__, "sqlstate", None)) is None:
        return Outage.DATABASE_AWAY if isinstance(error, OperationalError | InterfaceError) else None
    return (
        Outage.DISK_FULL
        if state == _DISK_FULL
        else Outage.DATABASE_AWAY
        if state.startswith(_UNAVAILABLE_STATES)
        else None
    )


_disk_full_at = float("-inf")


def record_failure(error: BaseException | None) -> None:
    """Remember when a write failed for lack of disk space, for `is_disk_full`."""
    global _disk_full_at
    if classify_outage(error) is Outage.DISK_FULL:
        _disk_full_at = time.monotonic()


@receiver(got_request_exception)
def _record_failed_request(**_: object) -> None:
    record_failure(sys.exception())


def is_disk_full() -> bool:
    """Return whether a write by this process has recently failed for lack of disk space."""
    return time.monotonic() - _disk_full_at < _FULL_FOR_SECONDS


def summarize_outage(record: logging.LogRecord) -> LogSummary | None:
    """Return a one-line summary of a log record that an outage caused, for `OncePerMinuteFilter`.

    An outage fails every report and every job, and each would otherwise log a traceback, perhaps to the full disk.
    """
    error = record.exc_info[1] if record.exc_info else None
    if (outage := classify_outage(error)) is None:
        return None
    return LogSummary(outage, f"{record.getMessage()}: {outage} ({' '.join(str(error).split())[:300]})")
