"""Suits Python's garbage collector to a process that holds the fleet in memory."""

import gc

# Reports replace one another and are freed by their counts of references. By default their turnover alone would
# start a collection of every object every few seconds.
_NEW_OBJECTS_A_COLLECTION = 50_000


def settle() -> None:
    """Once everything is imported."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_NEW_OBJECTS_A_COLLECTION, 2, 2)
