"""For the tests of `gpulse doctor`."""

import contextlib
import socket


def troubles(lines):
    """What is not well, as {"problem driver": "DETAIL Fix: FIX"}."""
    unwell = [line for line in lines if line.status != "ok"]
    assert all(line.fix for line in unwell)
    return {f"{line.status} {line.check}": f"{line.detail} Fix: {line.fix}" for line in unwell}


@contextlib.contextmanager
def unused_address():
    """It is held, so that connections to it are refused for as long as the test runs."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"
