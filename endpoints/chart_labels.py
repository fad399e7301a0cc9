"""Names an endpoint's replicas in its charts' legends."""

from collections import Counter

from endpoints.snapshot import EndpointView, ReplicaView


def chart_labels(endpoint: EndpointView) -> dict[str, str]:
    """Return a name for each replica's key: its node, with its first GPU if the node is shared, or else the key."""
    labels = {server.row.key: _label(server) for server in (*endpoint.replicas, endpoint.gateway) if server}
    counts = Counter(labels.values())
    return {key: label if counts[label] == 1 else key for key, label in labels.items()}


def _label(server: ReplicaView) -> str:
    if server.label == server.row.key and server.gpus:
        return f"{server.gpus[0].node.name} {server.gpus[0].label}"
    return server.label
