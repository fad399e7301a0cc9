"""Reads nodes and GPUs through this process's row caches, in a fixed number of queries."""

import threading
from collections import defaultdict
from collections.abc import Mapping
from operator import attrgetter

from fleet.models import Gpu, Node
from gpulse.core.db.row_cache import RowCache

NODES = RowCache(Node, attrgetter("name"))
_GPUS = RowCache(Gpu, lambda gpu: (gpu.index is None, gpu.index or 0, gpu.uuid), is_steady=True)


class _GpusByNode:
    """The GPU rows, grouped by node. They are regrouped only when a row changes."""

    def __init__(self) -> None:
        self._rows: Mapping[int, Gpu] = {}
        self.by_node: dict[int, list[Gpu]] = {}
        self.node_ids: dict[str, int] = {}

    def update(self) -> None:
        if (rows := _GPUS.read()) is self._rows:
            return
        by_node = defaultdict(list)
        for gpu in rows.values():
            by_node[gpu.node_id].append(gpu)
        row_version = attrgetter("row_version")
        for pk, earlier in self.by_node.items():
            if list(map(row_version, earlier)) == list(map(row_version, by_node.get(pk, ()))):
                by_node[pk] = earlier
        self._rows, self.by_node = rows, dict(by_node)
        self.node_ids = {gpu.uuid: gpu.node_id for gpu in rows.values()}


_GPUS_BY_NODE = _GpusByNode()
_NO_GPUS = list[Gpu]()
_LOCK = threading.Lock()


def nodes_with_gpus() -> list[Node]:
    """Return all nodes, sorted by name, with their GPUs attached. Threads share the rows, so do not change them."""
    with _LOCK:
        nodes = NODES.read()
        _GPUS_BY_NODE.update()
        for pk, node in nodes.items():
            if node.gpu_rows is not (rows := _GPUS_BY_NODE.by_node.get(pk, _NO_GPUS)):
                node.gpu_rows = rows
                node.release_references()
    return list(nodes.values())


def node_id_of_gpu(uuid: str) -> int | None:
    """Return the id of the GPU's node, as of the last call of `nodes_with_gpus`."""
    return _GPUS_BY_NODE.node_ids.get(uuid)


def current_nodes() -> list[Node]:
    return [node for node in nodes_with_gpus() if not node.is_retired]


def all_gpus() -> list[Gpu]:
    return [gpu for node in current_nodes() for gpu in node.known_gpus]
