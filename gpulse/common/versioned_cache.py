"""A bounded cache whose entries are recomputed when the version of their input changes."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

V = TypeVar("V")


class VersionedCache:
    """Holds one value per key, so a new version replaces the old. When full, it evicts the oldest write."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: dict[Hashable, tuple[object, Any]] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable, version: object, compute: Callable[[], V]) -> V:
        """Return the value cached for this key and version, or else compute and store it."""
        entry = self._entries.get(key)
        return cast(V, entry[1]) if entry and entry[0] == version else self.put(key, version, compute())

    def put(self, key: Hashable, version: object, value: V) -> V:
        with self._lock:
            self._entries.pop(key, None)
            self._entries[key] = (version, value)
            if len(self._entries) > self._size:
                del self._entries[next(iter(self._entries))]
        return value
