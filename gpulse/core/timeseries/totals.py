"""The fleet's totals: for each window, the sums of the means in the nodes' rollups. The names are a stored format.

Every column is a sum, so repacking a window subtracts the node's old share and adds its new one.
"""

import numpy as np
from numpy.typing import NDArray

from gpulse.core.timeseries.codec import Table
from gpulse.core.timeseries.units import AT, PEAK

SERIES = "fleet"
NODE_SERIES = "node:"
HOST = "host"  # the only subject in a node's series that is not a GPU
GPUS = "gpus"  # the number of GPUs that reported any reading
FIELDS = ("memory_used_bytes", "memory_total_bytes", "utilization_percent", "power_watts")
COUNT = ":count"  # appended to a field's name, it names the column that counts the GPUs that reported the field
COLUMNS = (GPUS, *FIELDS, *(field + COUNT for field in FIELDS))
_FIELD_NUMBERS = {field: number for number, field in enumerate(FIELDS)}


def share_of(rollup: Table) -> NDArray[np.int64]:
    """Return one node's share of the totals, with a row for each of COLUMNS and a cell for each window."""
    gpus: dict[str, int] = {}
    positions, of_gpu, of_field = [], [], []
    for index, name in enumerate(rollup.names):
        subject, _, field = name.partition(" ")
        if field and subject != HOST and not field.endswith(PEAK):
            positions.append(index)
            of_gpu.append(gpus.setdefault(subject, len(gpus)))
            of_field.append(_FIELD_NUMBERS.get(field, -1))
    known = rollup.known[positions]
    is_reporting = np.zeros((len(gpus), rollup.length), np.bool_)
    columns, windows = np.nonzero(known)
    is_reporting[np.array(of_gpu, np.intp)[columns], windows] = True
    is_field = np.equal.outer(np.arange(len(FIELDS)), of_field).astype(np.int64)
    return np.vstack([is_reporting.sum(axis=0), is_field @ rollup.cells[positions], is_field @ known])


def table_of(times_ms: NDArray[np.int64], sums: NDArray[np.int64]) -> Table:
    cells = np.vstack([times_ms, sums])
    return Table([AT, *COLUMNS], cells, np.ones(cells.shape, np.bool_))
