"""Makes and checks the proof that a machine has enrolled here before.

The agent keeps the proof, so it outlasts both the token and the node's row. With it, a node that a restore has dropped
can make itself known, while a stranger cannot cause a page.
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
    """Return the signing key.

    It is stored, so that backups carry it, and derived, so that an emptied database has it.
    """
    derived = salted_hmac(_SETTING, "", algorithm="sha256").hexdigest()
    return str(Setting.objects.get_or_create(name=_SETTING, defaults={"value": derived})[0].value)
