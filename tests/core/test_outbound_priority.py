import asyncio
import socket
import threading
import time

import pytest

from gpulse.core.runtime import outbound_priority
from gpulse.core.runtime.outbound_priority import IdleTrackingSelector, yielding_to_outbound


@pytest.fixture
def loop(monkeypatch):
    monkeypatch.setattr(outbound_priority, "_outbound", selector := IdleTrackingSelector())
    monkeypatch.setattr(outbound_priority, "_TIME_SLICE", outbound_priority._TimeSlice())
    loop = asyncio.SelectorEventLoop(selector)
    (thread := threading.Thread(target=loop.run_forever)).start()
    yield loop
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def keep_busy(loop, work):
    has_begun = threading.Event()
    loop.call_soon_threadsafe(lambda: (has_begun.set(), work()))
    assert has_begun.wait(30)


def test_work_waits_until_the_loop_has_done_its_own(loop, monkeypatch):
    monkeypatch.setattr(outbound_priority, "_MAX_WAIT_SECONDS", 30)
    order = []
    keep_busy(loop, lambda: (time.sleep(0.2), order.append("probe")))
    order.extend(yielding_to_outbound(["packing"]))
    assert order == ["probe", "packing"]


def test_a_loop_that_never_rests_does_not_stop_other_work(loop):
    release_references = threading.Event()
    keep_busy(loop, release_references.wait)
    try:
        assert sum(yielding_to_outbound([1] * 100_000)) == 100_000  # hours, if each item waited
    finally:
        release_references.set()


def test_a_loop_that_always_has_work_still_reads_its_sockets(loop):
    async def spin_until_read(ours, theirs):
        reading = asyncio.create_task(loop.sock_recv(ours, 1))
        await asyncio.sleep(0)
        theirs.send(b"x")
        while not reading.done():
            await asyncio.sleep(0)
        return reading.result()

    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        assert asyncio.run_coroutine_threadsafe(spin_until_read(ours, theirs), loop).result(30) == b"x"
