import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from gpulse.core.runtime import interpreter

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has a heap for each thread")

FOUR_THREADS_ALLOCATE = """
import ctypes, threading
from gpulse.core.runtime import interpreter

interpreter.tune_for_server()
together = threading.Barrier(4)
threads = [threading.Thread(target=lambda: (bytes(50_000), together.wait())) for _ in range(4)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
ctypes.CDLL(None).malloc_stats()
"""


@pytest.mark.parametrize(("setting", "heaps"), [({}, 1), ({"MALLOC_ARENA_MAX": "3"}, 3)])
def test_threads_share_one_heap_unless_the_operator_has_chosen(setting, heaps):
    env = {name: value for name, value in os.environ.items() if name != "MALLOC_ARENA_MAX"} | setting
    command, root = [sys.executable, "-c", FOUR_THREADS_ALLOCATE], Path(interpreter.__file__).parents[1]
    done = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True, check=True)
    assert done.stderr.count("Arena ") == heaps
