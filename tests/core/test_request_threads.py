import asyncio
import threading

from asgiref.sync import sync_to_async

from gpulse.core.middleware.request_threads import MAX_IDLE_THREADS, with_reused_threads
from gpulse.core.runtime.foreground import foreground


def serving(view):
    async def application(scope, receive, send):
        await sync_to_async(view)()

    kept = with_reused_threads(application)
    return lambda method="GET": kept({"method": method}, None, None)


def test_requests_run_side_by_side_and_a_few_of_their_threads_serve_the_next():
    count, threads = MAX_IDLE_THREADS + 3, []
    everyone = threading.Barrier(count, timeout=30)
    request = serving(lambda: (everyone.wait(), threads.append(threading.current_thread())))

    async def two_bursts():
        for _ in range(2):
            await asyncio.gather(*(request() for _ in range(count)))

    asyncio.run(two_bursts())
    assert len(set(threads[:count]) & set(threads[count:])) == MAX_IDLE_THREADS


def test_a_view_whose_client_has_gone_holds_up_no_other_request():
    begun, release_references, threads = threading.Event(), threading.Event(), []

    def view():
        threads.append(threading.current_thread())
        if not begun.is_set():
            begun.set()
            release_references.wait(30)

    async def leave_and_ask_again(request):
        first = asyncio.create_task(request())
        await asyncio.to_thread(begun.wait)
        first.cancel()
        await asyncio.sleep(0)
        await request()
        release_references.set()
        await asyncio.wait([first])

    asyncio.run(leave_and_ask_again(serving(view)))
    assert threads[0] is not threads[1]


def test_background_work_waits_for_a_page_only_as_long_as_it_is_willing_to():
    left = []
    request = serving(lambda: left.append(foreground.wait(0.01)))
    asyncio.run(request("GET"))
    asyncio.run(request("POST"))
    assert left[0] <= 0
    assert left[1] == foreground.wait(0.01) == 0.01
