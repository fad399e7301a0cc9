"""Proof that a machine has enrolled here. The agent keeps it, so it outlasts both the token and the node's row.

It lets a node that a restore has dropped make itself known, where a stranger must not be able to cause a page.
"""

import hmac

from django.utils.crypto import salted_hmac

from gpulse.core.models import Setting
from gpulse.protocol.envelope import EnrolRequest

_SETTING = "enrolment-proof-key"


def proof_for(request: EnrolRequest) -> str:
    return hmac.new(_key().encode(), f"{request.name}\n{request.claim}".encode(), "sha256").hexdigest()


def has_valid_proof(request: EnrolRequest) -> bool:
    return request.proof is not None and hmac.compare_digest(request.proof, proof_for(request))


def _key() -> str:
    """Stored, so that a backup carries it to another install. Derived, so that an emptied database gets it back."""
    derived = salted_hmac(_SETTING, "", algorithm="sha256").hexdigest()
    return str(Setting.objects.get_or_create(name=_SETTING, defaults={"value": derived})[0].value)
