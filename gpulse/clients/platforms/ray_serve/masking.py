"""Removes secrets and user data from Ray's tracebacks and logs before they are stored."""

import re
from collections.abc import Iterator, Mapping

from gpulse.clients.platforms.base import MAX_LOG_LINES
from gpulse.clients.platforms.ray_serve.objects import ServeDeployment
from gpulse.common.redaction import REMOVED
from gpulse.diagnosis.logs.allow_list import filter_log, filter_message

_COLOUR = re.compile(r"\x1b\[[0-9;?]{0,20}[A-Za-z]")
_SECRET_NAME = re.compile(r"(?i)(?:keys?|token|secrets?|password|passwd|credentials?|auth)(?![a-z])")
_RAY_LOG_MARKERS = (":job_id:", ":actor_name:", ":task_name:")
_RESOURCE = re.compile(r'"(?:accelerator_type:[\w-]{1,40}|CPU|GPU|memory)": [\d.]{1,20}')
_MAX_READ_LINES = 400
_MIN_SECRET_LENGTH = 6
_MAX_SECRETS = 200


class SecretMask:
    """Masks the secret values of the application's config wherever they appear in a text.

    The values are matched exactly, because they may fit no known pattern of a secret.
    """

    def __init__(self, application: Mapping[str, object], token: str) -> None:
        found = {word for secret in (token, *_secrets_in(application)) for word in secret.splitlines()}
        long_enough = (secret for secret in found if len(secret) >= _MIN_SECRET_LENGTH)
        self._secrets = sorted(long_enough, key=len, reverse=True)[:_MAX_SECRETS]

    def __call__(self, text: str) -> str:
        text = _COLOUR.sub("", text)
        for secret in self._secrets:
            text = text.replace(secret, REMOVED)
        return text


def _secrets_in(document: object) -> Iterator[str]:
    waiting: list[tuple[str, object]] = [("", document)]
    while waiting:
        name, value = waiting.pop()
        if isinstance(value, Mapping):
            waiting += value.items()
        elif isinstance(value, list):
            waiting += [(name, entry) for entry in value]
        elif isinstance(value, str) and _SECRET_NAME.search(name):
            yield value


def filtered_lines(text: str) -> list[str]:
    """Return the lines of a traceback or log that are safe to store."""
    lines = (line.rstrip() for line in text.split("\n"))
    filled = [line for line in lines if line.strip(" \t^~") and not line.startswith(_RAY_LOG_MARKERS)]
    return filter_log(filled[-_MAX_READ_LINES:], MAX_LOG_LINES)


def message_evidence(deployment: ServeDeployment) -> str:
    """Return the deployment's message as evidence, filtered because it may quote an application exception."""
    own_name = re.compile(re.escape(f"'{deployment.name}'"))
    return f"Ray says: {filter_message(' '.join(deployment.message.split()), [own_name, _RESOURCE])}"
