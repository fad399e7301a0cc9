"""Adapters for the platforms that run endpoints. To add one, write its adapter and settings, and list it here."""

from typing import Any

from gpulse.clients.platforms.base import Platform
from gpulse.clients.platforms.kubernetes import Kubernetes
from gpulse.clients.platforms.ray_serve import RayServe
from gpulse.clients.platforms.runpod import RunPod

PLATFORMS: dict[str, Platform[Any]] = {
    "kubernetes": Kubernetes(),
    "ray_serve": RayServe(),
    "runpod": RunPod(),
}
