"""The fleet's totals: for each window, the sums of the means in its nodes' rollups. The names are a stored format.

Every column is a sum, so a window that is packed again takes out what it gave before, and gives what it has now.
"""

import numpy as np
from numpy.typing import NDArray

from gpulse.core.timeseries.codec import Table
from gpulse.core.timeseries.units import AT, PEAK

SERIES, NODE_SERIES = "fleet", "node:"
HOST = "host"  # the one subject of a node that is no GPU
GPUS = "gpus"  # how many gave any reading
FIELDS = ("memory_used_bytes", "memory_total_bytes", "utilization_percent", "power_watts")
COUNT = ":count"  # after a field: how many GPUs gave it
COLUMNS = (GPUS, *FIELDS, *(field + COUNT for field in FIELDS))
_FIELD_NUMBERS = {field: number for number, field in enumerate(FIELDS)}


def share_of(rollup: Table) -> NDArray[np.int64]:
    """What one node adds: a row for each of COLUMNS, and in it a cell for each of the rollup's windows."""
    gpus: dict[str, int] = {}
    places, of_gpu, of_field = [], [], []
    for place, name in enumerate(rollup.names):
        subject, _, field = name.partition(" ")
        if field and subject != HOST and not field.endswith(PEAK):
            places.append(place)
            of_gpu.append(gpus.setdefault(subject, len(gpus)))
            of_field.append(_FIELD_NUMBERS.get(field, -1))
    known = rollup.known[places]
    is_reporting = np.zeros((len(gpus), rollup.length), np.bool_)
    columns, windows = np.nonzero(known)
    is_reporting[np.array(of_gpu, np.intp)[columns], windows] = True
    is_field = np.equal.outer(np.arange(len(FIELDS)), of_field).astype(np.int64)
    return np.vstack([is_reporting.sum(axis=0), is_field @ rollup.cells[places], is_field @ known])


def table_of(times_ms: NDArray[np.int64], sums: NDArray[np.int64]) -> Table:
    cells = np.vstack([times_ms, sums])
    return Table([AT, *COLUMNS], cells, np.ones(cells.shape, np.bool_))
