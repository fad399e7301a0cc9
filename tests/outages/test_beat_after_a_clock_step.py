from datetime import timedelta

import redis

from tests.support.services import wait_for
from tests.support.shifted_clock import ShiftedClock


def test_beat_goes_on_sending_when_the_clock_is_set_back(gpulse, tmp_path, cleanup):
    clock = ShiftedClock(tmp_path)
    gpulse.use_redis_and_postgres()
    gpulse.env["GPULSE_SECRET_KEY"] = "a long and random text, as every machine of one installation shares"
    ticks = cleanup(redis.Redis.from_url(gpulse.redis.url).pubsub(ignore_subscribe_messages=True))
    ticks.psubscribe("*gpulse.ticks*")
    gpulse.start("beat", env=clock.env)
    wait_for(lambda: b"expire_audit_log" in (ticks.get_message() or {}).get("data", b""), "the first tasks", 90)
    clock.step(-timedelta(hours=1))
    while ticks.get_message(timeout=1):
        pass
    wait_for(ticks.get_message, "a task after the step", 30)
