"""Tunes Python's garbage collector and glibc's allocator for a process that holds the fleet in memory."""

import ctypes
import gc
import os
import platform

# Reference counting frees each report when the next replaces it. At the default threshold, that turnover alone would
# start a full collection every few seconds.
_GC_THRESHOLD = 50_000
_M_ARENA_MAX = -8  # from glibc's malloc.h


def tune_memory() -> None:
    """Apply the tuning. Call this once everything is imported, and before most threads start."""
    _share_one_heap()
    gc.collect()
    gc.freeze()
    collect_less_often()


def collect_less_often() -> None:
    """Raise the collector's threshold. At the default, collections also take a fifth of a command's start-up."""
    gc.set_threshold(_GC_THRESHOLD, 2, 2)


def _share_one_heap() -> None:
    """Limit glibc to one malloc arena.

    By default threads get separate arenas, and each grows to fit the largest job that ever ran there. Jobs move between
    threads, so the process would grow in steps. Under the GIL, separate arenas save no waiting.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
