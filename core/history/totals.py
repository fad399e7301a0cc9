"""The fleet's totals: for each window, the sums of the means in its nodes' rollups. The names are a stored format.

Every column is a sum, so a window that is packed again takes out what it gave before, and gives what it has now.
"""

import numpy as np
from numpy.typing import NDArray

from core.history.codec import Table
from core.history.units import AT, PEAK

SERIES, NODE_SERIES = "fleet", "node:"
HOST = "host"  # the one subject of a node that is no GPU
GPUS = "gpus"  # how many gave any reading
FIELDS = ("memory_used_bytes", "memory_total_bytes", "utilization_percent", "power_watts")
COUNT = ":count"  # after a field: how many GPUs gave it
COLUMNS = (GPUS, *FIELDS, *(field + COUNT for field in FIELDS))


def share_of(rollup: Table) -> NDArray[np.int64]:
    """What one node adds: a row for each of COLUMNS, and in it a cell for each of the rollup's windows."""
    of_field: dict[str, list[int]] = {field: [] for field in FIELDS}
    of_gpu: dict[str, list[int]] = {}
    for place, name in enumerate(rollup.names):
        subject, _, field = name.partition(" ")
        if field and subject != HOST and not field.endswith(PEAK):
            of_gpu.setdefault(subject, []).append(place)
            of_field.get(field, []).append(place)
    gpus = sum((rollup.known[places].any(axis=0) for places in of_gpu.values()), np.zeros(rollup.length, np.int64))
    sums = [rollup.cells[places].sum(axis=0) for places in of_field.values()]
    counts = [rollup.known[places].sum(axis=0) for places in of_field.values()]
    return np.array([gpus, *sums, *counts], np.int64)


def table_of(times_ms: NDArray[np.int64], sums: NDArray[np.int64]) -> Table:
    cells = np.vstack([times_ms, sums])
    return Table([AT, *COLUMNS], cells, np.ones(cells.shape, np.bool_))
