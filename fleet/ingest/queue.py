"""Takes agents' Celery messages off the report queue in batches.

A stock Celery consumer must never read this queue. Nodes are not trusted: one entry that is not JSON would end the
worker, and a message's callbacks could start any task. Here a message is only ever data.
"""

import base64
import time
import zlib

import redis
from django.utils import timezone
from pydantic import ValidationError
from pydantic_core import from_json

from fleet.ingest.poison_messages import ReportBatch, store_or_bisect
from fleet.ingest.reports import RefusalReason, ReportRefusal, heartbeat_name, ingest, malformed, oversized
from fleet.models import Transport
from gpulse.core import heartbeats
from gpulse.protocol.envelope import MAX_COMPRESSED_BYTES, MAX_ENVELOPE_BYTES, REPORT_QUEUE, REPORT_TASK, Envelope

BATCH_SIZE = 200
POLL_SECONDS = 0.25
_HEARTBEAT_SECONDS = 1
# Celery wraps the envelope in base64, which adds a third, and in headers.
_MAX_MESSAGE_BYTES = 2 * MAX_ENVELOPE_BYTES
_BATCH_BYTES = 8 * 1024 * 1024

# Returns the length of the queue, then its oldest messages up to a count and a size. A message that is too large never
# leaves Redis: it is dropped once it is the oldest, and a 0 is returned in its place.
_READ_OLDEST = """
local found, size = {redis.call('LLEN', KEYS[1])}, 0
for index = 1, math.min(found[1], tonumber(ARGV[1])) do
  local message = redis.call('LINDEX', KEYS[1], -index)
  if #message > tonumber(ARGV[3]) then
    if index == 1 then redis.call('RPOP', KEYS[1]); found[2] = 0 end
    break
  end
  found[index + 1], size = message, size + #message
  if size >= tonumber(ARGV[2]) then break end
end
return found
"""

# Pops each message only while it is still the oldest. Two workers may store the same batch, which is harmless,
# but neither can remove a message that it has not committed.
_POP_IF_OLDEST = """
for _, message in ipairs(ARGV) do
  if redis.call('LINDEX', KEYS[1], -1) == message then redis.call('RPOP', KEYS[1]) end
end
"""


class ReportQueue:
    def __init__(self, redis_url: str) -> None:
        # A hung Redis must fail a read well within `heartbeats.MAX_PAUSE`, so that workers can record the outage.
        self._redis = redis.Redis.from_url(redis_url, socket_timeout=5, socket_connect_timeout=5)
        self._read = self._redis.register_script(_READ_OLDEST)
        self._pop = self._redis.register_script(_POP_IF_OLDEST)
        self._emptied_at = self._beat_at = float("-inf")

    def take_reports(self) -> None:
        """Store everything that is waiting. A message leaves the queue only after its commit."""
        while True:
            looked_at, now = time.monotonic(), timezone.now()
            waiting, *messages = self._read(keys=[REPORT_QUEUE], args=[BATCH_SIZE, _BATCH_BYTES, _MAX_MESSAGE_BYTES])
            if messages:
                batch = [oversized() if message == 0 else unwrap(message) for message in messages]
                store_or_bisect(self._store, batch)
                if messages != [0]:
                    self._pop(keys=[REPORT_QUEUE], args=messages)
            if len(messages) == waiting:
                break
        self._emptied_at = looked_at
        if looked_at - self._beat_at >= _HEARTBEAT_SECONDS:
            heartbeats.beat(heartbeat_name(Transport.CELERY), now)
            self._beat_at = looked_at

    def _store(self, batch: ReportBatch) -> list[ReportRefusal]:
        return ingest(batch, Transport.CELERY, timezone.now(), queued_seconds=time.monotonic() - self._emptied_at)


def unwrap(message: bytes | str) -> Envelope | ReportRefusal:
    """Extract the envelope from a raw Celery message, or return why the message is refused."""
    if len(message) > _MAX_MESSAGE_BYTES:
        return oversized()
    try:
        outer = from_json(message)
        if outer["headers"]["task"] != REPORT_TASK:
            return ReportRefusal(RefusalReason.MALFORMED, f"the message is not a {REPORT_TASK} task")
        body = base64.b64decode(outer["body"])
        if outer["headers"].get("compression"):
            body = zlib.decompressobj().decompress(body, MAX_COMPRESSED_BYTES + 1)
            if len(body) > MAX_COMPRESSED_BYTES:
                return ReportRefusal(
                    RefusalReason.OVERSIZED, f"a compressed message may hold at most {MAX_COMPRESSED_BYTES} bytes"
                )
        return Envelope.model_validate(from_json(body)[0][0])
    except ValidationError as error:
        return malformed(error)
    except (ValueError, LookupError, TypeError, zlib.error):
        return ReportRefusal(RefusalReason.MALFORMED, "the message is not a Celery task with one JSON argument")
