"""Stores the node's credentials.

They are the claim, a random secret that identifies this machine, and the key that the server issues at enrolment.
"""

import logging
import secrets
from pathlib import Path

from pydantic import ValidationError

from gpulse.agent.errors import AgentError
from gpulse.agent.state import write_private
from gpulse.protocol.envelope import Enrolment, EnrolRequest

logger = logging.getLogger(__name__)


class _StoredCredentials(EnrolRequest):
    enrolment: Enrolment | None = None


class NodeCredentials:
    def __init__(self, path: Path, node: str) -> None:
        self._path = path
        stored = self._load()
        if stored is None or stored.name != node:
            stored = _StoredCredentials(name=node, claim=stored.claim if stored else secrets.token_urlsafe(32))
            self._is_saved = False
        else:
            self._is_saved = True
        self.request = EnrolRequest(name=node, claim=stored.claim)
        self.enrolment = stored.enrolment

    def save_claim(self) -> None:
        """Write the claim to disk.

        Call this before enrolling: if the claim were lost, this machine's next attempt would look like another machine
        taking over the name.
        """
        try:
            if not self._is_saved:
                self._write()
        except OSError as error:
            raise AgentError(f"cannot write to the state directory {self._path.parent}: {error.strerror}") from None

    @property
    def proof(self) -> str | None:
        return self.enrolment.proof if self.enrolment else None

    def accept(self, enrolment: Enrolment) -> None:
        if enrolment == self.enrolment:
            return
        self.enrolment = enrolment
        try:
            self._write()
        except OSError as error:
            logger.warning("Cannot store the node's key, so the next start needs the token: %s", error.strerror)

    def _write(self) -> None:
        stored = _StoredCredentials(name=self.request.name, claim=self.request.claim, enrolment=self.enrolment)
        write_private(self._path, stored.model_dump_json(exclude={"proof"}).encode(), durable=True)
        self._is_saved = True

    def _load(self) -> _StoredCredentials | None:
        try:
            return _StoredCredentials.model_validate_json(self._path.read_bytes())
        except FileNotFoundError:
            return None
        except OSError as error:
            raise AgentError(f"cannot read {self._path}: {error.strerror}") from None
        except ValidationError:
            logger.warning("%s is damaged, so the node must enrol again", self._path)
            return None
