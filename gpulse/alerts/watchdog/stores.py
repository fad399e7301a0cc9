"""The stores in which processes share the watchdog's records: a file, Redis and PostgreSQL. Any of them may fail.

A failing store reads as empty, ignores writes, and grants its lock to everyone. So processes that still share a store
send one notification between them, and processes that share none each send their own.
"""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import TypeVar

from cryptography.fernet import InvalidToken
from django.conf import settings
from django.db import Error as DatabaseError
from django.db import connection
from pydantic import BaseModel, ValidationError

from gpulse.common.errors import InputError
from gpulse.core.db.locks import exclusive, file_lock
from gpulse.core.models import Setting
from gpulse.core.secrets import decrypt, encrypt

Record = TypeVar("Record", bound=BaseModel)

_RESERVED_BYTES = 64 * 1024
_REDIS_TIMEOUT_SECONDS = 2
_REDIS_LOCK_SECONDS = 90  # longer than any receiver's deadline


class WatchdogStore(ABC):
    _errors: tuple[type[Exception], ...]

    def read(self, model: type[Record]) -> Record | None:
        """Return the stored record, or None if it is missing, half written, or encrypted with another key."""
        with self._tolerant(), suppress(InvalidToken, ValidationError):
            return model.model_validate_json(decrypt(self._read(model.__name__)))
        return None

    def write(self, record: BaseModel) -> bool:
        with self._tolerant():
            self._write(type(record).__name__, encrypt(record.model_dump_json()))
            return True
        return False

    @contextmanager
    def lock(self) -> Iterator[bool]:
        """Try to take this store's lock, and yield False if another process holds it."""
        held, is_free = ExitStack(), True
        with self._tolerant():
            is_free = held.enter_context(self._lock())
        try:
            yield is_free
        finally:
            with self._tolerant():
                held.close()

    @contextmanager
    def _tolerant(self) -> Iterator[None]:
        try:
            yield
        except self._errors:
            self._reset()

    def _reset(self) -> None:  # noqa: B027
        """Prepare for the next use after a failure."""

    @abstractmethod
    def _read(self, name: str) -> str: ...

    @abstractmethod
    def _write(self, name: str, text: str) -> None: ...

    @abstractmethod
    def _lock(self) -> AbstractContextManager[bool]: ...


def _database_id() -> str:
    """Return an id of the configured database, so that records made for another database are not used."""
    address = [str(settings.DATABASES["default"].get(part)) for part in ("HOST", "PORT", "NAME")]
    return hashlib.sha256(repr(address).encode()).hexdigest()[:12]


class FileStore(WatchdogStore):
    """A store in the data directory. Its files are padded and overwritten in place, which works on a full disk."""

    _errors = (OSError, UnicodeError)

    def __init__(self) -> None:
        self._directory = settings.DATA_DIR / "watchdog" / _database_id()

    def _read(self, name: str) -> str:
        return str((self._directory / name).read_text().partition("\n")[0])

    def _write(self, name: str, text: str) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)
        with os.fdopen(os.open(self._directory / name, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
            file.write(f"{text}\n".ljust(_RESERVED_BYTES))
            file.flush()
            os.fsync(file.fileno())

    def _lock(self) -> AbstractContextManager[bool]:
        return file_lock(self._directory / "lock")


class RedisStore(WatchdogStore):
    def __init__(self, url: str) -> None:
        import redis  # imported here, so that an embedded server never loads it

        self._errors = (redis.RedisError, UnicodeError)
        timeouts = {"socket_timeout": _REDIS_TIMEOUT_SECONDS, "socket_connect_timeout": _REDIS_TIMEOUT_SECONDS}
        try:
            self._client = redis.Redis.from_url(url, decode_responses=True, **timeouts)
        except ValueError as error:
            raise InputError(f"cannot use the Redis of GPULSE_REDIS_URL: {error}") from None

    def _read(self, name: str) -> str:
        return str(self._client.get(f"gpulse.watchdog.{name}") or "")

    def _write(self, name: str, text: str) -> None:
        self._client.set(f"gpulse.watchdog.{name}", text)

    @contextmanager
    def _lock(self) -> Iterator[bool]:
        lock = self._client.lock("gpulse.watchdog.lock", timeout=_REDIS_LOCK_SECONDS, blocking=False)
        is_held = bool(lock.acquire())
        try:
            yield is_held
        finally:
            if is_held:
                lock.release()


class DatabaseStore(WatchdogStore):
    """A store in PostgreSQL, for machines that share no Redis, or cannot reach it."""

    _errors = (DatabaseError,)

    def _reset(self) -> None:
        connection.close()

    def _read(self, name: str) -> str:
        return str(Setting.objects.filter(name=f"watchdog.{name}").values_list("value", flat=True).first() or "")

    def _write(self, name: str, text: str) -> None:
        Setting.objects.update_or_create(name=f"watchdog.{name}", defaults={"value": text})

    def _lock(self) -> AbstractContextManager[bool]:
        return exclusive("watchdog")
