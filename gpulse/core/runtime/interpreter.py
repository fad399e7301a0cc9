"""Tunes the garbage collector, thread switching and glibc's allocator for a process that holds the fleet in memory."""

import ctypes
import gc
import itertools
import os
import platform
import sys
import threading
import time

_COMMAND_GC_THRESHOLD = 50_000
_SERVER_GC_THRESHOLD = 1_000_000  # only a backstop; see `_collect_periodically`
_COLLECTION_SECONDS = 60
_COLLECTIONS_PER_FULL_ONE = 10
# Beside a thread that computes, a query takes this much longer to return. At Python's 5 ms, a fleet's first reports,
# which need several queries each, pile up behind evaluation.
_SWITCH_INTERVAL_SECONDS = 0.001
_M_ARENA_MAX = -8  # from glibc's malloc.h


def tune_for_server() -> None:
    """Apply the tuning. Call this once everything is imported, and before most threads start."""
    _share_one_heap()
    gc.collect()
    gc.freeze()
    gc.set_threshold(_SERVER_GC_THRESHOLD, 2, 2)
    threading.Thread(target=_collect_periodically, name="gc", daemon=True).start()
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)


def collect_less_often() -> None:
    """Raise the collector's threshold. At the default, collections take a fifth of a command's start-up."""
    gc.set_threshold(_COMMAND_GC_THRESHOLD, 2, 2)


def _collect_periodically() -> None:
    """Collect the young generations at a fixed interval, and now and then the whole heap.

    Counting allocations suits a server badly. Loading the fleet's reports again makes many objects and no garbage,
    whereas the few cycles that each request leaves would pile up for minutes.
    """
    for number in itertools.count(1):
        time.sleep(_COLLECTION_SECONDS)
        gc.collect(1 if number % _COLLECTIONS_PER_FULL_ONE else 2)


def _share_one_heap() -> None:
    """Limit glibc to one malloc arena.

    By default threads get separate arenas, and each grows to fit the largest job that ever ran there. Jobs move between
    threads, so the process would grow in steps. Under the GIL, separate arenas save no waiting.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
