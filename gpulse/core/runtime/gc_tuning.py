"""Suits Python's garbage collector, and the allocator under it, to a process that holds the fleet in memory."""

import ctypes
import gc
import os
import platform

# Reports replace one another and are freed by their counts of references. By default their turnover alone would
# start a collection of every object every few seconds.
_GC_THRESHOLD = 50_000
_M_ARENA_MAX = -8  # from glibc's malloc.h


def tune_memory() -> None:
    """Once everything is imported, and before most threads start."""
    _share_one_heap()
    gc.collect()
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD, 2, 2)


def _share_one_heap() -> None:
    """glibc gives threads heaps of their own, and each grows to the largest job that ever ran there.

    Jobs move between threads, so the process would grow in steps. Under the GIL, separate heaps save no waiting.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
