"""A live page's socket, as a browser holds it."""

import json
import time

from websockets.sync.client import connect


class Watcher:
    def __init__(self, stack, page="/", url=None):
        address = f"{(url or stack.url).replace('http', 'ws', 1)}/ws/live?page={page}"
        self._connecting = connect(
            address, additional_headers=stack.headers, proxy=None, open_timeout=30, max_queue=None
        )

    def __enter__(self):
        self._socket = self._connecting.__enter__()
        self.wait_for(lambda message: "html" in message)
        return self

    def __exit__(self, *failure):
        self._connecting.__exit__(*failure)

    def wait_for(self, condition, timeout=60):
        deadline = time.monotonic() + timeout
        while not condition(message := json.loads(self._socket.recv(deadline - time.monotonic()))):
            pass
        return message

    def hears_of(self, problem):
        self.wait_for(lambda message: any(problem in shown for shown in message.get("problems", ())))

    def is_live_again(self):
        """Wait until the page shows no problem, and hears of evaluations as they happen."""
        since_ms, evaluations = time.time() * 1000, []

        def has_seen_two_in_a_row(message):
            if message["evaluated_ms"] > max([since_ms, *evaluations]) and not message["problems"]:
                evaluations.append(message["evaluated_ms"])
            return len(evaluations) > 1 and evaluations[-1] - evaluations[-2] < 3000

        self.wait_for(has_seen_two_in_a_row)
