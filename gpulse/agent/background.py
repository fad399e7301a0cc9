"""Runs calls that can block in the kernel, for example on a dead network mount or a process stuck in the GPU driver."""

import logging
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

logger = logging.getLogger(__name__)
T = TypeVar("T")


class BackgroundCall(Generic[T]):
    """Runs one call at a time in a thread, and waits for its result only until a deadline."""

    def __init__(self, description: str, deadline_seconds: float) -> None:
        self._description = description
        self._deadline_seconds = deadline_seconds
        self._thread: threading.Thread | None = None

    def _is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def run(self, work: Callable[[], T]) -> T | None:
        """Return the result of `work`, or None if it raises, misses the deadline, or the previous call is still
        running.
        """
        if self._is_busy():
            return None
        results: list[T] = []

        def call() -> None:
            try:
                results.append(work())
            except Exception:
                logger.exception("Could not read %s", self._description)

        self._thread = threading.Thread(target=call, name=self._description, daemon=True)
        self._thread.start()
        self._thread.join(self._deadline_seconds)
        if self._is_busy():
            logger.warning(
                "Reading %s is taking more than %g s; reporting continues without it",
                self._description,
                self._deadline_seconds,
            )
        return results[0] if results else None
