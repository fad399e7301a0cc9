"""Pods, chosen by a selector, as an endpoint's replicas."""

from gpulse.clients.platforms.kubernetes.adapter import Kubernetes

__all__ = ["Kubernetes"]
