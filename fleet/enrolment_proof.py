"""Makes and checks the proof that a machine has enrolled with this server before.

The agent keeps the proof, so it outlasts both the enrolment token and the node's row. With the proof, a node that a
restore has dropped can add itself again and raise an alert. A machine that never enrolled cannot.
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
    """Return the key that signs proofs.

    It is derived from the secret key, so that an emptied database gets the same key again. It is also stored, so that a
    backup carries it.
    """
    derived = salted_hmac(_SETTING, "", algorithm="sha256").hexdigest()
    return str(Setting.objects.get_or_create(name=_SETTING, defaults={"value": derived})[0].value)
