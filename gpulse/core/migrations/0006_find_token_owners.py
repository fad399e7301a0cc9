"""Gives each existing token its owner.

A token stored only its creator's name, which may be a user's or another token's. The audit log says which, as far back
as it reaches, and also records creators that were revoked since. A token whose owner is gone or ambiguous gets none, so
it is refused until an admin takes it over.
"""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db import migrations

_CREATING_ACTIONS = (
    "POST /tokens",
    "POST /api/v1/tokens",
    "POST /add-node",
    "POST /api/v1/node-commands",
    "gpulse token create",
)
_TOKEN_IN_DETAIL = re.compile(r"(?P<name>.*) \(token (?P<id>\d+), (?P<role>\w+)(, replaces nodes)?\)")
_SERVER = "the server"
_NOBODY = "nobody"


@dataclass(frozen=True)
class _Creation:
    name: str
    role: str
    at: datetime
    by: str
    via: str | None  # None where the audit log no longer says


def _creations(apps: Any) -> dict[int, _Creation]:
    found = {
        token.pk: _Creation(token.name, token.role, token.created_at, token.created_by, None)
        for token in apps.get_model("core", "Token").objects.all()
    }
    for entry in apps.get_model("core", "AuditEntry").objects.filter(action__in=_CREATING_ACTIONS, outcome="done"):
        if token := _TOKEN_IN_DETAIL.fullmatch(entry.detail):
            found[int(token["id"])] = _Creation(token["name"], token["role"], entry.at, entry.actor, entry.via)
    return found


def _owner(creation: _Creation, users: Any, admin_tokens: dict[str, set[int | str]]) -> int | str:
    """Return a user's id, `_SERVER` or `_NOBODY`. `admin_tokens` maps earlier admin tokens' names to their owners."""
    has_servers_name = creation.by in ("", "gpulse") or creation.by.endswith(" at the command line")
    if creation.via == "command" or (creation.via is None and has_servers_name):
        return _SERVER
    candidates: set[int | str] = set()
    if creation.via != "token":  # a user who joined later only shares the creator's name
        candidates |= set(users.filter(username=creation.by, date_joined__lte=creation.at).values_list("pk", flat=True))
    if creation.via in ("token", None):
        candidates |= admin_tokens.get(creation.by, set())
    return candidates.pop() if len(candidates) == 1 else _NOBODY


def find_token_owners(apps: Any, schema_editor: Any) -> None:
    users, tokens = apps.get_model("auth", "User").objects, apps.get_model("core", "Token").objects
    admin_tokens: dict[str, set[int | str]] = {}
    for pk, creation in sorted(_creations(apps).items()):
        owner = _owner(creation, users, admin_tokens)
        if creation.role == "admin":
            admin_tokens.setdefault(creation.name, set()).add(owner)
        if owner != _SERVER:
            tokens.filter(pk=pk).update(is_personal=True, owner_id=None if owner == _NOBODY else owner)
    if schema_editor.connection.vendor == "postgresql":
        # A restore runs every migration in one transaction, and a table with checks outstanding cannot be altered.
        schema_editor.connection.check_constraints()


class Migration(migrations.Migration):
    dependencies = [("core", "0005_token_owners_and_audit_changes")]
    operations = [migrations.RunPython(find_token_owners, migrations.RunPython.noop)]
