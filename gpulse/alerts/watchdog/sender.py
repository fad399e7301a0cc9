"""Sends receivers the alert and the resolution for an outage of evaluation, and notes that in the outage's record."""

import asyncio
import logging
from datetime import datetime, timedelta

from gpulse.alerts.notifications.delivery import send_notices
from gpulse.alerts.receivers.base import DeliveryFailed
from gpulse.alerts.watchdog.notices import notice_of
from gpulse.alerts.watchdog.records import EvaluationOutage, KnownReceiver, LastKnown

logger = logging.getLogger(__name__)

_MAX_BACK_OFF_SECONDS = 60
_MAX_RETRY_AFTER_SECONDS = 600


class OutageSender:
    def __init__(self) -> None:
        self._failures: dict[str, int] = {}
        # Receiver id -> the time of its last failure, and of its next retry.
        self._pauses: dict[str, tuple[datetime, datetime]] = {}

    def owed(self, outage: EvaluationOutage, known: LastKnown, now: datetime) -> dict[str, KnownReceiver]:
        """Return the receivers to send to now, by id.

        Their label filters are ignored, since the outage affects every team.
        """
        if outage.ended_at:
            told = {
                id: tried for id, tried in outage.tried.items() if id in outage.fired_at or tried.target.is_stateful
            }
            owed = {id: receiver for id, receiver in told.items() if id not in outage.resolved}
        else:
            is_silenced = known.silenced_until is not None and now < known.silenced_until
            current = {} if is_silenced else {receiver.id: receiver for receiver in known.receivers}
            owed = {id: receiver for id, receiver in current.items() if id not in outage.fired_at}
            # Alertmanager lets an alert lapse unless it is sent again.
            for id, at in outage.fired_at.items():
                if (every := outage.tried[id].target.every) and abs(now - at) >= every:
                    owed[id] = outage.tried[id]
        return {id: receiver for id, receiver in owed.items() if not self._is_paused(id, now)}

    def send(self, outage: EvaluationOutage, receivers: dict[str, KnownReceiver], now: datetime) -> None:
        async def send_to_all() -> list[str | DeliveryFailed]:
            return await asyncio.gather(
                *(send_notices(receiver.target, [notice_of(outage, id)]) for id, receiver in receivers.items())
            )

        for (id, receiver), result in zip(receivers.items(), asyncio.run(send_to_all()), strict=True):
            if isinstance(result, DeliveryFailed):
                logger.warning("Delivery to %s failed: %s", receiver.name, result)
                self._pause(id, result, now)
                continue
            self._failures.pop(id, None)
            if outage.ended_at:
                outage.resolved.add(id)
            else:
                outage.fired_at[id] = now

    def _pause(self, id: str, failure: DeliveryFailed, now: datetime) -> None:
        failures = self._failures[id] = self._failures.get(id, 0) + 1
        back_off = min(2 ** min(failures, 16), _MAX_BACK_OFF_SECONDS)
        seconds = max(back_off, min(failure.retry_after_seconds, _MAX_RETRY_AFTER_SECONDS))
        self._pauses[id] = (now, now + timedelta(seconds=seconds))

    def _is_paused(self, id: str, now: datetime) -> bool:
        failed_at, retry_at = self._pauses.get(id, (now, now))
        return failed_at <= now < retry_at  # a clock that steps back ends the pause
