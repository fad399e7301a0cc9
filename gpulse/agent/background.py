"""Work that may block in the kernel, as a dead network mount or a process stuck in the GPU driver makes it do."""

import logging
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

logger = logging.getLogger(__name__)
T = TypeVar("T")


class BackgroundCall(Generic[T]):
    """Runs one call at a time in a thread, and waits for it no longer than a deadline."""

    def __init__(self, what: str, deadline_seconds: float) -> None:
        self._what = what
        self._deadline_seconds = deadline_seconds
        self._thread: threading.Thread | None = None

    def _is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def run(self, work: Callable[[], T]) -> T | None:
        """None if the call failed or is late, or if the last one has still not returned."""
        if self._is_busy():
            return None
        results: list[T] = []

        def call() -> None:
            try:
                results.append(work())
            except Exception:
                logger.exception("Could not read %s", self._what)

        self._thread = threading.Thread(target=call, name=self._what, daemon=True)
        self._thread.start()
        self._thread.join(self._deadline_seconds)
        if self._is_busy():
            logger.warning("Reading %s is taking more than %g s; reports go on", self._what, self._deadline_seconds)
        return results[0] if results else None
