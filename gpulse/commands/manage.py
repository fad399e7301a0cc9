"""Commands that change something and exit. They work before or beside a running server."""

import os
from pathlib import Path

from gpulse.startup import open_database


def apply(path: Path, *, dry_run: bool, prune: bool) -> None:
    open_database()
    lines = apply_file(path, dry_run=dry_run, prune=prune)
    print("\n".join(lines or ["The file lists nothing."]))
    if dry_run:
        print("This was a dry run: nothing was changed.")


def apply_file(path: Path, *, dry_run: bool = False, prune: bool = False) -> list[str]:
    from core import audit
    from endpoints.register import Change
    from inventory.apply import apply_fleet
    from inventory.fleet_file import read_fleet_file

    with audit.command(f"apply {path.name}", "dry run" if dry_run else "", only_if_changed=True) as entry:
        applied = apply_fleet(read_fleet_file(path, os.environ), dry_run=dry_run, prune=prune)
        entry.detail = ", ".join(f"{item.change} {item.what}" for item in applied if item.change != Change.UNCHANGED)
    return [f"{item.change:<9} {item.what}" for item in applied]


def reset_password() -> None:
    open_database(needs_secrets=False)
    from core import audit, users

    with audit.command("reset-password", users.FIRST_ADMIN):
        print(f"Username: {users.FIRST_ADMIN}\nPassword: {users.reset_admin_password()}")


def forget_secrets() -> None:
    open_database(needs_secrets=False)
    from django.db import transaction

    from alerts.register import forget_receivers
    from core.audit import record_command
    from core.secrets import adopt_secret_key
    from endpoints.models import Endpoint
    from fleet.models import Node

    with transaction.atomic():
        Node.objects.update(encrypted_key="")
        Endpoint.objects.update(encrypted_credentials="")
        forget_receivers()
        adopt_secret_key()
        record_command("forget-secrets", "dropped every node's key, every endpoint's secrets and every receiver")
    print("Done. Restart each agent with a token, and apply fleet.yaml again for the API keys and receivers.")
