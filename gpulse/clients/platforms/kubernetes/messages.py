"""Removes unsafe text from status and event messages, which can quote a container's command or a probe's output."""

import re

from gpulse.clients.http import one_line
from gpulse.diagnosis.logs.allow_list import filter_message

_NAME = r"[a-z0-9][a-z0-9./_-]{0,252}"
# Names of Kubernetes objects. They are kept in a message, because whoever fixes the problem needs them.
_OBJECT_NAMES = re.compile(
    rf"""(?:[Ss]ecrets?|configmap|persistentvolumeclaim|serviceaccount|volume|pods)[ ]"{_NAME}"
      | image[ ]"{_NAME}(?::[\w./-]{{1,128}}){{0,2}}(?:@sha256:[0-9a-f]{{64}})?"
      | key[ ]\w{{1,80}}[ ]in[ ](?:Secret|ConfigMap)[ ]{_NAME}
      | exceeded[ ]quota:[ ]{_NAME}
      | taint[ ]\{{{_NAME}:[ ][\w.-]{{0,63}}\}}
      | (?:requests\.|limits\.)?(?:nvidia|amd)\.com/[\w.-]{{1,63}}
      | (?:[Cc]ontainer|readiness[ ]gate)[ ]"?{_NAME}(?="|[ ](?:failed|was|exceeded))
      | (?<![\w.])\d{{1,15}}[KMGT]i\b""",
    re.VERBOSE,
)
_MAX_CHARACTERS = 600


def filter_status_message(message: str) -> str:
    return filter_message(one_line(message, _MAX_CHARACTERS), [_OBJECT_NAMES])
