"""Tunes the garbage collector, thread switching and glibc's allocator for a process that holds the fleet in memory."""

import ctypes
import gc
import os
import platform
import sys
from functools import partial

# Reference counting frees each report when the next replaces it. At the default threshold, that turnover alone would
# start a full collection every few seconds.
_GC_THRESHOLD = 50_000
# Beside a thread that computes, a query takes this much longer to return. At Python's 5 ms, a fleet's first reports,
# which need several queries each, pile up behind evaluation.
_SWITCH_INTERVAL_SECONDS = 0.001
_M_ARENA_MAX = -8  # from glibc's malloc.h


def tune_for_server() -> None:
    """Apply the tuning. Call this once everything is imported, and before most threads start."""
    _share_one_heap()
    gc.collect()
    gc.freeze()
    collect_less_often()
    gc.callbacks.append(partial(_scale_threshold, sys.getallocatedblocks()))
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)


def collect_less_often() -> None:
    """Raise the collector's threshold. At the default, collections also take a fifth of a command's start-up."""
    gc.set_threshold(_GC_THRESHOLD, 2, 2)


def _scale_threshold(blocks_at_start: int, phase: str, _: object) -> None:
    """Let the threshold grow with the heap, so that loading a large fleet's reports again starts no collection."""
    if phase == "stop":
        gc.set_threshold(max(_GC_THRESHOLD, (sys.getallocatedblocks() - blocks_at_start) * 2 // 3), 2, 2)


def _share_one_heap() -> None:
    """Limit glibc to one malloc arena.

    By default threads get separate arenas, and each grows to fit the largest job that ever ran there. Jobs move between
    threads, so the process would grow in steps. Under the GIL, separate arenas save no waiting.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
