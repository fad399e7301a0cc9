import asyncio
import socket
import threading
import time

import pytest

from gpulse.core.runtime import right_of_way
from gpulse.core.runtime.right_of_way import Selector, giving_way


@pytest.fixture
def loop(monkeypatch):
    monkeypatch.setattr(right_of_way, "_outbound", selector := Selector())
    monkeypatch.setattr(right_of_way, "_TURN", right_of_way._Turn())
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
    monkeypatch.setattr(right_of_way, "_LONGEST_WAIT_SECONDS", 30)
    order = []
    keep_busy(loop, lambda: (time.sleep(0.2), order.append("probe")))
    order.extend(giving_way(["packing"]))
    assert order == ["probe", "packing"]


def test_a_loop_that_never_rests_does_not_stop_other_work(loop):
    let_go = threading.Event()
    keep_busy(loop, let_go.wait)
    try:
        assert sum(giving_way([1] * 100_000)) == 100_000  # hours, if each item waited
    finally:
        let_go.set()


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
