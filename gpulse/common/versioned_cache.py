"""Keeps what was worked out, for as long as what it was worked out from stays the same."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

V = TypeVar("V")


class VersionedCache:
    """A key holds one value, so a new version frees the old. Beyond its size, the key written longest ago goes."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: dict[Hashable, tuple[object, Any]] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable, version: object, work: Callable[[], V]) -> V:
        entry = self._entries.get(key)
        return cast(V, entry[1]) if entry and entry[0] == version else self.put(key, version, work())

    def put(self, key: Hashable, version: object, value: V) -> V:
        with self._lock:
            self._entries.pop(key, None)
            self._entries[key] = (version, value)
            if len(self._entries) > self._size:
                del self._entries[next(iter(self._entries))]
        return value
