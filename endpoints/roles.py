"""Decides whose figures stand for an endpoint whose prefill and decode run apart.

Each request passes through both roles, and only the decode replica sees all of its tokens and its end.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from endpoints.models import Replica
from gpulse.clients.serving_roles import ServingRole

T = TypeVar("T")
_UNCOUNTED_ROLES = (ServingRole.PREFILL, ServingRole.ROUTER)


def counted_once(replicas: Sequence[T], role: Callable[[T], str | None]) -> list[T]:
    """Return those of one endpoint's replicas whose traffic adds up to the endpoint's. Pass no gateway.

    An endpoint that consists of only prefill replicas or routers counts them.
    """
    return [replica for replica in replicas if role(replica) not in _UNCOUNTED_ROLES] or list(replicas)


def prefill_before_decode(replicas: Sequence[Replica], declared_engine: str | None) -> list[Replica]:
    """Return those of one endpoint's replicas whose TTFT passes before a decode replica gets the request.

    SGLang's router calls both roles at once, so its decode replicas' TTFT already includes the wait for prefill.
    """
    prefill = [replica for replica in replicas if replica.role == ServingRole.PREFILL]
    if not prefill or not any(replica.role == ServingRole.DECODE for replica in replicas):
        return []
    identities = (replica.observation.identity for replica in replicas if replica.role != ServingRole.ROUTER)
    engine = next((identity.engine for identity in identities if identity and identity.engine), declared_engine)
    return [] if engine == "sglang" else prefill
