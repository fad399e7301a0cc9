"""The Kubernetes adapter, which treats the pods that match a selector as an endpoint's replicas."""

from gpulse.clients.platforms.kubernetes.adapter import Kubernetes

__all__ = ["Kubernetes"]
